"""Draws line charts as SVG.

Coordinates are percentages of the chart's box. So a chart fills a box of any size, while its text and its lines keep
their size.
"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import batched

from markupsafe import Markup

from seatrial.reporting.trends import Points

_MAX_DOTS = 40
"""With more points than this, training steps get no dots, and evaluations get smaller ones."""
_MAX_RUN_LABELS = 8


@dataclass(frozen=True)
class EvalPoint:
    """The score of one evaluation, which is drawn as a dot with an error bar."""

    step: int
    value: float
    error: float


@dataclass(frozen=True)
class Axis:
    """The range of one axis of a plot, and the values at which it has labels."""

    low: float
    high: float
    ticks: tuple[float, ...]

    def percent(self, value: float) -> float:
        """Returns the position of `value` along the axis, from 0 to 100."""
        return round(100 * (value - self.low) / (self.high - self.low), 2)


@dataclass(frozen=True)
class Plot:
    """A line chart of a metric by step. It holds only numbers, so its markup needs no escaping."""

    x: Axis
    y: Axis
    raw: Points
    """The unsmoothed values, which are drawn faintly behind `line`. It may be empty."""
    line: Points
    eval_points: Sequence[EvalPoint]
    run_starts: Sequence[tuple[int, int]] = ()
    """In a series: the step at which each run begins, and the run's number."""

    def svg(self) -> Markup:
        """Returns the elements to place inside an `<svg>`: the grid, the lines, the dots and the error bars."""
        parts = [self._y_tick(value) for value in self.y.ticks]
        parts += [self._x_tick(value) for value in self.x.ticks]
        parts += [self._run_start(step, number) for step, number in self.run_starts]
        parts.append(self._lines())
        parts += [self._dot(x, y, "dot", 2.5) for x, y in self._dotted_points()]
        parts += [self._eval_marker(point) for point in self.eval_points]
        return Markup("".join(parts))

    def _from_top(self, value: float) -> float:
        """Returns the SVG y coordinate of a value, as a percentage. SVG's y axis points down."""
        return round(100 - self.y.percent(value), 2)

    def _y_tick(self, value: float) -> str:
        y = self._from_top(value)
        label = format_number(value, digits=6)
        return (
            f'<line class="grid" x2="100%" y1="{y}%" y2="{y}%"/>'
            f'<text x="-8" y="{y}%" dy="4" text-anchor="end">{label}</text>'
        )

    def _x_tick(self, value: float) -> str:
        return f'<text x="{self.x.percent(value)}%" y="100%" dy="19" text-anchor="middle">{value:,.0f}</text>'

    def _run_start(self, step: int, number: int) -> str:
        x = max(0, self.x.percent(step))
        line = f'<line class="divider" x1="{x}%" x2="{x}%" y2="100%"/>'
        if len(self.run_starts) > _MAX_RUN_LABELS:
            return line
        return f'{line}<text x="{x}%" y="-7" text-anchor="middle">Run {number}</text>'

    def _lines(self) -> str:
        scores = [(point.step, point.value) for point in self.eval_points]
        lines = self._polyline(self.raw, "raw") + self._polyline(scores, "link") + self._polyline(self.line, "line")
        return f'<svg viewBox="0 0 100 100" preserveAspectRatio="none" overflow="visible">{lines}</svg>'

    def _polyline(self, points: Points, css_class: str) -> str:
        if not points:
            return ""
        coordinates = " ".join(f"{self.x.percent(x):g},{self._from_top(y):g}" for x, y in points)
        return f'<polyline class="{css_class}" vector-effect="non-scaling-stroke" points="{coordinates}"/>'

    def _dotted_points(self) -> Points:
        if not self.raw and len(self.line) == 1:
            return self.line  # A line of one point would be invisible.
        if len(self.raw) > _MAX_DOTS:
            return ()
        return self.raw

    def _dot(self, x: float, y: float, css_class: str, radius: float) -> str:
        return f'<circle class="{css_class}" cx="{self.x.percent(x)}%" cy="{self._from_top(y)}%" r="{radius}"/>'

    def _eval_marker(self, point: EvalPoint) -> str:
        has_room = len(self.eval_points) <= _MAX_DOTS
        radius = 4 if has_room else 2
        dot = self._dot(point.step, point.value, "score", radius)
        if not point.error:
            return dot
        x = self.x.percent(point.step)
        bottom = self._from_top(point.value - point.error)
        top = self._from_top(point.value + point.error)
        bar = f'<line class="bar" x1="{x}%" x2="{x}%" y1="{bottom}%" y2="{top}%"/>'
        if has_room:
            for y in (bottom, top):
                bar += f'<svg x="{x}%" y="{y}%" overflow="visible"><line class="bar" x1="-4" x2="4"/></svg>'
        return bar + dot


def make_plot(line: Points, raw: Points = (), eval_points: Sequence[EvalPoint] = (), *, is_small: bool = False) -> Plot:
    """Chooses axes that fit the given points, of which there must be at least one, and returns the plot.

    A small plot has fewer ticks. It also always includes 0, so that noise does not look like a large change.
    """
    points = [*line, *raw]
    for point in eval_points:
        points.append((point.step, point.value - point.error))
        points.append((point.step, point.value + point.error))
    steps = [step for step, _ in points]
    values = [value for _, value in points]
    tick_count = 5
    if is_small:
        tick_count = 3
        values.append(0)
    x_axis = _step_axis(min(steps), max(steps), tick_count + 1)
    y_axis = _value_axis(min(values), max(values), tick_count)
    return Plot(x_axis, y_axis, raw, line, eval_points)


def downsample(points: Points, max_points: int) -> list[tuple[float, float]]:
    """Averages runs of consecutive points so that at most `max_points` remain. Each mean gets its run's last step."""
    run_length = max(1, math.ceil(len(points) / max_points))
    means = []
    for run in batched(points, run_length):
        last_step, _ = run[-1]
        means.append((last_step, statistics.fmean(value for _, value in run)))
    return means


def format_number(value: float, digits: int = 3) -> str:
    """Formats a number compactly, to `digits` significant digits: 0.125, 12.5k, 3M or 1e-6."""
    for suffix, size in (("B", 1e9), ("M", 1e6), ("k", 1e3)):
        if size <= abs(value) < 1e12:
            return f"{value / size:.{digits}g}{suffix}"
    if 0 < abs(value) < 1e-3:
        mantissa, exponent = f"{value:.2e}".split("e")
        return f"{float(mantissa):g}e{int(exponent)}"
    return f"{value:.{digits}g}"


def _step_axis(low: float, high: float, tick_count: int) -> Axis:
    """Returns an axis that spans the given steps, with about `tick_count` ticks at whole numbers."""
    if low == high:
        return Axis(low - 1, high + 1, (low,))
    if low == 1 and high > 4:
        low = 0
    spacing = max(1, round(_round_spacing((high - low) / tick_count)))
    first_tick = math.ceil(low / spacing) * spacing
    return Axis(low, high, tuple(range(first_tick, int(high) + 1, spacing)))


def _value_axis(low: float, high: float, tick_count: int) -> Axis:
    """Returns an axis that covers the given values, and starts and ends on a tick."""
    is_near_zero = 0 < low < high / 2
    is_constant = high - low <= 1e-6 * abs(high)
    if is_near_zero or is_constant:
        low = min(low, 0)
        high = max(high, 0)
    span = high - low
    if span <= 1e-30:
        span = 1
    spacing = _round_spacing(span / tick_count)
    first = math.floor(low / spacing + 1e-9)
    last = max(first + 1, math.ceil(high / spacing - 1e-9))
    return Axis(first * spacing, last * spacing, tuple(index * spacing for index in range(first, last + 1)))


def _round_spacing(wanted: float) -> float:
    """Returns the smallest of 1, 2 or 5 times a power of ten that is at least 80% of the `wanted` tick spacing."""
    power = 10.0 ** math.floor(math.log10(wanted))
    return next(factor * power for factor in (1, 2, 5, 10) if factor * power >= wanted * 0.8)
