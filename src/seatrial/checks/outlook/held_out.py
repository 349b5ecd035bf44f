"""Says what difference between two models a run's held-out tasks can detect, and how to detect a smaller one."""

from itertools import count

from seatrial.config import Config
from seatrial.reporting.comparison.paired import FEWEST_TASKS, detectable_difference
from seatrial.runs.records import TaskSplit

_USEFUL_GAIN = 0.2
"""A set that misses a gain of this size in pass rate gets advice."""
_MORE_SAMPLES = 8


def detectable_gain(config: Config, tasks: TaskSplit) -> float | None:
    """The smallest gain in pass rate that the run's evaluations find four times in five, or None if they find none."""
    gain = detectable_difference(len(tasks.eval), _distinct_samples(config))
    if gain is None or gain >= 1:
        return None
    return gain


def describe_held_out(config: Config, tasks: TaskSplit) -> list[str]:
    scored = len(tasks.eval)
    gain = detectable_gain(config, tasks)
    if config.trainer.eval_max_tasks == 0:
        return ["Held out: nothing is scored, because trainer.eval_max_tasks is 0."]
    if gain is None:
        line = f"Held out: {scored} of the tasks, too few to show that one model is better than another."
    else:
        line = f"Held out: {scored} tasks, which can detect a gain of about {100 * gain:.0f} points in pass rate."
    if gain is not None and gain <= _USEFUL_GAIN:
        return [line]
    return [line, *(f"  {advice}" for advice in _advice(config, tasks))]


def _advice(config: Config, tasks: TaskSplit) -> list[str]:
    scored = len(tasks.eval)
    samples = _distinct_samples(config)
    goal = f"To detect {100 * _USEFUL_GAIN:.0f} points, score {_tasks_needed(samples)} tasks"
    if samples < _MORE_SAMPLES:
        goal += (
            f", or {_tasks_needed(_MORE_SAMPLES)} with trainer.eval_samples={_MORE_SAMPLES} "
            f"trainer.eval_temperature={config.trainer.eval_temperature or config.rollout.temperature:g}"
        )
    lines = [f"{goal}."]
    if tasks.unscored:
        lines.append(f"trainer.eval_max_tasks={scored + len(tasks.unscored)} scores all that are held out.")
    elif config.data.eval:
        lines.append("Add tasks to data.eval.")
    elif len(tasks.train) >= 2 * max(scored, FEWEST_TASKS):
        lines.append("Raise data.eval_fraction, add tasks to data.train, or name a set of your own in data.eval.")
    else:
        lines.append("Add tasks to data.train, or name a set of your own in data.eval.")
    return lines


def _distinct_samples(config: Config) -> int:
    """At a temperature of 0, further samples of a task repeat the first."""
    return config.trainer.eval_samples if config.trainer.eval_temperature else 1


def _tasks_needed(samples: int) -> int:
    return next(tasks for tasks in count(FEWEST_TASKS) if (detectable_difference(tasks, samples) or 1) <= _USEFUL_GAIN)
