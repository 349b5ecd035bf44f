"""The driver's side of a cluster: it asks Dask for a slot for each job, and runs the job where one is offered."""

import asyncio
import logging
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Self

from seatrial.base.errors import DiskFullError, SeatrialError, SetupError, first_line
from seatrial.cluster.addresses import bracketed
from seatrial.cluster.files import FileSender
from seatrial.cluster.jobs import Job, SchedulerAddress, WorkerInfo, WorkerSetup
from seatrial.cluster.link import Handlers, Link, LinkLostError
from seatrial.cluster.nodes.client import SchedulerClient
from seatrial.cluster.nodes.entry import WorkerRefusedError, own_version
from seatrial.cluster.nodes.settings import silent_seconds
from seatrial.cluster.processes import LocalProcesses
from seatrial.cluster.roster import ConnectedWorker, WorkerRoster
from seatrial.cluster.waiting import WorkerWait

logger = logging.getLogger(__name__)

_MAX_LOSSES = 10
"""A job that has lost this many workers is probably what kills them."""
_END_SECONDS = 5
_POLL_SECONDS = 1


@dataclass
class _Ticket:
    """One request for a slot. It is granted once, and a retry of the job gets a new ticket."""

    callbacks: Handlers
    offered: asyncio.Future[ConnectedWorker]
    worker: ConnectedWorker | None = None
    is_over: asyncio.Event = field(default_factory=asyncio.Event)
    has_filled_own_disk: bool = False
    """Whether a callback found the driver's disk full. The worker is then not to blame for the job's error."""


class _NoSlotError(Exception):
    """A ticket led to no usable slot. It has Dask's exception as its argument, unless the cause is known to pass."""


class Cluster:
    """Runs jobs on workers. Build one with `connect` or `start_local`, and end it with `stop`."""

    def __init__(
        self, scheduler: SchedulerAddress, setup: WorkerSetup, handlers: Handlers, processes: LocalProcesses | None
    ) -> None:
        self.files = FileSender()
        self._scheduler = scheduler
        self._setup = setup
        self._handlers = handlers
        self._processes = processes
        self._id = uuid.uuid4().hex
        self._client = SchedulerClient(scheduler)
        self._workers = WorkerRoster(self._client)
        self._server: asyncio.Server | None = None
        self._own_address = ("", 0)
        self._monitor: asyncio.Task[None] | None = None
        self._tickets: dict[str, _Ticket] = {}
        self._logged: set[str] = set()
        self._is_stopping = False

    @classmethod
    async def connect(cls, scheduler: SchedulerAddress, setup: WorkerSetup, handlers: Handlers) -> Self:
        """Uses the user's scheduler. A worker's set-up may call `handlers`, which also get its `ConnectedWorker`."""
        cluster = cls(scheduler, setup, handlers, None)
        async with _stopped_on_error(cluster.stop):
            await cluster._start()
        return cluster

    @classmethod
    async def start_local(cls, processes: LocalProcesses, setup: WorkerSetup, handlers: Handlers) -> Self:
        """Starts the processes, and returns once all the workers have joined."""
        async with _stopped_on_error(processes.stop):
            scheduler = SchedulerAddress(await processes.start(), processes.certificates)
        cluster = cls(scheduler, setup, handlers, processes)
        async with _stopped_on_error(cluster.stop):
            await cluster._start()
            while len(cluster._client.workers) < processes.count:
                if processes.problem:
                    raise processes.problem
                await asyncio.sleep(0.1)
                await cluster._client.refresh()
        return cluster

    @property
    def worker_count(self) -> int:
        return len(self._client.workers)

    async def stop(self) -> None:
        """Has the workers end this driver's jobs, and waits a few seconds for them to finish that."""
        self._is_stopping = True
        if self._monitor:
            self._monitor.cancel()
        if self._server:
            self._server.close()
        links = [worker.link for worker in self._workers.connected]
        for link in links:
            link.notify("end")
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(_END_SECONDS):
                    await self._client.close()
                    for link in links:
                        await link.closed.wait()
        finally:
            for link in links:
                link.close()
            if self._processes:
                await self._processes.stop()

    async def run[Result](
        self,
        name: str,
        prepare: Callable[[], Awaitable[tuple[Job[Result], Handlers]]],
        environment: str = "",
    ) -> Result:
        """Runs a job on some worker, and again on another if that one is lost. Only one of its runs returns a result.

        `prepare` is called before each run, and gives the job and its callbacks. No callback of an earlier run is
        served from then on. A worker that has had a job with the same `environment` is preferred.
        """
        if self._processes:  # Local workers share one cache.
            environment = ""
        losses = 0
        while losses < _MAX_LOSSES:
            try:
                return await self._run_once(prepare, environment)
            except LinkLostError:
                losses += 1
            except _NoSlotError as error:
                losses += bool(error.args)
        raise SeatrialError(
            f"{name} has lost {_MAX_LOSSES} workers in a row. Their own logs may say why, such as a lack of memory."
        )

    async def _run_once[Result](
        self, prepare: Callable[[], Awaitable[tuple[Job[Result], Handlers]]], environment: str
    ) -> Result:
        if self._is_stopping:
            raise SeatrialError("The workers have been stopped.")
        key = f"seatrial-{uuid.uuid4().hex}"
        ticket = self._tickets[key] = _Ticket({}, asyncio.get_running_loop().create_future())
        submitting = None
        try:
            with self._workers.candidates(environment, len(self._tickets)) as candidates:
                submitting = asyncio.create_task(self._submit(key, ticket, candidates))
                worker = await ticket.offered
            assert worker.info
            self._workers.note_job(worker.info, environment)
            job, ticket.callbacks = await prepare()
            return await self._run_on(worker, key, job)
        finally:
            del self._tickets[key]
            if ticket.worker:
                ticket.worker.jobs -= 1
            ticket.is_over.set()
            if submitting:
                submitting.cancel()

    async def _run_on[Result](self, worker: ConnectedWorker, key: str, job: Job[Result]) -> Result:
        assert worker.info
        try:
            result: Result = await worker.link.call("run_job", key, job)
        except DiskFullError:
            if self._processes or self._tickets[key].has_filled_own_disk:
                raise
            self._workers.refuse(worker.info.address, f"The worker {worker.info.name} is refused: its disk is full.")
            if not self._workers.usable():
                raise
            raise _NoSlotError from None
        self._workers.refused.pop(worker.info.address, None)  # Whatever was wrong with it has passed.
        return result

    async def _submit(self, key: str, ticket: _Ticket, candidates: list[str]) -> None:
        """Submits the ticket to Dask, and fails it if Dask's task ends before a slot was offered."""
        error = await self._client.submit(key, (own_version(), *self._own_address, self._id, key), candidates)
        failure = _NoSlotError()
        if isinstance(error, WorkerRefusedError):
            self._workers.refuse(*error.args)
        elif error and not ticket.offered.done():
            self._warn_once(f"Dask could not start a job: {type(error).__name__}: {first_line(error)}")
            failure = _NoSlotError(error)
        await asyncio.sleep(_POLL_SECONDS)  # The next ticket might fail just as quickly.
        if not ticket.offered.done():
            ticket.offered.set_exception(failure)

    async def _start(self) -> None:
        await asyncio.to_thread(own_version)
        host = await self._client.find_own_address()
        port = self._scheduler.driver_port
        context = self._scheduler.certificates.context(is_server=True)
        try:
            self._server = await asyncio.start_server(self._accept, host, port, ssl=context, backlog=2048)
        except OSError as error:
            setting = self._scheduler.setting("driver_port")
            raise SetupError(f"{setting}: cannot listen on {bracketed(host)}:{port}: {first_line(error)}.") from None
        self._own_address = (host, self._server.sockets[0].getsockname()[1])
        await self._client.refresh()
        self._monitor = asyncio.create_task(self._watch_workers())

    async def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Serves one worker's connection until it ends."""
        handlers: dict[str, Callable[..., Awaitable[Any]]] = {
            "list_files": self.files.list_files,
            "read_chunk": self.files.read_chunk,
        }
        worker = ConnectedWorker(Link(reader, writer, handlers, silent_seconds()))
        own: Handlers = {
            "hello": self._greet,
            "offer_slot": self._take_slot,
            "call_back": self._call_back,
            "log": self._log,
        }
        for name, handler in {**self._handlers, **own}.items():
            handlers[name] = partial(handler, worker)
        self._workers.connected.add(worker)
        await worker.link.closed.wait()
        self._workers.connected.discard(worker)
        if worker.info and not self._is_stopping:
            logger.warning("The worker %s is gone. Its unfinished jobs go to other workers.", worker.info.name)

    async def _greet(self, worker: ConnectedWorker, run: str, info: WorkerInfo) -> tuple[str, Any]:
        if run != self._id or self._is_stopping:  # The ticket is from an earlier driver that had the same port.
            worker.link.close()
            raise LinkLostError
        worker.info = info
        logger.debug("The worker %s has connected.", info.name)
        return self._setup.opener, self._setup.argument

    async def _take_slot(self, worker: ConnectedWorker, key: str) -> None:
        """Returns when the job has ended, so that Dask counts the slot as taken until then."""
        ticket = self._tickets.get(key)
        if ticket and ticket.worker:
            # Dask runs a task again when it has given up on a worker, which must then do no more.
            ticket.worker.link.close()
        elif ticket and not ticket.offered.done():
            worker.jobs += 1
            ticket.worker = worker
            ticket.offered.set_result(worker)
            await ticket.is_over.wait()

    async def _call_back(self, worker: ConnectedWorker, key: str, name: str, *arguments: Any) -> Any:
        ticket = self._tickets.get(key)
        if ticket is None or ticket.worker is not worker:
            raise LinkLostError
        try:
            return await ticket.callbacks[name](*arguments)
        except DiskFullError:
            ticket.has_filled_own_disk = True
            raise

    async def _log(self, worker: ConnectedWorker, level: int, message: str) -> None:
        """Every worker may have the same thing to say, so a message is logged only for the first."""
        if worker.info and message not in self._logged:
            self._logged.add(message)
            logger.log(level, "On the worker %s: %s", worker.info.name, message)

    async def _watch_workers(self) -> None:
        """Fails the jobs that wait for want of any worker, once that has lasted too long."""
        wait = WorkerWait(self._scheduler, self._workers, self._processes)
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            await self._workers.refresh()
            problem = wait.check(has_jobs=bool(self._tickets))
            if problem is None:
                continue
            for ticket in self._tickets.values():
                if not ticket.offered.done():
                    ticket.offered.set_exception(problem)

    def _warn_once(self, message: str) -> None:
        if message not in self._logged:
            self._logged.add(message)
            logger.warning("%s", message)


@asynccontextmanager
async def _stopped_on_error(stop: Callable[[], Awaitable[None]]) -> AsyncIterator[None]:
    try:
        yield
    except BaseException:
        await stop()
        raise
