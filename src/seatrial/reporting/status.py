"""Builds what `seatrial status --json` and `seatrial list --json` print. The keys are public."""

import os
from dataclasses import asdict
from pathlib import Path
from typing import Any

from seatrial.base.errors import SetupError
from seatrial.base.paths import describe_missing, display_path
from seatrial.reporting.summaries import (
    RunSummary,
    SeriesSummary,
    current_state,
    schedule_dir,
    summarize_run,
    summarize_series,
)
from seatrial.runs.best_checkpoint import OPTIMISTIC, best_checkpoint
from seatrial.runs.folder import SCHEDULED_RUNS, SIDE_RUNS, RunFolder
from seatrial.runs.reading import find_run, without_task_results

_FOLDER_DEPTH = 3
"""How many levels below the given folder `list_runs` looks for runs."""


def run_status(path: Path) -> dict[str, Any]:
    """Returns the state, metrics, checkpoints and open leases of the run at `path`.

    For a schedule's folder, those are the newest run's, and `series` describes all of its runs.
    """
    path = schedule_dir(path.expanduser().absolute())
    series = summarize_series(path)
    folder = _shown_run(path, series)
    return {
        "state": current_state(folder),
        "stage": folder.stage(),
        "error": folder.header().get("error"),
        "dir": str(folder.path),
        "model": str(folder.model) if folder.model.is_dir() else None,
        "steps": folder.steps(),
        "evals": [without_task_results(each) for each in folder.evals()],
        "checkpoints": folder.checkpoints(),
        "best_checkpoint": _describe_best_checkpoint(folder),
        "episodes": {"ids": folder.episode_ids()},
        "leases": [asdict(lease) for lease in folder.leases.still_open()],
        "series": series and _describe_series(series),
    }


def list_runs(folder: str | Path = "runs") -> list[dict[str, Any]]:
    """Describes each run, scheduled run and evaluation in a folder, oldest first. A damaged one is `unreadable`."""
    path = schedule_dir(Path(folder).expanduser().absolute())
    if not path.exists():
        raise SetupError(describe_missing(path))
    if not path.is_dir():
        raise SetupError(f"{display_path(path)} is no folder.")
    # Links may lead to a run more than once. Its shortest path comes last, and so is the one that stays.
    found = sorted(_runs_in(path, _FOLDER_DEPTH), key=lambda run: -len(run["dir"]))
    distinct = {os.path.realpath(run["dir"]): run for run in found}
    return sorted(distinct.values(), key=lambda run: (run["created"] or "", run["dir"]))


def _shown_run(path: Path, series: SeriesSummary | None) -> RunFolder:
    """A damaged run does not hide its series: the newest one that can be read is shown."""
    if series and not RunFolder(path).exists:
        for run in reversed(series.runs):
            if run.state != "unreadable":
                return RunFolder(run.path)
    return find_run(path)


def _describe_best_checkpoint(folder: RunFolder) -> dict[str, Any] | None:
    best = best_checkpoint(folder)
    if best is None:
        return None
    return {"step": best.step, "avg_score": best.avg_score, "tasks": best.tasks, "note": best.sentence()}


def _describe_series(series: SeriesSummary) -> dict[str, Any]:
    runs = _describe_scheduled_runs(series)
    best = next((run for run in runs if run["is_best"]), None)
    if best:
        best = best | {"model": str(series.series.best_model), "note": OPTIMISTIC}
    return {"dir": str(series.series.path.parent), "runs": runs, "best": best}


def _describe_scheduled_runs(series: SeriesSummary) -> list[dict[str, Any]]:
    return [_describe_run(run, "scheduled") | {"is_best": run is series.best} for run in series.runs]


def _describe_run(run: RunSummary, kind: str) -> dict[str, Any]:
    score = run.last_score
    return {
        "dir": str(run.path),
        "kind": kind,
        "state": run.state,
        "created": run.created,
        "model_name": run.model_name,
        "steps": run.steps,
        "first_score": run.first_score and run.first_score.avg_score,
        "avg_score": score and score.avg_score,
        "standard_error": score and score.standard_error,
        "tasks": score and score.tasks,
        "eval_step": score and score.step,
        "model": str(RunFolder(run.path).model) if run.has_model else None,
        "is_best": False,
        "error": run.error,
    }


def _runs_in(path: Path, depth: int) -> list[dict[str, Any]]:
    """Looks no further into a run's folder than for its evaluations and its schedule."""
    try:
        entries = set(os.listdir(path))
    except OSError as error:
        return [_describe_run(RunSummary(path, "unreadable", error=error.strerror), "run")]
    is_run = "run.json" in entries
    if is_run and path.parent.name == SIDE_RUNS:
        if path.name.endswith("-eval"):
            return [_describe_run(summarize_run(RunFolder(path)), "evaluation")]
        return []  # A check, a preview or a teacher has no score.
    found = []
    if is_run:
        found.append(_describe_run(summarize_run(RunFolder(path)), "run"))
    for header in path.glob(f"{SIDE_RUNS}/*-eval/run.json"):
        found.append(_describe_run(summarize_run(RunFolder(header.parent)), "evaluation"))
    series = summarize_series(path) if SCHEDULED_RUNS in entries else None
    if series:
        found += _describe_scheduled_runs(series)
        for header in series.series.path.glob(f"[0-9]*/{SIDE_RUNS}/*-eval/run.json"):
            found.append(_describe_run(summarize_run(RunFolder(header.parent)), "evaluation"))
    if found or depth == 0:
        return found
    for name in entries - {SIDE_RUNS}:
        if not name.startswith(".") and os.path.isdir(path / name):
            found += _runs_in(path / name, depth - 1)
    return found
