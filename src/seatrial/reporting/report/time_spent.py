"""Divides a report's time among the activities that took it."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

from seatrial.reporting.launches import BETWEEN_STAGES, START_UP, Launch, read_launches
from seatrial.reporting.report.history import History, RunRecords
from seatrial.runs.reading import total

_TITLES = {
    START_UP: "Start-up: imports and Prefect's server",
    "preflight": "Preflight and first-task check",
    "first-task check": "Preflight and first-task check",
    "export": "Export of the tasks",
    "agent set-up": "Setting up the agent",
    "inherit": "Loading the model",
    "provision": "Loading the model",
    "roll out": "Rollouts",
    "update": "Updates",
    "sync": "Weight sync",
    "checkpoint": "Checkpoints",
    "record": "Recording metrics",
    "evaluate": "Evaluation",
    "publish": "Saving the model",
    BETWEEN_STAGES: "Prefect, between stages",
}
"""Any other activity has its own name as its title."""
_METRICS = {"roll out": "rollout_seconds", "update": "update_seconds", "sync": "sync_seconds"}


@dataclass(frozen=True)
class LaunchRow:
    """One launch, as the page's table shows it."""

    started: str
    first_step: str
    seconds: float
    state: str
    error: str | None
    stage_faults: Sequence[tuple[str, str]]


@dataclass(frozen=True)
class TimeSpent:
    """The time during which a command worked on the report's runs."""

    seconds: dict[str, float]
    """By the activity's title."""
    launches: list[LaunchRow]
    is_whole: bool
    """False if some steps or evaluations are older than the record of launches. Only their own time is known."""

    @property
    def total(self) -> float:
        return sum(self.seconds.values())


def time_spent(history: History) -> TimeSpent:
    seconds: dict[str, float] = defaultdict(float)
    rows = []
    is_whole = True
    for run in history.runs:
        launches = read_launches(run.folder.path)
        earlier = _before_first_launch(run, launches)
        is_whole = is_whole and not any(earlier.values())
        for activities in (earlier, *(launch.seconds for launch in launches)):
            for activity, spent in activities.items():
                seconds[_TITLES.get(activity, activity.capitalize())] += spent
        rows += [_row(run, launch, is_last=launch is launches[-1]) for launch in launches]
    return TimeSpent(dict(seconds), rows, is_whole)


def _before_first_launch(run: RunRecords, launches: Sequence[Launch]) -> dict[str, float]:
    """The time that the metrics record of the steps and evaluations which no launch on record has made."""
    steps = run.steps
    evals = run.evals
    if launches:
        steps = steps[: launches[0].steps_before]
        evals = evals[: launches[0].evals_before]
    seconds = {activity: total(steps, metric) for activity, metric in _METRICS.items()}
    return seconds | {"evaluate": total(evals, "seconds")}


def _row(run: RunRecords, launch: Launch, *, is_last: bool) -> LaunchRow:
    state = launch.state
    if state == "running" and not (is_last and run.folder.has_writer()):
        state = "interrupted"
    started = f"{datetime.fromtimestamp(launch.started, UTC):%Y-%m-%d %H:%M:%S}"
    first_step = run.step_name(launch.steps_before)
    return LaunchRow(started, first_step, launch.total_seconds, state, launch.error, launch.stage_faults)
