"""A worker process: it joins a scheduler, and runs jobs for each driver whose tickets it gets."""

import asyncio
import contextvars
import logging
import pkgutil
import socket
import time
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, override

from distributed import Worker

from seatrial.base.errors import SeatrialError, SetupError, first_line
from seatrial.base.paths import cache_dir
from seatrial.cluster.addresses import bracketed
from seatrial.cluster.certificates import Certificates
from seatrial.cluster.files import FileReceiver
from seatrial.cluster.jobs import DriverConnection, WorkerInfo
from seatrial.cluster.link import Link, LinkLostError
from seatrial.cluster.nodes.entry import WorkerRefusedError, own_version
from seatrial.cluster.nodes.settings import (
    WithoutHttp,
    configure_node,
    own_address_towards,
    security,
    silent_seconds,
)

logger = logging.getLogger(__name__)

_CLEANUP_SECONDS = 6
"""Seconds allowed for cancelled jobs to stop their sandboxes. The leases cover any sandbox that they leave."""

_current_driver: contextvars.ContextVar[Link] = contextvars.ContextVar("current_driver")


@dataclass(frozen=True)
class WorkerSettings:
    """The arguments of `seatrial worker`."""

    scheduler: str
    certificates: Certificates
    name: str
    slots: int
    host: str | None
    port: int
    wait_seconds: float


async def run_worker(settings: WorkerSettings) -> None:
    """Works until it is cancelled, or until no scheduler has answered for `wait_seconds`.

    Dask closes a worker that has lost its scheduler. This process then ends its jobs, and joins as a new worker.
    """
    configure_node(logging.CRITICAL)
    own_version()  # The source is read now, while it is still what this process runs.
    logging.getLogger("seatrial").addHandler(_DriverLog(logging.INFO))
    while True:
        host = await _wait_for_scheduler(settings)
        worker = _SeatrialWorker(settings, settings.host or host)
        try:
            if await _join(worker, settings):
                logger.info("%s has joined %s, with %d slots.", settings.name, settings.scheduler, settings.slots)
                await worker.finished()
                logger.warning("%s has lost the scheduler, and ends its jobs.", settings.name)
        finally:
            await worker.leave()


async def _wait_for_scheduler(settings: WorkerSettings) -> str:
    """Returns this machine's address towards the scheduler."""
    deadline = time.monotonic() + settings.wait_seconds
    has_waited = False
    while True:
        try:
            return await own_address_towards(settings.scheduler, settings.certificates, "--certificates")
        except OSError as error:
            problem = f"No scheduler answers at {settings.scheduler} ({first_line(error)})."
        if time.monotonic() >= deadline:
            raise SeatrialError(f"{problem} Start one with `seatrial scheduler`, or raise --wait.")
        if not has_waited:
            logger.warning("%s Waiting up to %d s.", problem, settings.wait_seconds)
        has_waited = True
        await asyncio.sleep(1)


async def _join(worker: Worker, settings: WorkerSettings) -> bool:
    """Returns False if the scheduler went away in the meantime."""
    try:
        await worker
    except TimeoutError:
        return False
    except RuntimeError as error:
        cause = error.__cause__ or error
        if isinstance(cause, OSError):
            raise SetupError(f"--host, --port: this worker cannot listen there: {first_line(cause)}.") from None
        if "name taken" not in str(cause):
            raise
        # After a lost connection, the scheduler may take a while to notice that the earlier worker is gone.
        logger.warning("The scheduler has a worker named %s already. Waiting for it to leave.", settings.name)
        await asyncio.sleep(5)
        return False
    return True


class _SeatrialWorker(WithoutHttp, Worker):
    """A Dask worker whose tasks are `entry.offer_slot`. They are coroutines, so a "thread" is only a slot."""

    def __init__(self, settings: WorkerSettings, host: str) -> None:
        super().__init__(
            settings.scheduler,
            name=settings.name,
            nthreads=settings.slots,
            host=bracketed(host),
            port=settings.port,
            security=security(settings.certificates),
            memory_limit=0,
            death_timeout=60,
            local_directory=str(cache_dir() / "dask"),
        )
        self._certificates = settings.certificates
        self._runs: dict[str, _ServedRun] = {}
        self._refusals_logged: set[str] = set()

    async def offer_slot(self, host: str, port: int, run: str, ticket: str) -> None:
        if run not in self._runs:
            info = WorkerInfo(self.name, self.address, f"{socket.gethostname()}:{cache_dir()}", self.state.nthreads)
            served = self._runs[run] = _ServedRun(host, port, run, info, self._certificates)
            served.serving.add_done_callback(lambda _: self._runs.pop(run))
        try:
            await self._runs[run].offer_slot(ticket)
        except LinkLostError:
            pass  # If the driver is alive, it asks for the job again.
        except SeatrialError as error:
            raise self.refusal(str(error)) from None

    def refusal(self, reason: str) -> WorkerRefusedError:
        message = f"The worker {self.name} is refused: {reason}"
        if message not in self._refusals_logged:
            self._refusals_logged.add(message)
            logger.error("%s", message)
        return WorkerRefusedError(self.address, message)

    async def leave(self) -> None:
        """Leaves the scheduler first, so that the jobs which are ended here are not sent here again."""
        await asyncio.wait([asyncio.create_task(self.close(timeout=1, executor_wait=False))], timeout=3)
        runs = list(self._runs.values())
        for run in runs:
            run.disconnect()
        if runs:
            await asyncio.wait([run.serving for run in runs])


class _ServedRun:
    """All that a worker holds for one driver. It lasts as long as the connection to that driver."""

    def __init__(self, host: str, port: int, run: str, info: WorkerInfo, certificates: Certificates) -> None:
        self._link: Link | None = None
        self._state: Any = None
        """What the driver's set-up has built here. Each job gets it as its first argument."""
        self._problem: Exception | None = None
        self._is_settled = asyncio.Event()
        """Set when the set-up has succeeded or failed."""
        self._is_over = asyncio.Event()
        self.serving = asyncio.create_task(
            self._serve(host, port, run, info, certificates), context=contextvars.Context()
        )

    async def offer_slot(self, ticket: str) -> None:
        await self._is_settled.wait()
        if self._problem:
            raise self._problem
        if self._link is None or self._is_over.is_set():
            await asyncio.wait([self.serving])
            raise LinkLostError
        await self._link.call("offer_slot", ticket)

    def disconnect(self) -> None:
        if self._link:
            self._link.close()
        elif not self._is_settled.is_set():
            self.serving.cancel()

    async def _serve(self, host: str, port: int, run: str, info: WorkerInfo, certificates: Certificates) -> None:
        try:
            link = self._link = await self._connect(host, port, certificates)
            async with AsyncExitStack() as stack:
                stack.callback(link.close)  # The driver waits for this, so it comes after all the cleanup.
                await self._serve_link(link, stack, run, info)
        except SeatrialError as error:
            self._problem = error
        finally:
            self._is_over.set()
            self._is_settled.set()

    async def _connect(self, host: str, port: int, certificates: Certificates) -> Link:
        connecting = asyncio.open_connection(host, port, ssl=certificates.context(is_server=False))
        try:
            reader, writer = await asyncio.wait_for(connecting, silent_seconds())
        except OSError as error:
            raise SetupError(
                f"it cannot reach the driver at {bracketed(host)}:{port} ({first_line(error)}). In rollout.workers, "
                "name the scheduler as the workers do. Behind a firewall, set rollout.driver_port to an open port."
            ) from None
        return Link(reader, writer, {"run_job": self._run_job, "end": self._end}, silent_seconds())

    async def _serve_link(self, link: Link, stack: AsyncExitStack, run: str, info: WorkerInfo) -> None:
        _current_driver.set(link)
        closing = asyncio.create_task(link.closed.wait())
        closing.add_done_callback(lambda _: self._is_over.set())
        setting_up = asyncio.create_task(self._set_up(link, stack, run, info))
        await self._is_over.wait()
        setting_up.cancel()
        await asyncio.wait([setting_up])
        await link.end_served_calls(_CLEANUP_SECONDS)

    async def _set_up(self, link: Link, stack: AsyncExitStack, run: str, info: WorkerInfo) -> None:
        files = FileReceiver(link)
        stack.callback(files.close)
        try:
            opener, argument = await link.call("hello", run, info)
            open_state = await asyncio.to_thread(pkgutil.resolve_name, opener)
            self._state = await stack.enter_async_context(open_state(argument, DriverConnection(link, files, info)))
        except (SeatrialError, LinkLostError) as error:
            self._problem = error
        except Exception as error:
            logger.exception("The set-up failed.")
            self._problem = SetupError(f"its set-up failed: {type(error).__name__}: {first_line(error)}")
        self._is_settled.set()

    async def _run_job(self, ticket: str, job: Callable[..., Awaitable[Any]]) -> Any:
        assert self._link
        if self._is_over.is_set():
            raise LinkLostError
        _current_driver.set(self._link)
        return await job(self._state, partial(self._link.call, "call_back", ticket))

    async def _end(self) -> None:
        self._is_over.set()


class _DriverLog(logging.Handler):
    """Sends each record to the driver for which it was logged. Any thread may log."""

    def __init__(self, level: int) -> None:
        super().__init__(level)
        self._loop = asyncio.get_running_loop()

    @override
    def emit(self, record: logging.LogRecord) -> None:
        link = _current_driver.get(None)
        if link:
            with suppress(RuntimeError):  # The loop has closed.
                self._loop.call_soon_threadsafe(link.notify, "log", record.levelno, self.format(record))
