"""The recipe for Slurm. See docs/clusters.md."""
