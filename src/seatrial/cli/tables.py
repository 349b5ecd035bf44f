"""Prints the output of `seatrial status`, `list` and `compare` as text and tables."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from seatrial.base.paths import display_path
from seatrial.base.text import printable
from seatrial.runs.best_checkpoint import OPTIMISTIC

_STEPS_SHOWN = 20
_CHANGES_SHOWN = 5
_STEP_COLUMNS = ("step", "mean_reward", "graded", "errored", "entropy", "seconds")
_EVAL_COLUMNS = ("step", "avg_score", "standard_error", "tasks")
_UNLIMITED_WIDTH = 10_000
"""A table is never squeezed to the terminal, because a folder's name that is cut or folded cannot be copied."""


def print_status(status: dict[str, Any]) -> None:
    """Print a run's state, its newest steps and its evaluations. `status` is what `status --json` prints."""
    if status["series"]:
        _print_series(status["series"])
    state = status["state"]
    if state == "running" and status["stage"]:
        state += f" ({status['stage']})"
    counts = (
        f"{len(status['steps'])} steps, {len(status['episodes']['ids'])} episodes, {len(status['leases'])} open leases"
    )
    _say(f"{status['dir']}: {state}; {counts}")
    for label in ("error", "model"):
        if status[label]:
            _say(f"{label.capitalize()}: {status[label]}")
    _print_table(status["steps"][-_STEPS_SHOWN:], _STEP_COLUMNS)
    _print_table(status["evals"], _EVAL_COLUMNS)
    if status["checkpoints"]:
        _say(f"Checkpoints: {', '.join(map(str, status['checkpoints']))}")
    if status["best_checkpoint"]:
        _say(status["best_checkpoint"]["note"])


def print_runs(runs: list[dict[str, Any]], folder: Path) -> None:
    """Print what `list --json` has under `runs`."""
    if not runs:
        _say(f"There is no run in {display_path(folder)}.")
    rows = []
    for run in runs:
        model = run["model_name"] and Path(run["model_name"]).name
        rows.append(_run_row(run) | {"folder": display_path(Path(run["dir"])), "model": model})
    _print_table(rows, ("folder", "kind", "state", "created", "model", "steps", "score", "tasks"))
    _print_unreadable(runs)
    if any(run["is_best"] for run in runs):
        _say(f"* The best model of its schedule. {OPTIMISTIC}")


def print_comparison(result: dict[str, Any]) -> None:
    """Print what `compare --json` prints."""
    for label in ("a", "b"):
        side = result[label]
        _say(f"{label.upper()}: {display_path(Path(side['dir']))}@{side['step']} ({side['model']})")
    _say(result["summary"])
    gained = result["gained"]
    lost = result["lost"]
    _say(f"Tasks: {len(gained)} gained, {len(lost)} lost, {result['tasks'] - len(gained) - len(lost)} unchanged.")
    for heading, changes in (("gained most", gained), ("lost most", lost)):
        rows = [
            {heading: each["name"], "A": each["a"], "B": each["b"], "B - A": f"{each['difference']:+.3f}"}
            for each in changes[:_CHANGES_SHOWN]
        ]
        _print_table(rows, (heading, "A", "B", "B - A"))
    for warning in result["warnings"]:
        _say(f"Warning: {warning}")


def _print_series(series: dict[str, Any]) -> None:
    runs = series["runs"]
    _say(f"{series['dir']}: a schedule with {len(runs)} runs")
    rows = [_run_row(run) | {"run": Path(run["dir"]).name} for run in runs]
    _print_table(rows, ("run", "state", "steps", "score", "tasks"))
    _print_unreadable(runs)
    best = series["best"]
    if best:
        _say(f"* The best model, of the run {Path(best['dir']).name}: {best['model']}")
        _say(best["note"])
    else:
        _say("No model has been marked as the best yet.")
    print()


def _print_unreadable(runs: list[dict[str, Any]]) -> None:
    for run in runs:
        if run["state"] == "unreadable":
            _say(f"{display_path(Path(run['dir']))} cannot be read: {run['error']}")


def _run_row(run: dict[str, Any]) -> dict[str, Any]:
    score = _cell(run["avg_score"])
    if run["standard_error"] is not None:
        score += f" ±{_cell(run['standard_error'])}"
    if run["is_best"]:
        score += " *"
    row = run | {"score": score, "created": run["created"] and run["created"][:16].replace("T", " ")}
    if run["kind"] == "evaluation":
        row["steps"] = run["eval_step"] or None  # That of the checkpoint, if it scored one.
    return row


def _say(text: str) -> None:
    print(printable(text))


def _print_table(rows: list[dict[str, Any]], columns: Sequence[str]) -> None:
    if not rows:
        return
    table = Table(*columns, box=box.SIMPLE_HEAD)
    for row in rows:
        table.add_row(*(_cell(row.get(column)) for column in columns))
    Console(highlight=False, markup=False, emoji=False, width=_UNLIMITED_WIDTH).print(table)


def _cell(value: object) -> str:
    if value is None:
        return "-"
    if isinstance(value, float):
        return f"{value:.3f}"
    return printable(str(value)).replace("\n", "\\n")
