"""The jobs that a worker runs for a run. Each gets its task's files first, and sends its trial folders back."""

import asyncio
import copy
import shutil
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from weakref import WeakValueDictionary

from seatrial.base.paths import cache_dir, diagnose_full_disk
from seatrial.cluster.files import FileReceiver, PackedFolder, pack_folder
from seatrial.cluster.jobs import CallBack
from seatrial.gateway.endpoints.model import EndpointModel
from seatrial.rollout.attempts import Attempt, AttemptResult
from seatrial.rollout.workbench import Check, Workbench
from seatrial.rollout.workers.sampling import DriversSampler
from seatrial.runs.records import TaskRef
from seatrial.runs.resuming.journal import JournalEntry, encode_entry

type Trials = dict[str, PackedFolder]
"""Trial folders, by their names."""


@dataclass(frozen=True)
class SentTask:
    """A task of the driver's."""

    reference: TaskRef
    prepared: tuple[Path, Path] | None = None
    """For a task that only the driver can prepare: the prepared copy, and that copy's place within a cache."""


@dataclass(frozen=True)
class WorkersRun:
    """What a worker has built for a run."""

    workbench: Workbench
    files: FileReceiver | None
    """None if the worker can read the driver's files where they are."""
    trial_locks: WeakValueDictionary[str, asyncio.Lock] = field(default_factory=WeakValueDictionary)


async def run_attempt(
    attempt: Attempt, task: SentTask, journal_conditions: str, run: WorkersRun, call_back: CallBack
) -> tuple[AttemptResult, Trials]:
    async def record(entry: JournalEntry) -> None:
        await call_back("record", encode_entry(entry, journal_conditions))

    runner = copy.copy(run.workbench.runner)
    model = replace(runner.model, sampler=DriversSampler(call_back))
    if isinstance(model, EndpointModel):  # An outage is the driver's to keep, because only it finds out when one ends.
        model = replace(model, endpoint=replace(model.endpoint, outage=None))
    runner.model = model
    rollout = replace(attempt.rollout, task=await _receive(task, run))
    async with _collecting_trials(run, attempt.name) as trials:
        result = await runner.run(replace(attempt, rollout=rollout), record)
    if isinstance(model, EndpointModel) and model.endpoint.outage:
        await call_back("note_outage", model.endpoint.outage, model.endpoint.has_tools)
    return result, trials


async def run_check[Result](
    check: Check[Result], task: SentTask, name: str, run: WorkersRun, _: CallBack
) -> tuple[Result, Trials]:
    reference = await _receive(task, run)
    async with _collecting_trials(run, name) as trials:
        result = await check(run.workbench, reference, name)
    return result, trials


async def _receive(task: SentTask, run: WorkersRun) -> TaskRef:
    if run.files is None:
        return task.reference
    try:
        if task.prepared:
            source, place = task.prepared
            await run.files.fetch_to(source, cache_dir() / place)
        folder = await run.files.fetch(Path(task.reference.path))
    except OSError as error:
        raise diagnose_full_disk(error=error) or error from None
    return replace(task.reference, path=str(folder))


@asynccontextmanager
async def _collecting_trials(run: WorkersRun, name: str) -> AsyncIterator[Trials]:
    """Yields a dict, which after the block has the trial folders that begin with `name`. They leave the disk."""
    root = run.workbench.store.trials
    trials: Trials = {}
    # A job that was cancelled may still be cleaning up when its next run arrives.
    async with run.trial_locks.setdefault(name, asyncio.Lock()):
        yield trials
        disk_error = diagnose_full_disk(cache_dir())
        if disk_error:  # The policy's commands may have failed for want of space.
            raise disk_error
        trials |= await asyncio.to_thread(_take_trials, root, name)


def _take_trials(root: Path, name: str) -> Trials:
    trials = {}
    for folder in root.glob("*/"):
        if folder.name == name or folder.name.startswith(f"{name}-"):
            trials[folder.name] = pack_folder(folder)
            shutil.rmtree(folder, ignore_errors=True)
    return trials
