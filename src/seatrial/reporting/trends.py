"""Statistics that tell a real change in reward from noise."""

import math
import statistics
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import pairwise

from seatrial.reporting.comparison.paired import PairedDifference, RewardsByTask, paired_difference
from seatrial.runs.reading import MetricsRecord

type Points = Sequence[tuple[float, float]]
"""Pairs of a step and a metric's value at that step, in the order of the steps."""

_ROUNDING = 1e-9


@dataclass(frozen=True)
class RewardChange:
    """An estimate of how much the reward changed, with its uncertainty."""

    size: float
    error: float
    """The standard error of `size`."""

    def direction(self, errors: float = 2) -> int:
        """Returns 1 for a rise or -1 for a fall of more than `errors` standard errors, and otherwise 0."""
        if abs(self.size) <= errors * self.error + _ROUNDING:
            return 0
        if self.size > 0:
            return 1
        return -1


def moving_mean_window(step_count: int) -> int:
    """Returns how many steps a moving mean covers: the square root of the run's length, but from 3 to 50."""
    return max(3, min(50, round(math.sqrt(step_count))))


def moving_mean(points: Points) -> list[tuple[float, float]]:
    """Replaces each value with the mean of the window that ends at it. The first windows are shorter."""
    window = moving_mean_window(len(points))
    values = [value for _, value in points]
    means = []
    for end, (step, _) in enumerate(points, 1):
        start = max(0, end - window)
        means.append((step, statistics.fmean(values[start:end])))
    return means


def linear_change(points: Points) -> RewardChange:
    """Fits a least-squares line, and returns its rise from the first step to the last. It needs three points."""
    steps, values = zip(*points, strict=True)
    slope, intercept = statistics.linear_regression(steps, values)
    squared_residuals = sum((value - intercept - slope * step) ** 2 for step, value in points)
    residual_variance = squared_residuals / (len(points) - 2)
    slope_error = math.sqrt(residual_variance / (len(steps) * statistics.pvariance(steps)))
    span = steps[-1] - steps[0]
    return RewardChange(slope * span, slope_error * span)


def change_since_peak(points: Points) -> RewardChange:
    """Returns the change from the highest moving mean to the last one, which is never positive.

    The noise is estimated from the differences between consecutive steps, because a trend hardly affects those.
    """
    window = moving_mean_window(len(points))
    full_window_means = [mean for _, mean in moving_mean(points)[window - 1 :]]
    mean_jump = statistics.fmean(abs(after - before) for (_, before), (_, after) in pairwise(points))
    # For Gaussian noise, this factor gives the standard error of the difference between two such means.
    error = mean_jump * math.sqrt(math.pi / 2 / window)
    return RewardChange(full_window_means[-1] - max(full_window_means), error)


def paired_change(before: MetricsRecord, after: MetricsRecord) -> RewardChange | None:
    """Returns the mean change in each task's score between two evaluations, or None if they share under two tasks."""
    old_scores = before.get("scores") or {}
    new_scores = after.get("scores") or {}
    differences = [new_scores[task] - old_scores[task] for task in old_scores if task in new_scores]
    if len(differences) < 2:
        return None
    return RewardChange(statistics.fmean(differences), statistics.stdev(differences) / math.sqrt(len(differences)))


def held_out_change(
    before: MetricsRecord, after: MetricsRecord, without: Collection[str] = ()
) -> PairedDifference | None:
    """Compares two evaluations as `seatrial compare` does, without the named tasks. None if they share no other."""
    old = {name: rewards for name, rewards in _rewards_by_task(before).items() if name not in without}
    return paired_difference(old, _rewards_by_task(after))


def _rewards_by_task(evaluation: MetricsRecord) -> RewardsByTask:
    """A record that lacks each sample's reward gives each task's mean as its one reward."""
    if evaluation.get("per_task"):
        return {task["name"]: task["rewards"] for task in evaluation["per_task"]}
    return {name: [score] for name, score in (evaluation.get("scores") or {}).items()}
