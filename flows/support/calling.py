"""Calls a flow from code that is not async, on the user's Prefect server or on an embedded one."""

import asyncio
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context
from typing import Any

from seatrial.base.errors import RunStoppedError
from seatrial.base.telemetry import telemetry_disabled
from seatrial.flows.support.server import explain_lost_server, prefect_api

has_stopped = threading.Event()
"""Set once a run of this process has stopped and released everything. Prefect may not have recorded that yet."""


def call_flow(load: Callable[[], Callable[..., Any]], **parameters: Any) -> Any:
    """Runs a flow to its end. `load` imports and returns the flow, which takes seconds, while the server starts."""
    with telemetry_disabled(), prefect_api(while_starting=load):
        return run_blocking(_run_flow(load(), parameters))


def run_blocking(work: Coroutine[Any, Any, Any]) -> Any:
    """Runs a coroutine to its end, whether or not the caller's thread has an event loop."""
    if _has_event_loop():
        return _run_in_thread(work)
    return asyncio.run(work)


async def _run_flow(flow: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    """Raises Seatrial's own errors for the ways in which Prefect ends a flow."""
    import httpx
    from prefect.exceptions import Abort, CancelledRun

    try:
        return await flow(**parameters)
    except CancelledRun as error:
        raise RunStoppedError(str(error)) from None
    except Abort:
        raise RunStoppedError("Stopped by Prefect's server. The same command resumes the run.") from None
    except httpx.TransportError as error:
        raise explain_lost_server(error) or error from None


def _has_event_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


def _run_in_thread(work: Coroutine[Any, Any, Any]) -> Any:
    """For a caller whose thread has an event loop already, as in a notebook. An interrupt is passed on to the flow."""
    started: Future[asyncio.Task[Any]] = Future()

    async def main() -> Any:
        task = asyncio.create_task(work)
        started.set_result(task)
        return await task

    with ThreadPoolExecutor(1) as thread:
        try:
            return thread.submit(copy_context().run, asyncio.run, main()).result()
        except KeyboardInterrupt:
            task = started.result()
            task.get_loop().call_soon_threadsafe(task.cancel)
            raise
