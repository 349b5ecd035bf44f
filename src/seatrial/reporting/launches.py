"""Records where the time of each launch of a run went, and how that launch ended.

A launch is one command that worked on the run folder. Each of its seconds belongs to exactly one activity, so the
activities add up to the run's time, however the rollouts overlap with the updates.
"""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

from seatrial.base.files import read_json, write_json
from seatrial.base.text import printable

START_UP = "start-up"
"""The activity from the start of the command until the first stage: imports, and starting Prefect's server."""
BETWEEN_STAGES = "between stages"
"""The activity while no stage runs: Prefect records states, or waits to retry a stage."""

_FILE = "launches.json"
_SAVE_SECONDS = 2
"""A launch that is killed loses at most this much of its time."""
_MOST_RETRIES = 100

_command_starts: list[float] = []


@dataclass
class Launch:
    """One command's work on a run folder."""

    started: float
    """In seconds since the epoch."""
    steps_before: int
    """How many steps the run had when the launch began."""
    evals_before: int = 0
    seconds: dict[str, float] = field(default_factory=dict)
    """By activity, which is mostly the name of a stage."""
    state: str = "running"
    """How the launch ended. It stays `running` if the process was killed."""
    error: str | None = None
    stage_faults: list[tuple[str, str]] = field(default_factory=list)
    """The stage and the message of each transient fault, after which a stage is tried again."""

    @property
    def total_seconds(self) -> float:
        return sum(self.seconds.values())


def read_launches(run_dir: Path) -> list[Launch]:
    """Returns the run's launches, oldest first. The list is empty if the folder has no record that can be read."""
    try:
        return [Launch(**values) for values in read_json(run_dir / _FILE)]
    except (OSError, ValueError, TypeError):
        return []


def note_command_start() -> None:
    """Makes the next launch of this process count from now. Imports and Prefect's server come before its folder."""
    _command_starts[:] = [time.monotonic()]


class LaunchClock:
    """Charges each second of a launch to the innermost activity that is under way, and keeps the record up to date."""

    def __init__(self, run_dir: Path, steps_before: int) -> None:
        self._file = run_dir / _FILE
        self._earlier = read_launches(run_dir)
        now = time.monotonic()
        self._counted = _command_starts.pop() if _command_starts else now
        evals_before = len(list(run_dir.glob("evals/*.json")))
        self._launch = Launch(time.time() - (now - self._counted), steps_before, evals_before)
        self._activities = [START_UP]
        self._lock = threading.RLock()
        self._has_ended = threading.Event()

    @contextmanager
    def saving(self) -> Iterator[None]:
        """Saves the record regularly from a thread, so that it survives a kill, and a report shows it during a run."""
        threading.Thread(target=self._keep_saving, name="launch clock", daemon=True).start()
        try:
            yield
        finally:
            self._has_ended.set()

    @contextmanager
    def during(self, activity: str) -> Iterator[None]:
        with self._lock:
            self._count()
            self._activities[0] = BETWEEN_STAGES
            self._activities.append(activity)
        try:
            yield
        finally:
            with self._lock:
                self._count()
                self._activities.remove(activity)

    def note_stage_fault(self, stage: str, error: BaseException) -> None:
        with self._lock:
            self._launch.stage_faults.append((stage, printable(str(error) or type(error).__name__)))
            del self._launch.stage_faults[:-_MOST_RETRIES]

    def end(self, state: str, error: str | None) -> None:
        with self._lock:
            self._launch.state = state
            self._launch.error = error
            self._save()
            self._has_ended.set()

    def _count(self) -> None:
        now = time.monotonic()
        activity = self._activities[-1]
        self._launch.seconds[activity] = self._launch.seconds.get(activity, 0.0) + now - self._counted
        self._counted = now

    def _keep_saving(self) -> None:
        self._save()
        while not self._has_ended.wait(_SAVE_SECONDS):
            self._save()

    def _save(self) -> None:
        """The times are only shown to the user, so a full disk does not make this fail."""
        with self._lock, suppress(OSError):
            if not self._has_ended.is_set():
                self._count()
                write_json(self._file, [asdict(each) for each in (*self._earlier, self._launch)], indent=1, sync=False)
