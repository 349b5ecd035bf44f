"""Sums up runs in a few values each, for `seatrial list` and for the series of a schedule.

A summary reads a few small files of a run, and none of its episodes.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from seatrial.base.errors import SeatrialError, first_line
from seatrial.base.files import read_json
from seatrial.runs.folder import SCHEDULED_RUNS, RunFolder
from seatrial.runs.reading import settings
from seatrial.runs.schedules.series import Series

DAMAGE = (SeatrialError, OSError, ValueError, KeyError, TypeError, AttributeError)
"""What reading a torn record, or another program's file of the same name, can raise."""


@dataclass(frozen=True)
class HeldOutScore:
    """The result of one evaluation."""

    step: int
    avg_score: float
    standard_error: float | None
    tasks: int


@dataclass(frozen=True)
class RunSummary:
    """One run, or one evaluation on its own."""

    path: Path
    state: str
    """As `status` gives it, or `unreadable`."""
    created: str | None = None
    model_name: str | None = None
    steps: int = 0
    first_version: int = 0
    """How many updates the weights had had when the run began. It is above 0 with `run.continue_from`."""
    first_score: HeldOutScore | None = None
    last_score: HeldOutScore | None = None
    has_model: bool = False
    error: str | None = None
    """Why the run failed, or why it cannot be read."""


@dataclass(frozen=True)
class SeriesSummary:
    """The runs of one schedule."""

    series: Series
    runs: tuple[RunSummary, ...]
    """Oldest first."""
    best: RunSummary | None
    """The run that has the best model, which `series.best_model` links to."""


def summarize_run(folder: RunFolder) -> RunSummary:
    """A run that cannot be read gets the state `unreadable`, so that it does not hide the others."""
    try:
        return _read_summary(folder)
    except DAMAGE as error:
        return RunSummary(folder.path, "unreadable", error=first_line(error))


def summarize_series(path: Path) -> SeriesSummary | None:
    """Returns the series in a schedule's `run.dir` or its `scheduled` folder, or None if `path` holds none."""
    series = Series(schedule_dir(path))
    runs = tuple(summarize_run(run) for run in series.runs())
    if not runs:
        return None
    try:
        best_name = (series.best() or {}).get("run")
    except DAMAGE:
        best_name = None
    return SeriesSummary(series, runs, next((run for run in runs if run.path.name == best_name), None))


def schedule_dir(path: Path) -> Path:
    """Takes a schedule's `scheduled` folder to mean the `run.dir` that holds it."""
    if path.name == SCHEDULED_RUNS and not RunFolder(path).exists and not (path / SCHEDULED_RUNS).exists():
        return path.parent
    return path


def current_state(folder: RunFolder) -> str:
    """A run still writes files after it has recorded its final state, so it counts as running until it unlocks."""
    if folder.has_writer():
        return "running"
    return folder.state()


def _read_summary(folder: RunFolder) -> RunSummary:
    header = folder.header()
    evaluations = sorted((folder.path / "evals").glob("[0-9]*.json"))
    return RunSummary(
        path=folder.path,
        state=current_state(folder),
        created=_text(header.get("created")),
        model_name=_text(settings(folder).get("model.name")),
        steps=folder.steps_done(),
        first_version=folder.first_version(),
        first_score=_first_score(evaluations),
        last_score=_first_score(evaluations[::-1]),
        has_model=folder.model.is_dir(),
        error=_text(header.get("error")),
    )


def _first_score(files: list[Path]) -> HeldOutScore | None:
    for file in files:
        record = read_json(file)
        if record.get("avg_score") is not None:
            return HeldOutScore(
                int(record["step"]), float(record["avg_score"]), record.get("standard_error"), int(record["tasks"])
            )
    return None


def _text(value: Any) -> str | None:
    if value is None:
        return None
    return str(value)
