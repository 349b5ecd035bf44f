"""The report's graph, its small charts of metrics, and its bars."""
