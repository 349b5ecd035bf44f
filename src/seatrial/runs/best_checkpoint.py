"""Finds the checkpoint of a run that scored highest on the held-out tasks.

The answer follows from the evaluation records and the checkpoints on disk. Nothing else is stored, so no kill can leave
it out of date.
"""

import statistics
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from seatrial.base.files import read_json
from seatrial.runs.folder import RunFolder
from seatrial.runs.reading import MetricsRecord

OPTIMISTIC = "A score that was chosen as the highest of several is optimistic. For a fair one, evaluate on other tasks."

_ROUNDING = 1e-9


@dataclass(frozen=True)
class BestCheckpoint:
    """The kept checkpoint with the highest held-out score."""

    step: int
    avg_score: float
    tasks: int
    higher_step: int | None
    """A step that scored higher still, and is not kept. It is 0 if the run began with a better model."""
    higher_score: float | None

    def sentence(self) -> str:
        text = f"The best checkpoint is that of step {self.step}: {self.avg_score:.3f} on {self.tasks} held-out tasks."
        if self.higher_step == 0:
            text += f" The model that the run began with scored higher, {self.higher_score:.3f}."
        elif self.higher_step is not None:
            text += f" Step {self.higher_step} scored higher, {self.higher_score:.3f}, but has no checkpoint."
        return f"{text} {OPTIMISTIC}"


def best_checkpoint(folder: RunFolder) -> BestCheckpoint | None:
    """Returns None if no step has both a checkpoint and a score."""
    evaluations = folder.evals()
    kept = folder.checkpoints()
    best = best_evaluation([each for each in evaluations if each["step"] in kept])
    if best is None:
        return None
    highest = best_evaluation([each for each in evaluations if each["step"] not in kept] + [best])
    if highest is None or highest is best:
        return BestCheckpoint(best["step"], best["avg_score"], best["tasks"], None, None)
    return BestCheckpoint(best["step"], best["avg_score"], best["tasks"], highest["step"], highest["avg_score"])


def best_step(folder: RunFolder, steps: Collection[int]) -> int | None:
    """Which of these steps scored highest, or None if none has a score. It reads only their evaluations."""
    files = [folder.path / "evals" / f"{step:06}.json" for step in sorted(steps)]
    best = best_evaluation([read_json(file) for file in files if file.exists()])
    if best is None:
        return None
    return int(best["step"])


def best_evaluation(evaluations: Sequence[MetricsRecord]) -> MetricsRecord | None:
    """The evaluation with the highest score. Of equals, it is the last.

    Errors must not win by removing hard tasks. So two evaluations are compared on the tasks that both scored, and one
    that lost half of the tasks takes no part.
    """
    most_tasks = max((len(each.get("scores") or {}) for each in evaluations), default=0)
    best = None
    for evaluation in evaluations:
        if 2 * len(evaluation.get("scores") or {}) <= most_tasks:
            continue
        if best is None or _gain(best, evaluation) > -_ROUNDING:
            best = evaluation
    return best


def _gain(before: MetricsRecord, after: MetricsRecord) -> float:
    shared = before["scores"].keys() & after["scores"].keys()
    return statistics.fmean([after["scores"][task] - before["scores"][task] for task in shared] or [0.0])
