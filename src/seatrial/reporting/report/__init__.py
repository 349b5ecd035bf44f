"""Writes a run's HTML report and reward graph, and diagnoses a reward that does not rise."""

from seatrial.reporting.report.charts.graph import reward_graph
from seatrial.reporting.report.diagnosis import diagnose
from seatrial.reporting.report.episodes.index import EpisodeIndex
from seatrial.reporting.report.history import read_history
from seatrial.reporting.report.page import write_report

__all__ = ["EpisodeIndex", "diagnose", "read_history", "reward_graph", "write_report"]
