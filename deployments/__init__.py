"""Prefect's files for schedules, and recipes for clusters. See docs/schedules.md and docs/clusters.md."""
