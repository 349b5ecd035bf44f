"""The tasks, groups and episodes that the page's tables and transcripts show."""
