"""Scales a preview's rollouts up to the tokens, the disk space and the hours of a whole run."""

import math
import os
from dataclasses import dataclass

from seatrial.base.paths import display_path
from seatrial.checks.outlook.previews import PreviewMeasurements
from seatrial.config import Config
from seatrial.trainer.config import TrainerConfig
from seatrial.trainer.protocols import Readiness

type Range = tuple[float, float]
"""A low and a high estimate."""

_OPERATIONS_PER_TOKEN_AND_PARAMETER = 6
"""Two for the forward pass, and four for the backward pass."""
_OPERATIONS_PER_GPU_SECOND = (50e12, 400e12)
_OPERATIONS_PER_CORE_SECOND = (15e9, 80e9)
"""A preview does not train, so these two ranges are assumed."""
_GIB = 1 << 30


@dataclass(frozen=True)
class RunCost:
    """What a whole run is expected to take, with its evaluations. `check --json` prints these fields."""

    steps: int
    rollouts: int
    sampled_tokens: int
    trained_tokens: int
    """The distinct tokens of the training rollouts. A group without a learning signal is not trained on."""
    disk_bytes: int
    hours: Range
    gpus: int
    gpu_hours: Range


def estimate_cost(config: Config, trainer: Readiness, preview: PreviewMeasurements, held_out: int) -> RunCost:
    """`held_out` is the number of tasks that each evaluation scores."""
    steps = config.trainer.max_training_steps
    step_rollouts = config.rollout.tasks_per_step * config.rollout.group_size
    evaluations = _evaluation_count(config.trainer)
    evaluation_rollouts = held_out * config.trainer.eval_samples
    rollouts = steps * step_rollouts + evaluations * evaluation_rollouts

    own_tokens = preview.distinct_tokens - preview.first_prompt_tokens  # A group shares its first prompt.
    step_tokens = step_rollouts * own_tokens + config.rollout.tasks_per_step * preview.first_prompt_tokens
    step_seconds = _round_seconds(step_rollouts, config.rollout.concurrency, preview)
    update_seconds = _update_seconds(step_tokens, trainer)
    evaluation_seconds = _round_seconds(evaluation_rollouts, config.rollout.concurrency, preview)
    low, high = (
        (steps * (rolling_out + updating) + evaluations * evaluating) / 3600
        for rolling_out, updating, evaluating in zip(step_seconds, update_seconds, evaluation_seconds, strict=True)
    )

    kept_trials = rollouts
    if config.run.keep_trials is not None:
        kept_trials = min(rollouts, config.run.keep_trials * step_rollouts + evaluation_rollouts)
    disk_bytes = rollouts * preview.episode_bytes + kept_trials * preview.trial_bytes
    disk_bytes += _most_checkpoints(config.trainer) * trainer.checkpoint_bytes + trainer.model_bytes
    return RunCost(
        steps=steps,
        rollouts=rollouts,
        sampled_tokens=round(rollouts * preview.sampled_tokens),
        trained_tokens=round(steps * step_tokens),
        disk_bytes=round(disk_bytes),
        hours=(low, high),
        gpus=trainer.gpus,
        gpu_hours=(trainer.gpus * low, trainer.gpus * high),
    )


def describe_cost(config: Config, cost: RunCost, preview: PreviewMeasurements) -> list[str]:
    """Returns the estimate, and how rough it is, as lines for the user."""
    time = _describe_hours(cost.hours)
    if cost.gpus:
        gpus = "1 GPU" if cost.gpus == 1 else f"{cost.gpus} GPUs"
        gpu_hours = " to ".join(map(_two_digits, cost.gpu_hours))
        time += f" on {gpus}, which is {gpu_hours} GPU hours"
    else:
        time += " on the CPU, and no GPU hours"
    noise = "one task cannot show how much lengths vary"
    if preview.tasks > 1:
        noise = f"their mean length has a standard error of {preview.sampled_tokens_error / preview.sampled_tokens:.0%}"
    lines = [
        f"Estimate for {cost.steps} steps and their evaluations, {cost.rollouts:,} rollouts in all:",
        f"  Tokens: about {_two_digits(cost.sampled_tokens)} sampled, {_two_digits(cost.trained_tokens)} trained on.",
        f"  Disk: about {_two_digits(cost.disk_bytes / _GIB)} GiB in the run folder, at its fullest.",
        f"  Time: {time}, once the model is loaded.",
        f"  This is rough. It scales up {preview.rollouts} rollouts of {preview.tasks} tasks, and {noise}. "
        "Training changes the lengths, and the speed of an update is assumed.",
    ]
    step_at_once = min(config.rollout.concurrency, config.rollout.tasks_per_step * config.rollout.group_size)
    if preview.at_once < step_at_once:
        tasks = math.ceil(step_at_once / config.rollout.group_size)
        lines.append(
            f"  A preview with --tasks {tasks} --samples {config.rollout.group_size} narrows the time's range."
        )
    most_draws = config.most_tasks_per_step / config.rollout.tasks_per_step
    if config.rollout.first_members < config.rollout.group_size:
        lines.append("  These figures are for whole groups. The curriculum stops a group whose first rollouts agree.")
    if most_draws > 1:
        lines.append(f"  A step in which few groups' rewards differ draws up to {most_draws:.2g} times as many tasks.")
    lines.append(f"  The preview is {display_path(preview.folder)}.")
    return lines


def _describe_hours(hours: Range) -> str:
    low, high = hours
    if high >= 2:
        return f"{_two_digits(low)} to {_two_digits(high)} hours"
    if 60 * high >= 2:
        return f"{_two_digits(60 * low)} to {_two_digits(60 * high)} minutes"
    return f"{_two_digits(3600 * low)} to {_two_digits(3600 * high)} seconds"


def _evaluation_count(trainer: TrainerConfig) -> int:
    return int(trainer.eval_before_train) + _times_due(trainer.eval_interval, trainer.max_training_steps)


def _most_checkpoints(trainer: TrainerConfig) -> int:
    """A new checkpoint is written before an old one is removed."""
    written = _times_due(trainer.checkpoint_interval, trainer.max_training_steps)
    if trainer.most_checkpoints > trainer.keep_checkpoints:  # Each evaluation may be the best so far.
        written += _times_due(trainer.eval_interval, trainer.max_training_steps) - 1
    return min(trainer.most_checkpoints + 1, written)


def _times_due(interval: int, steps: int) -> int:
    """How often something happens that is due after every `interval` steps, and after the last step."""
    return math.ceil(steps / (interval or steps))


def _round_seconds(rollouts: int, concurrency: int, preview: PreviewMeasurements) -> Range:
    """The time for a step's or an evaluation's rollouts, which lies between two extremes.

    A machine with room to spare takes as long for each rollout as in the preview, however many run at once.
    A machine that the preview kept busy finishes as many rollouts in a second as it did then.
    """
    with_room = math.ceil(rollouts / concurrency) * preview.seconds
    when_busy = rollouts / preview.at_once * preview.seconds
    return min(with_room, when_busy), max(with_room, when_busy)


def _update_seconds(tokens: float, trainer: Readiness) -> Range:
    operations = _OPERATIONS_PER_TOKEN_AND_PARAMETER * trainer.parameters * tokens
    if trainer.training_gpus:
        devices = trainer.training_gpus
        slow, fast = _OPERATIONS_PER_GPU_SECOND
    else:
        devices = len(os.sched_getaffinity(0))
        slow, fast = _OPERATIONS_PER_CORE_SECOND
    return operations / (devices * fast), operations / (devices * slow)


def _two_digits(number: float) -> str:
    """Rounds to two significant digits, and writes no exponent: 0.034, 12 or 1,200,000."""
    rounded = float(f"{number:.2g}")
    return f"{rounded:,.6f}".rstrip("0").rstrip(".")
