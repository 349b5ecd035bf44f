"""Decides whether a run's reward is flat, has fallen, or has never had a gradient."""

from collections.abc import Sequence
from dataclasses import dataclass

from seatrial.reporting.comparison.paired import FEWEST_TASKS
from seatrial.reporting.report.diagnosis.causes import LikelyCause, likely_causes, updates_too_large, updates_too_small
from seatrial.reporting.trends import Points, change_since_peak, held_out_change, linear_change
from seatrial.runs.reading import MetricsRecord, series

MIN_STEPS_FOR_TREND = 8
"""The number of steps needed to call a reward flat."""
_MIN_STEPS_FOR_STEEP_FALL = 5
_MIN_STEPS_WITHOUT_GRADIENT = 2
"""A run whose steps give no gradient at all is reported after this many, or at its end if it has fewer."""
_MIN_STEPS_FOR_PLATEAU = 40


@dataclass(frozen=True)
class Diagnosis:
    """What is wrong with the reward, such as "Reward is flat", and the likely causes."""

    headline: str
    causes: list[LikelyCause]


def diagnose_records(
    steps: Sequence[MetricsRecord], evals: Sequence[MetricsRecord], config: MetricsRecord
) -> Diagnosis | None:
    """Diagnoses a run from its step and evaluation records. Returns None if there is nothing to report."""
    rewards = series(steps, "mean_reward")
    recent = steps[-max(3, len(steps) // 2) :]
    causes = likely_causes(recent, steps, config)

    if causes and _has_had_no_gradient(steps, config):
        return Diagnosis("Nothing has been learned so far", causes)

    if config.get("rollout.curriculum"):
        return _diagnose_held_out(evals, causes, config)

    if _has_fallen(rewards):
        return Diagnosis("Reward has fallen", [*causes, updates_too_large(config)])

    if len(rewards) < MIN_STEPS_FOR_TREND:
        return None

    if _has_risen(rewards, evals):
        second_half = rewards[len(rewards) // 2 :]
        has_plateau = len(rewards) >= _MIN_STEPS_FOR_PLATEAU and linear_change(second_half).direction() <= 0
        if has_plateau and causes:
            first_step, _ = second_half[0]
            return Diagnosis(f"Reward has been level since step {first_step}", causes)
        return None

    return Diagnosis("Reward is flat", causes or [updates_too_small(config)])


def _has_had_no_gradient(steps: Sequence[MetricsRecord], config: MetricsRecord) -> bool:
    planned = config.get("trainer.max_training_steps") or _MIN_STEPS_WITHOUT_GRADIENT
    if len(steps) < min(planned, _MIN_STEPS_WITHOUT_GRADIENT):
        return False
    return all(step.get("groups_with_signal") == 0 or step.get("optimizer_steps") == 0 for step in steps)


def _diagnose_held_out(
    evals: Sequence[MetricsRecord], causes: list[LikelyCause], config: MetricsRecord
) -> Diagnosis | None:
    """Under a curriculum, the training reward shows which tasks were chosen. Only the held-out score has a trend."""
    if len(evals) < 2:
        return None
    change = held_out_change(evals[0], evals[-1])
    if change is None or change.tasks < FEWEST_TASKS or change.verdict == "better":
        return None
    if change.verdict == "worse":
        return Diagnosis("The held-out score has fallen", [*causes, updates_too_large(config)])
    if evals[-1]["step"] - evals[0]["step"] < MIN_STEPS_FOR_TREND:
        return None
    return Diagnosis("The held-out score is flat", causes or [updates_too_small(config)])


def _has_fallen(rewards: Points) -> bool:
    """Whether the reward has fallen significantly, either over the whole run or since its peak."""
    if len(rewards) < _MIN_STEPS_FOR_STEEP_FALL:
        return False
    if len(rewards) < MIN_STEPS_FOR_TREND:
        # A few steps estimate their own noise badly, so this asks for three standard errors instead of two.
        return linear_change(rewards).direction(errors=3) < 0
    # The highest of many means is high partly by chance, so a fall from the peak needs four standard errors.
    return linear_change(rewards).direction() < 0 or change_since_peak(rewards).direction(errors=4) < 0


def _has_risen(rewards: Points, evals: Sequence[MetricsRecord]) -> bool:
    """Whether the training reward or the held-out score has risen significantly."""
    if linear_change(rewards).direction() > 0:
        return True
    if not evals:
        return False
    held_out = held_out_change(evals[0], evals[-1])
    return held_out is not None and held_out.verdict == "better"
