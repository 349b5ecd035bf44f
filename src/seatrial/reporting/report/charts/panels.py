"""Computes the report's small metric charts, its bar charts, and the tooltips of its plots.

Every number in a step's record is shown, with no change here: as a small chart, or in a list if it never changes. To
show a metric among the first charts, and under a title, add it to `KEY_METRICS`.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from seatrial.reporting.report.charts.plots import Plot, downsample, format_number, make_plot
from seatrial.reporting.trends import Points, moving_mean
from seatrial.runs.reading import MetricsRecord, numbers, series

KEY_METRICS = {
    "groups_with_signal": "Groups with signal",
    "entropy": "Entropy",
    "grad_norm": "Gradient norm",
    "mean_turns": "Turns per episode",
    "truncation_rate": "Share of turns cut short",
    "logprob_gap": "Log-probability gap",
}
"""The metrics whose charts come first, with their titles."""

_MAX_OTHER_CHARTS = 60
_MAX_POINTS = 100

type Tooltips = list[tuple[float, str]]
"""Positions along a plot's x axis, as percentages, each with the text to show when the pointer is nearest to it."""


@dataclass(frozen=True)
class Bar:
    """One row of a bar chart."""

    label: str
    value: float
    share: float
    """The value as a fraction of the sum over all rows."""


@dataclass(frozen=True)
class MetricChart:
    """The small chart of one metric by step."""

    title: str
    last_value: float
    plot: Plot
    tooltips: Tooltips


@dataclass(frozen=True)
class MetricPanels:
    """What the page shows of the numbers that the steps recorded."""

    key_charts: list[MetricChart]
    other_charts: list[MetricChart]
    constants: dict[str, float]
    """The other metrics that have one value at every step. Their charts would hide the few that say something."""


def metric_panels(steps: Sequence[MetricsRecord]) -> MetricPanels:
    points: dict[str, list[tuple[float, float]]] = defaultdict(list)
    for step in steps:
        for name, value in numbers(step).items():
            points[name].append((step["step"], value))
    key_charts = [metric_chart(title, points[name]) for name, title in KEY_METRICS.items() if name in points]
    constants = {}
    varying = []
    for name in sorted(points):
        if _is_shown_elsewhere(name):
            continue
        values = [value for _, value in points[name]]
        if values == [values[0]] * len(steps):
            constants[name] = values[0]
        else:
            varying.append(name)
    other_charts = [metric_chart(name, points[name]) for name in varying[:_MAX_OTHER_CHARTS]]
    return MetricPanels(key_charts, other_charts, constants)


def _is_shown_elsewhere(metric: str) -> bool:
    return metric in ("step", "mean_reward", *KEY_METRICS) or metric.startswith(("errors.", "endings.", "sources."))


def metric_chart(title: str, points: Points) -> MetricChart:
    plot = make_plot(downsample(points, _MAX_POINTS), is_small=True)
    prefix = "Step" if len(points) <= _MAX_POINTS else "Up to step"
    tooltips = [(plot.x.percent(step), f"{prefix} {step}: {format_number(value)}") for step, value in plot.line]
    _, last_value = points[-1]
    return MetricChart(title, last_value, plot, tooltips)


def reward_tooltips(plot: Plot | None, steps: Sequence[MetricsRecord]) -> Tooltips:
    """Returns a tooltip for each step on the reward plot, with its reward, moving mean and held-out score."""
    if plot is None:
        return []
    lines: dict[float, list[str]] = defaultdict(list)
    rewards = series(steps, "mean_reward")
    for (step, reward), (_, mean) in zip(rewards, moving_mean(rewards), strict=True):
        lines[step] += [f"Reward {format_number(reward)}", f"Moving mean {format_number(mean)}"]
    for point in plot.eval_points:
        lines[point.step].append(f"Held out {format_number(point.value)} ± {format_number(point.error, 2)}")
    plotted_steps = {step for step, _ in plot.raw} | {point.step for point in plot.eval_points}
    return [(plot.x.percent(step), "\n".join([f"Step {step}", *lines[step]])) for step in sorted(plotted_steps)]


def bars(values: Mapping[str, float]) -> list[Bar]:
    """Returns a bar for each positive value, the largest first."""
    whole = sum(values.values())
    labels = sorted(values, key=lambda label: (-values[label], label))
    return [Bar(label, values[label], values[label] / whole) for label in labels if values[label] > 0]
