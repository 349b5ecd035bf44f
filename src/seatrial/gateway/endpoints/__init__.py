"""Answers agents from an OpenAI-compatible server that is not ours, which gives text and no token ids."""
