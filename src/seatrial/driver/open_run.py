"""Opens a run, and makes sure that it ends with everything released and its state recorded."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext, suppress
from dataclasses import dataclass
from datetime import UTC, datetime

from seatrial.base.errors import RunStoppedError, SeatrialError, SetupError, first_line
from seatrial.base.paths import cache_dir, diagnose_full_disk, display_path
from seatrial.base.resuming import how_to_resume
from seatrial.base.text import printable
from seatrial.config import Config
from seatrial.driver import registry
from seatrial.driver.backends import make_backend
from seatrial.driver.log import logging_to
from seatrial.driver.outputs import Outputs
from seatrial.driver.releasing import release_all
from seatrial.driver.stopping import Stopper
from seatrial.driver.watchdog import with_watchdog
from seatrial.reporting.launches import LaunchClock
from seatrial.runs.folder import SIDE_RUNS
from seatrial.runs.resuming.advice import advice_for_begun_run
from seatrial.runs.store import RunStore
from seatrial.trainer.protocols import Backend

logger = logging.getLogger("seatrial")

_SHUTDOWN_SECONDS = 8
"""Seconds allowed for a graceful shutdown. A stop must finish within 20 s in total."""
_OUTPUT_SECONDS = {"completed": 30, "failed": 30, "stopped": 3}
"""Seconds allowed for the report, the trackers and the warehouse to catch up, by how the run ended."""


class Resources:
    """Everything that a run has started and must stop: its backend, its rollouts, and what its leases name."""

    def __init__(self, store: RunStore, stopper: Stopper) -> None:
        self._store = store
        self._stopper = stopper
        self._closers: list[Callable[[], Awaitable[None]]] = []
        self._is_released = False

    def add(self, close: Callable[[], Awaitable[None]]) -> None:
        """Registers a function for `release` to call."""
        self._closers.append(close)

    async def release(self) -> None:
        """Closes everything at once, and then releases the leases that are still open.

        Once it has finished, another call does nothing. It would only wait again for a service that is down.
        """
        if self._is_released:
            return
        timeout = _SHUTDOWN_SECONDS if self._stopper.reason else None
        closing = [asyncio.wait_for(close(), timeout) for close in self._closers]
        for error in await asyncio.gather(*closing, return_exceptions=True):
            if error is not None:
                logger.warning("Stopping met an error, so the leases are released instead: %s", first_line(error))
        await asyncio.to_thread(_release_leases, self._store)
        self._is_released = True


@dataclass(frozen=True)
class OpenRun:
    """A run whose folder this process has locked. Only the Prefect flows and tasks are handed the whole of it."""

    config: Config
    store: RunStore
    backend: Backend
    outputs: Outputs
    stopper: Stopper
    resources: Resources
    clock: LaunchClock


@asynccontextmanager
async def opened(
    config: Config,
    completion_message: str,
    flow_run: str | None = None,
    listen_for_stops: Callable[[Stopper], AbstractAsyncContextManager[object]] = nullcontext,
    backend: Backend | None = None,
) -> AsyncIterator[OpenRun]:
    """Locks the run's folder, logs into it, and records how the run ends. The backend is built but not started.

    The log of a run that finishes ends with `completion_message`. `listen_for_stops` connects signals to the stopper.
    It comes before the backend, whose imports can take seconds. `backend` replaces the one that the config names.
    """
    store = RunStore(config, flow_run)
    stopper = Stopper(store.stop_request, config.run.max_hours)
    outputs = Outputs(config, store)
    resources = Resources(store, stopper)
    clock = LaunchClock(store.path, store.steps_done())
    with logging_to(store.log), with_watchdog(store.path), clock.saving():
        try:
            async with _released_at_end(resources), stopper, listen_for_stops(stopper):
                logger.info("Run folder: %s", display_path(store.path))
                await asyncio.to_thread(_release_leases, store)  # A driver that was killed may have left some.
                backend = backend or make_backend(config, store)
                resources.add(backend.close)
                yield OpenRun(config, store, backend, outputs, stopper, resources, clock)
        except BaseException as error:
            explained = await _record_early_end(store, outputs, clock, error, stopper.reason)
            if explained is error:
                raise
            raise explained from None
        else:
            await _record_end(store, outputs, clock, "completed")
            logger.info(completion_message)
        finally:
            store.unlock()


def side_run(config: Config, kind: str) -> Config:
    """The config of a check, an evaluation or a preview, which gets a new folder inside the run's."""
    return config.in_folder(config.run_dir / SIDE_RUNS / f"{datetime.now(UTC):%Y%m%d-%H%M%S-%f}-{kind}")


@asynccontextmanager
async def _released_at_end(resources: Resources) -> AsyncIterator[None]:
    """The cleanup stage releases them too, but Prefect cannot always run it."""
    try:
        yield
    finally:
        await resources.release()


def _release_leases(store: RunStore) -> None:
    """Also registers the folder, so that cleanup finds it. No rollout may be going on."""
    with store.releasing:
        with suppress(OSError):  # Preflight says what is wrong with the cache.
            registry.register(store.path)
        release_all(store.leases)


async def _record_early_end(
    store: RunStore, outputs: Outputs, clock: LaunchClock, error: BaseException, stop_reason: str | None
) -> BaseException:
    """Records the run as stopped or failed, logs why, and returns the exception to raise."""
    if stop_reason:
        error = RunStoppedError(stop_reason)
    if isinstance(error, RunStoppedError):
        await _record_end(store, outputs, clock, "stopped")
        message = f"Stopped by {error}. {how_to_resume()}"
        logger.info("%s", message, extra={"fatal": True})
        return RunStoppedError(message)
    if not isinstance(error, Exception):  # A cancellation or an interrupt from the calling program.
        await _record_end(store, outputs, clock, "stopped")
        logger.info("Stopped. %s", how_to_resume(), extra={"fatal": True})
        return error
    if not isinstance(error, SetupError):  # A full disk can show as any kind of fault.
        error = diagnose_full_disk(store.path, cache_dir(), error=error) or error
    with suppress(OSError):
        store.reserve.unlink()
    if isinstance(error, SeatrialError):
        error.add_advice(advice_for_begun_run(store, str(error)))
    logger.error("%s", error, exc_info=not isinstance(error, SeatrialError), extra={"fatal": True})
    with suppress(OSError):  # The folder then shows as interrupted, and resumes all the same.
        await _record_end(store, outputs, clock, "failed", printable(str(error)))
    return error


async def _record_end(
    store: RunStore, outputs: Outputs, clock: LaunchClock, state: str, error: str | None = None
) -> None:
    store.record_end(state, error)
    clock.end(state, error)
    if not store.leases.still_open():
        registry.forget(store.path)
    await outputs.close(_OUTPUT_SECONDS[state])
