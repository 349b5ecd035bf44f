"""Tells whether one model scores better than another. `paired` holds the statistics, which read no file."""
