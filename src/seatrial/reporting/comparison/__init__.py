"""Tells whether one model scores better than another.

`sides` reads the two evaluations, `paired` holds the statistics, and `result` joins them and adds the warnings.
"""
