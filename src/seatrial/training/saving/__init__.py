"""Turns a checkpoint into a model folder, for `seatrial save`, and writes the card of every saved model."""
