"""Decides whether a scheduled run's model is the best of its schedule so far."""

from typing import Any

from seatrial.base.paths import display_path
from seatrial.reporting.trends import paired_change
from seatrial.runs.best_checkpoint import OPTIMISTIC
from seatrial.runs.folder import RunFolder
from seatrial.runs.schedules.series import Series


def mark_if_best(series: Series, run: RunFolder) -> str:
    """Marks the run's model as the best if it beats the best so far. Returns the verdict, for the user."""
    scores = _final_scores(run)
    if not scores:
        return "The model was not evaluated, so it cannot be marked as the best."
    with series.best_lock:
        best = series.best()
        reason = "no other has been marked"
        if best is not None and best["run"] != run.path.name:
            wins, reason = _compare(scores, best)
            if not wins:
                return f"The best model stays as it was: {reason}."
        series.record_best(run, scores)
    verdict = f"This is the best model so far, {display_path(series.best_model)}: {reason}."
    if best is None:
        return verdict
    return f"{verdict} {OPTIMISTIC}"


def is_best(run: RunFolder) -> bool:
    """Whether the run belongs to a schedule, and has that schedule's best model."""
    series = Series.of(run.path)
    if series is None:
        return False
    best = series.best()
    return best is not None and best["run"] == run.path.name


def _final_scores(run: RunFolder) -> dict[str, float]:
    """The last step's score on each held-out task, by the task's digest: a task that was edited is another task."""
    final = next((each for each in run.evals() if each["step"] == run.steps_done()), None)
    tasks = run.tasks()
    if final is None or tasks is None:
        return {}
    return {task.digest: final["scores"][task.name] for task in tasks.eval if task.name in final["scores"]}


def _compare(scores: dict[str, float], best: dict[str, Any]) -> tuple[bool, str]:
    """Returns whether `scores` are better by more than one standard error, and the reason."""
    change = paired_change(best, {"scores": scores})
    if change is None:
        return False, f"it and {best['run']} share fewer than two held-out tasks. Delete best.json to start again"
    shared_tasks = len(scores.keys() & best["scores"].keys())
    reason = (
        f"{change.size:+.3f} against {best['run']} on {shared_tasks} tasks, "
        f"with a paired standard error of {change.error:.3f}"
    )
    return change.direction(errors=1) > 0, reason
