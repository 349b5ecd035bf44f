"""Finds the likely causes of a reward that is flat or falling, each with the commands that act on it.

docs/metrics.md lists the rules and their thresholds.
"""

from seatrial.reporting.report.diagnosis.advice import advice_lines, diagnose
from seatrial.reporting.report.diagnosis.causes import likely_causes
from seatrial.reporting.report.diagnosis.rules import diagnose_records

__all__ = ["advice_lines", "diagnose", "diagnose_records", "likely_causes"]
