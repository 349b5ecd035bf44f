"""Writes the sentence that a report opens with: whether the model changed by more than the noise."""

from collections.abc import Mapping
from dataclasses import dataclass

from seatrial.reporting.comparison.paired import FEWEST_TASKS, PairedDifference
from seatrial.reporting.report.diagnosis.rules import MIN_STEPS_FOR_TREND
from seatrial.reporting.report.history import History, RunRecords
from seatrial.reporting.trends import held_out_change, linear_change
from seatrial.runs.reading import MetricsRecord, series

_HELD_OUT_HEADLINES = {
    "better": "The model got better on held-out tasks, by more than the noise.",
    "worse": "The model got worse on held-out tasks, by more than the noise.",
    "no clear difference": "The change on held-out tasks does not exceed the noise.",
}
_TRAINING_HEADLINES = {
    1: "The training reward rose by more than the noise.",
    -1: "The training reward fell by more than the noise.",
    0: "The change in training reward does not exceed the noise.",
}
_TRAINING_TONES = {1: "up", -1: "down", 0: "level"}
TONES = {"better": "up", "worse": "down", "no clear difference": "level"}


@dataclass(frozen=True)
class Opening:
    """The report's first sentence, and the figures behind it."""

    headline: str
    detail: str
    tone: str = "level"


@dataclass(frozen=True)
class EvaluationRow:
    """An evaluation that has a score."""

    name: str
    """Such as "step 40"."""
    round_key: str
    record: MetricsRecord
    change: PairedDifference | None
    """Since the first evaluation."""


def evaluation_rows(history: History) -> list[EvaluationRow]:
    scored = history.scored_evals()
    digests = {run.number: _digests(run) for run in history.runs}
    rows = []
    for run, record in scored:
        first_run, first = scored[0]
        change = None
        if record is not first:
            before = digests[first_run.number]
            edited = {name for name, digest in digests[run.number].items() if before.get(name, digest) != digest}
            change = held_out_change(first, record, without=edited)
        rows.append(
            EvaluationRow(run.step_name(record["step"]), run.key(f"evaluation-{record['step']}"), record, change)
        )
    return rows


def opening(history: History, evaluations: list[EvaluationRow]) -> Opening:
    if history.is_evaluation:
        return _evaluation_opening(evaluations)
    if len(evaluations) < 2 or evaluations[-1].change is None:
        return _training_opening(history, evaluations)
    first, *_, last = evaluations
    assert last.change is not None
    detail = _figures(last.change, first.name, last.name)
    first_run, first_record = history.scored_evals()[0]
    if first_record["step"] == 0 and first_run.config.get("data.warm_start") and not first_run.folder.origin():
        detail += " Step 0 is after the warm start."
    unscored_steps = len(history.steps()) - max(each["step"] for each in history.evals())
    if unscored_steps > 0:
        detail += f" The steps since then, {unscored_steps} of them, have not been evaluated."
    return Opening(_HELD_OUT_HEADLINES[last.change.verdict], detail, TONES[last.change.verdict])


def _figures(change: PairedDifference, before: str, after: str) -> str:
    scores = f"from {change.before:.3f} at {before} to {change.after:.3f} at {after}"
    if change.tasks == 1:
        text = f"On one task, the score went {scores}."
    else:
        low, high = change.interval
        text = f"On {change.tasks:,} tasks, the score went {scores}. "
        text += f"That is {change.difference:+.3f}, with a 95% interval from {low:+.3f} to {high:+.3f}."
    if change.tasks < FEWEST_TASKS:
        text += f" It takes at least {FEWEST_TASKS} tasks to show a change."
    return text


def _digests(run: RunRecords) -> Mapping[str, str]:
    """A task that was edited between two runs of a series is another task, though it keeps its name."""
    split = run.folder.tasks() if run.number else None
    if split is None:
        return {}
    return {task.name: task.digest for task in split.eval}


def _training_opening(history: History, evaluations: list[EvaluationRow]) -> Opening:
    reason = f"A comparison on held-out tasks takes two evaluations, and the run has {len(evaluations)}."
    if len(evaluations) > 1:
        reason = "The first and the last evaluation share no scored task."
    rewards = series(history.steps(), "mean_reward")
    is_comparable = not any(run.config.get("rollout.curriculum") for run in history.runs)
    if len(rewards) < MIN_STEPS_FOR_TREND or not is_comparable:
        return Opening("Nothing shows yet whether the model has changed by more than the noise.", reason)
    change = linear_change(rewards)
    detail = (
        f"A line through the rewards of {len(rewards)} steps changes by {change.size:+.3f}, with a standard error of "
        f"{change.error:.3f}. That says nothing of new tasks. {reason}"
    )
    return Opening(_TRAINING_HEADLINES[change.direction()], detail, _TRAINING_TONES[change.direction()])


def _evaluation_opening(evaluations: list[EvaluationRow]) -> Opening:
    if not evaluations:
        return Opening("This evaluation has no score yet.", "The table of tasks has the rollouts that have ended.")
    record = evaluations[-1].record
    headline = f"The score is {record['avg_score']:.3f} on one task, which says nothing of the noise."
    if record.get("standard_error") is not None:
        headline = (
            f"The score is {record['avg_score']:.3f} on {record['tasks']:,} tasks, "
            f"with a standard error of {record['standard_error']:.3f}."
        )
    detail = "`seatrial compare` tells whether it differs from another evaluation's by more than the noise."
    return Opening(headline, detail)
