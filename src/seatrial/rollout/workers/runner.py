"""The driver's side of a run's workers. It writes all that they send back into the run folder."""

import asyncio
import importlib
import logging
import math
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from seatrial.base.errors import SeatrialError, SetupError, first_line
from seatrial.base.leases import Lease, Leases
from seatrial.base.paths import cache_dir
from seatrial.cluster.certificates import Certificates, require_extra
from seatrial.cluster.files import unpack_folder
from seatrial.cluster.jobs import Job, SchedulerAddress, WorkerSetup
from seatrial.cluster.link import Handlers
from seatrial.cluster.processes import LocalProcesses
from seatrial.config import Config
from seatrial.data.localization.answers import is_arctic_export
from seatrial.data.localization.prepared import prepared_task
from seatrial.gateway.endpoints.model import EndpointModel
from seatrial.gateway.session import ServedModel
from seatrial.rollout.attempts import Attempt, AttemptResult, Rollout
from seatrial.rollout.workbench import Check
from seatrial.rollout.workers import trial_jobs
from seatrial.rollout.workers.sampling import SampleServer
from seatrial.rollout.workers.setup import describe_run
from seatrial.rollout.workers.trial_jobs import SentTask, Trials
from seatrial.runs.records import TaskRef
from seatrial.runs.resuming.journal import TurnJournal
from seatrial.runs.store import RunStore

if TYPE_CHECKING:
    from seatrial.cluster.driver import Cluster
    from seatrial.cluster.roster import ConnectedWorker

logger = logging.getLogger(__name__)

OPENER = "seatrial.driver.worker_run:open_run_on_worker"


def check_workers(config: Config) -> SchedulerAddress | None:
    """Returns the user's scheduler, if the config names one. Raises a `SetupError` if it cannot be used safely."""
    settings = config.rollout
    if settings.workers:
        require_extra("rollout.workers")
    if not isinstance(settings.workers, str):
        return None
    assert settings.certificates, "the config's validation demands them"
    if settings.certificates.resolve().is_relative_to(config.run_dir.resolve()):
        raise SetupError("rollout.certificates: a run folder gets copied and shared. Keep the certificates elsewhere.")
    certificates = Certificates.read(settings.certificates, "rollout.certificates")
    wait_seconds = 60 * config.run.wait_for_workers_minutes
    return SchedulerAddress(settings.workers, certificates, settings.driver_port, wait_seconds)


class WorkerRunner:
    """Runs trials on workers, and has the methods of a `Workbench`. A lost worker's trials run again elsewhere."""

    def __init__(
        self, config: Config, store: RunStore, model: ServedModel, cluster: "Cluster", leases: "_WorkersLeases"
    ) -> None:
        self.cluster = cluster
        self._config = config
        self._store = store
        self._model = model
        self._leases = leases
        self._sent_tasks: dict[TaskRef, SentTask] = {}

    @classmethod
    async def start(cls, config: Config, store: RunStore, model: ServedModel) -> Self:
        """Starts the local workers, or connects to the user's scheduler."""
        scheduler = check_workers(config)
        setup = WorkerSetup(OPENER, await describe_run(config, store.id, model))
        await asyncio.to_thread(importlib.import_module, "seatrial.cluster.driver")
        from seatrial.cluster.driver import Cluster

        leases = _WorkersLeases(store.leases)
        handlers: Handlers = {"open_lease": leases.open, "close_lease": leases.close}
        if scheduler:
            cluster = await Cluster.connect(scheduler, setup, handlers)
        else:
            count = int(config.rollout.workers)
            slots = math.ceil(config.rollout.concurrency / count)
            cluster = await Cluster.start_local(
                LocalProcesses(count, slots, store.path / "workers.log"), setup, handlers
            )
        return cls(config, store, model, cluster, leases)

    async def stop(self) -> None:
        self._leases.stop_watching()
        await self.cluster.stop()

    async def run_attempt(self, rollout: Rollout, name: str, journal: TurnJournal) -> AttemptResult:
        task = await self._to_send(rollout.task)
        runs = 0

        async def prepare() -> tuple[Job[tuple[AttemptResult, Trials]], Handlers]:
            nonlocal runs
            runs += 1
            attempt = Attempt(rollout, name, journal.read())
            callbacks: Handlers = {
                "sample": SampleServer(self._model.sampler).sample,
                "record": journal.append_encoded,
                "note_outage": self._note_outage,
            }
            return partial(trial_jobs.run_attempt, attempt, task, journal.conditions), callbacks

        result, trials = await self.cluster.run(f"The rollout {rollout.name}", prepare, rollout.task.family)
        await asyncio.to_thread(self._write_trials, trials)
        if runs > 1:
            result = replace(result, counts=result.counts | {"lost_workers": runs - 1})
        return result

    async def run_check[Result](self, check: Check[Result], task: TaskRef, name: str) -> Result:
        job = partial(trial_jobs.run_check, check, await self._to_send(task), name)

        async def prepare() -> tuple[Job[tuple[Result, Trials]], Handlers]:
            return job, {}

        result, trials = await self.cluster.run(f"The check of {task.name}", prepare, task.family)
        await asyncio.to_thread(self._write_trials, trials)
        return result

    async def _note_outage(self, outage: str, has_tools: bool) -> None:
        assert isinstance(self._model, EndpointModel)
        self._model.endpoint.outage = outage
        self._model.endpoint.has_tools = has_tools

    async def _to_send(self, task: TaskRef) -> SentTask:
        if isinstance(self._config.rollout.workers, int):
            return SentTask(task)
        if task not in self._sent_tasks:
            self._sent_tasks[task] = await asyncio.to_thread(self._with_prepared_copy, task)
        return self._sent_tasks[task]

    def _with_prepared_copy(self, task: TaskRef) -> SentTask:
        """An Arctic task needs a clone of its repository to be prepared, which a worker may be unable to get."""
        if not is_arctic_export(Path(task.path)):
            return SentTask(task)
        try:
            prepared = prepared_task(Path(task.path), self._config)
        except SetupError:  # The trial then fails for the same reason, and is recorded as any broken task's is.
            return SentTask(task)
        return SentTask(task, (prepared, prepared.relative_to(cache_dir())))

    def _write_trials(self, trials: Trials) -> None:
        for name, packed in trials.items():
            if Path(name).name != name or name == "..":
                raise SeatrialError(f"A worker sent a trial folder with the name {name!r}.")
            unpack_folder(packed, self._store.trials / name)


class _WorkersLeases:
    """Keeps a copy of each worker's lease on Snowflake's sandboxes, which outlive a worker's machine."""

    def __init__(self, leases: Leases) -> None:
        self._leases = leases
        self._watchers: dict[str, asyncio.Task[None]] = {}

    async def open(self, worker: "ConnectedWorker", lease: Lease) -> None:
        details: dict[str, Any] = lease.details | {"ids": str(self._leases.folder.absolute() / f"{lease.id}.ids")}
        own_copy = replace(lease, details=details)
        self._leases.open(own_copy)
        self._watchers[lease.id] = asyncio.create_task(self._release_if_lost(worker, own_copy))

    async def close(self, _: "ConnectedWorker", lease: Lease) -> None:
        self._watchers.pop(lease.id).cancel()
        self._leases.close(lease)

    def stop_watching(self) -> None:
        """The run releases the leases that are left as it ends."""
        for watcher in self._watchers.values():
            watcher.cancel()

    async def _release_if_lost(self, worker: "ConnectedWorker", lease: Lease) -> None:
        from seatrial.sandboxes.snowflake.leases import release

        await worker.link.closed.wait()
        try:
            if await asyncio.to_thread(release, lease):
                self._leases.close(lease)
        except SeatrialError as error:
            logger.warning("A lost worker's sandboxes are released when the run ends: %s", first_line(error))
