"""Makes Harbor load each task once for all its trials.

Harbor would parse and validate the task for every trial, and hash its whole folder twice, all on the event loop.
`tests/rollout/test_harbor_patches.py` fails when the Harbor code that these patches rely on changes.
"""

import copy
import threading
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from pathlib import Path

import harbor.models.job.lock
from harbor.models.task.task import Task
from harbor.models.trial.config import TrialConfig
from harbor.publisher.packager import Packager
from harbor.tasks.client import TaskDownloadResult
from harbor.trial.trial import Trial

from seatrial.base.files import folder_digest

_MAX_TASKS = 1024
"""How many tasks stay loaded. Only those whose rollouts are under way need to."""

_slots_lock = threading.Lock()


class _HashedOnceTask(Task):
    """Keeps the checksum that Harbor writes into a trial's result."""

    @cached_property
    def checksum(self) -> str:
        return super().checksum


@dataclass(frozen=True)
class LoadedTask:
    """A task, and the hash that Harbor writes into a trial's lock file."""

    task: Task
    content_hash: str


class _Slot:
    """The place of one task. A group's trials ask for it at the same moment, and all but one wait for its lock."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.loaded: LoadedTask | None = None


_being_created: ContextVar[LoadedTask] = ContextVar("being_created")
"""The task of the trial that `create_trial` is creating."""


class _TrialOfLoadedTask(Trial):
    """Serves only to call `create`, which returns one of Harbor's own subclasses."""

    @staticmethod
    async def _load_task(config: TrialConfig) -> tuple[Task, TaskDownloadResult]:
        task = _being_created.get().task
        return task, TaskDownloadResult(path=task.task_dir, download_time_sec=0, cached=True)


class _PackagerOfLoadedTask(Packager):
    """Gives the hash of the loaded task to the code that writes a trial's lock file."""

    @staticmethod
    def compute_content_hash(task_dir: Path) -> tuple[str, list[Path]]:
        loaded = _being_created.get(None)
        if loaded is None:  # The program that uses Seatrial is running a trial of its own.
            return Packager.compute_content_hash(task_dir)
        return loaded.content_hash, []  # The lock file does not list the files.


harbor.models.job.lock.Packager = _PackagerOfLoadedTask  # type: ignore[misc]


async def create_trial(config: TrialConfig, loaded: LoadedTask) -> Trial:
    """Does what `Trial.create` does, without reading the task's folder."""
    token = _being_created.set(loaded)
    try:
        return await _TrialOfLoadedTask.create(config)
    finally:
        _being_created.reset(token)


def load_for_trial(folder: Path) -> LoadedTask:
    """Returns a copy of the task for one trial. The folder is read again if any of its files has changed. Blocks."""
    folder = folder.resolve()
    digest = folder_digest(folder)
    with _slots_lock:
        slot = _slot_of(folder, digest)
    with slot.lock:
        if slot.loaded is None:
            slot.loaded = _load(folder)
    task = copy.copy(slot.loaded.task)
    task.config = task.config.model_copy(deep=True)  # A trial writes the config's overrides into it.
    return LoadedTask(task, slot.loaded.content_hash)


@lru_cache(_MAX_TASKS)
def _slot_of(folder: Path, digest: str) -> _Slot:
    """The arguments are only the cache's key."""
    return _Slot()


def _load(folder: Path) -> LoadedTask:
    task = _HashedOnceTask(folder)
    # The upload of the tests asks this several times for each file.
    task.file_filter.is_excluded = cache(task.file_filter.is_excluded)  # type: ignore[method-assign]
    _ = task.checksum  # Computed now, so that each copy has it.
    content_hash, _files = Packager.compute_content_hash(folder)
    return LoadedTask(task, content_hash)
