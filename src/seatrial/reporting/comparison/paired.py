"""Compares two models' rewards task by task.

The interval is for the mean difference on tasks like the given ones, so it counts the luck of which tasks were picked
as well as the luck of sampling. It starts from Student's paired interval. That is too narrow where most tasks do not
move, which is usual for 0/1 rewards, so each end is the farthest of four estimates. docs/benchmarks.md measures it.
"""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

type RewardsByTask = Mapping[str, Sequence[float | None]]
"""The reward of each sample of each task. None stands for a rollout that errored."""
type Verdict = Literal["better", "worse", "no clear difference"]

FEWEST_TASKS = 6
"""With fewer tasks, equal models move all of them the same way more than 5% of the time, so no difference is clear."""

_TAIL = 0.025
_NORMAL_QUANTILE = statistics.NormalDist().inv_cdf(1 - _TAIL)
_POWER_QUANTILE = statistics.NormalDist().inv_cdf(0.8)
_ROUNDING = 1e-9


@dataclass(frozen=True)
class TaskChange:
    """One task's mean reward before and after."""

    name: str
    before: float
    after: float

    @property
    def difference(self) -> float:
        if math.isclose(self.after, self.before, rel_tol=_ROUNDING, abs_tol=_ROUNDING):
            return 0.0
        return self.after - self.before


@dataclass(frozen=True)
class PairedDifference:
    """How much the score changed on the tasks that both sides have a reward for. Each task counts equally."""

    before: float
    after: float
    difference: float
    interval: tuple[float, float]
    """The 95% interval of `difference`. It is always finite: one task gives all that the rewards' scale allows."""
    changes: tuple[TaskChange, ...]
    """Every task, from the largest gain to the largest loss."""

    @property
    def tasks(self) -> int:
        return len(self.changes)

    @property
    def verdict(self) -> Verdict:
        low, high = self.interval
        if low > 0:
            return "better"
        if high < 0:
            return "worse"
        return "no clear difference"

    @property
    def gained(self) -> list[TaskChange]:
        """The tasks whose reward rose. The largest gain comes first."""
        return [change for change in self.changes if change.difference > 0]

    @property
    def lost(self) -> list[TaskChange]:
        """The tasks whose reward fell. The largest loss comes first."""
        losses = [change for change in self.changes if change.difference < 0]
        return sorted(losses, key=lambda change: change.difference)

    def sentence(self, before: str = "A", after: str = "B") -> str:
        """Says the result in words. `before` and `after` name the two sides, such as "step 0" and "step 40"."""
        scores = f"{self.after:.3f} against {self.before:.3f}"
        if self.tasks == 1:
            return f"One task cannot tell {after} from {before}: the scores are {scores}."
        low, high = self.interval
        figures = (
            f"{scores} on {self.tasks} tasks, a difference of {self.difference:+.3f} "
            f"(95% interval {low:+.3f} to {high:+.3f})"
        )
        if self.verdict != "no clear difference":
            return f"The score of {after} is {self.verdict} than that of {before}, by more than the noise: {figures}."
        text = f"There is no clear difference between {after} and {before}: {figures}."
        if self.tasks < FEWEST_TASKS:
            text += f" It takes at least {FEWEST_TASKS} tasks to show one."
        return text


def paired_difference(before: RewardsByTask, after: RewardsByTask) -> PairedDifference | None:
    """Returns `after` minus `before`, or None if no task has a reward on both sides.

    Where only a task's mean is known, pass it as the one reward.
    """
    old = _graded(before)
    new = _graded(after)
    pairs = {name: (old[name], new[name]) for name in sorted(old.keys() & new.keys())}
    if not pairs:
        return None
    changes = [TaskChange(name, statistics.fmean(a), statistics.fmean(b)) for name, (a, b) in pairs.items()]
    differences = [change.difference for change in changes]
    return PairedDifference(
        before=statistics.fmean(change.before for change in changes),
        after=statistics.fmean(change.after for change in changes),
        difference=statistics.fmean(differences),
        interval=_interval(differences, list(pairs.values())),
        changes=tuple(sorted(changes, key=lambda change: -change.difference)),
    )


def rewards_by_task(evaluation: Mapping[str, Any]) -> RewardsByTask:
    """The rewards in an evaluation's record. An older record has only each task's mean."""
    if "per_task" in evaluation:
        return {each["name"]: each["rewards"] for each in evaluation["per_task"]}
    return {name: [score] for name, score in evaluation.get("scores", {}).items()}


def detectable_difference(tasks: int, samples: int = 1) -> float | None:
    """The smallest gain in pass rate that `paired_difference` finds four times in five, or None if it finds none.

    This is for planning, before any reward is known. It assumes 0/1 rewards, `samples` rollouts of each task, and tasks
    whose pass rates spread evenly from 0 to 1.
    """
    if tasks < FEWEST_TASKS:
        return None
    sampling_variance = 2 * (1 / 6) / samples  # The mean of p(1 - p) over such tasks is 1/6, on each of two sides.
    variance_of_gains = 0.02  # Tasks do not all gain alike.
    standard_error = math.sqrt((sampling_variance + variance_of_gains) / tasks)
    beyond_noise = (student_quantile(tasks - 1) + _POWER_QUANTILE) * standard_error
    unseen = _unseen_share(tasks)
    typical_move = max(1 / samples, beyond_noise)
    beyond_unseen_tasks = typical_move * unseen / (1 - unseen) + _POWER_QUANTILE * standard_error
    return min(1.0, max(beyond_noise, beyond_unseen_tasks))


def _graded(rewards: RewardsByTask) -> dict[str, list[float]]:
    graded = {name: [each for each in own if each is not None and math.isfinite(each)] for name, own in rewards.items()}
    return {name: own for name, own in graded.items() if own}


def _interval(differences: list[float], pairs: list[tuple[list[float], list[float]]]) -> tuple[float, float]:
    rewards = [reward for pair in pairs for side in pair for reward in side]
    scale = max(1.0, *rewards) - min(0.0, *rewards)
    if len(differences) == 1:
        return -scale, scale
    mean = statistics.fmean(differences)
    reward_range = max(rewards) - min(rewards) or scale
    negated = [-each for each in differences]
    student = student_quantile(len(differences) - 1) * math.sqrt(_variance(differences) / len(differences))
    symmetric = max(student, _NORMAL_QUANTILE * _sampling_error(pairs))
    below = max(symmetric, _skewed_margin(negated), _unseen_margin(negated, reward_range))
    above = max(symmetric, _skewed_margin(differences), _unseen_margin(differences, reward_range))
    if scale == 1:
        return max(-1.0, mean - below), min(1.0, mean + above)
    return mean - below, mean + above


def _unseen_share(tasks: int) -> float:
    """The largest share of all tasks that a sample of this size could well have missed altogether.

    The interval allows that so many move the other way. That is why three tasks that all go from 0 to 1 prove nothing.
    """
    return float(1 - _TAIL ** (1 / tasks))


def _unseen_margin(differences: list[float], reward_range: float) -> float:
    """How much higher the mean would be if the unseen tasks all gained.

    They gain as much as any task did, or as the tasks that moved did on average. After k moves, the next is the largest
    with a chance of 1 in k + 1, and may then span the whole range.
    """
    moves = [abs(each) for each in differences if each]
    likely_gain = max(*differences, statistics.fmean(moves or [0.0]))
    gain = likely_gain + (reward_range - likely_gain) / (len(moves) + 1)
    return _unseen_share(len(differences)) * (gain - statistics.fmean(differences))


def _sampling_error(pairs: list[tuple[list[float], list[float]]]) -> float:
    """The standard error that sampling alone causes, from the spread within each task.

    A side with few samples may show no rare success at all. The other side's samples then reveal how noisy it is.
    """
    total = 0.0
    for before, after in pairs:
        degrees = len(before) + len(after) - 2
        if degrees:
            variance = (_squared_deviations(before) + _squared_deviations(after)) / degrees
            total += variance * (1 / len(before) + 1 / len(after))
    return math.sqrt(total) / len(pairs)


def _skewed_margin(differences: list[float]) -> float:
    """The distance to the upper end of a score interval, as Wilson's is for a proportion.

    Where a few large gains make up the mean, a higher true mean would also have a higher variance than was seen.
    """
    count = len(differences)
    mean = statistics.fmean(differences)
    variance = _variance(differences)
    if variance < _ROUNDING**2:
        return 0.0
    variance_per_unit_of_mean = statistics.fmean((each - mean) ** 3 for each in differences) / variance
    shift = _NORMAL_QUANTILE**2 * variance_per_unit_of_mean / (2 * count)
    return shift + math.sqrt(shift**2 + _NORMAL_QUANTILE**2 * variance / count)


def _variance(values: list[float]) -> float:
    return _squared_deviations(values) / (len(values) - 1)


def _squared_deviations(values: list[float]) -> float:
    mean = statistics.fmean(values)
    return math.fsum((value - mean) ** 2 for value in values)


def student_quantile(degrees: int) -> float:
    """The 97.5% quantile of Student's t. From three degrees of freedom on, Fisher's expansion is within 0.2% of it."""
    if degrees <= 2:
        return (12.706, 4.303)[degrees - 1]
    z = _NORMAL_QUANTILE
    terms = (
        z,
        (z**3 + z) / 4,
        (5 * z**5 + 16 * z**3 + 3 * z) / 96,
        (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384,
        (79 * z**9 + 776 * z**7 + 1482 * z**5 - 1920 * z**3 - 945 * z) / 92160,
    )
    return sum(term / degrees**power for power, term in enumerate(terms))
