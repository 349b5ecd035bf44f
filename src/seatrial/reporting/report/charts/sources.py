"""Computes the report's section on the sources of a mixture."""

from collections.abc import Sequence
from dataclasses import dataclass

from seatrial.reporting.report.charts.panels import MetricChart, metric_chart
from seatrial.runs.reading import MetricsRecord, series, total


@dataclass(frozen=True)
class SourceRow:
    """One source's totals over all steps, and its first and last evaluation."""

    name: str
    groups: float
    groups_with_signal: float
    errored: float
    tokens_sampled: float
    first_score: float | None
    last_score: float | None
    reward_chart: MetricChart | None


def source_rows(steps: Sequence[MetricsRecord], evals: Sequence[MetricsRecord]) -> list[SourceRow]:
    """Returns a row for each source that the records name. A run that is no mixture has none."""
    names = {name for record in (*steps, *evals) for name in record.get("sources") or {}}
    return [_row(name, _records_of(name, steps), _records_of(name, evals)) for name in sorted(names)]


def _records_of(source: str, records: Sequence[MetricsRecord]) -> list[MetricsRecord]:
    having = [record for record in records if source in (record.get("sources") or {})]
    return [{"step": record["step"], **record["sources"][source]} for record in having]


def _row(name: str, steps: Sequence[MetricsRecord], evals: Sequence[MetricsRecord]) -> SourceRow:
    rewards = series(steps, "mean_reward")
    scores = [score for _, score in series(evals, "avg_score")]
    return SourceRow(
        name=name,
        groups=total(steps, "groups"),
        groups_with_signal=total(steps, "groups_with_signal"),
        errored=total(steps, "errored"),
        tokens_sampled=total(steps, "tokens_sampled"),
        first_score=next(iter(scores), None),
        last_score=next(reversed(scores), None),
        reward_chart=metric_chart(f"Reward on {name}", rewards) if rewards else None,
    )
