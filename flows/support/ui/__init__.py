"""What a flow shows of itself in Prefect's UI: its name and tags, its log, and how to resume it."""
