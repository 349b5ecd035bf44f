"""Which Prefect server a command uses: the user's own, or an embedded one."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any
from urllib.parse import urlsplit

from seatrial.errors import SeatrialError, SetupError
from seatrial.flows.embedded import await_server, embedded_server

CLIENT_SETTINGS = {"PREFECT_CLIENT_MAX_RETRIES": "8"}
"""With its doubling pauses, a call then outlasts eight minutes without a server."""


@contextmanager
def prefect_api(meanwhile: Callable[[], object] = lambda: None, *, ui_port: int | None = None) -> Iterator[None]:
    """Use the server that PREFECT_API_URL or the Prefect profile names, or else an embedded one.

    With `ui_port`, the embedded one also has the UI and the scheduler.
    """
    from filelock import FileLock
    from prefect.context import FlowRunContext, TaskRunContext
    from prefect.settings import PREFECT_API_URL, PREFECT_UI_URL, get_current_settings, temporary_settings

    settings = get_current_settings()
    if FlowRunContext.get() or TaskRunContext.get():  # The caller's flow has a server, if only Prefect's temporary one.
        yield
        return
    if settings.api.url:
        _require_server(settings.api.url)
        meanwhile()
        yield
        return
    settings.home.mkdir(parents=True, exist_ok=True)
    log = settings.home / "seatrial-server.log"
    starting = FileLock(settings.home / "seatrial-server.lock")  # Two servers must not create one database at once.
    starting.acquire()
    try:
        with embedded_server(settings.to_environment_variables(exclude_unset=True), log, ui_port) as url:
            meanwhile()
            await_server(url, log)
            starting.release()
            with temporary_settings({PREFECT_API_URL: url, PREFECT_UI_URL: url.removesuffix("/api")}):
                try:
                    yield
                finally:
                    _flush()
    finally:
        starting.release(force=True)


def require_own_server() -> None:
    from prefect.settings import get_current_settings

    if not (url := get_current_settings().api.url):
        raise SetupError("PREFECT_API_URL: a work pool needs your Prefect server. Set it, or use `seatrial serve`.")
    _require_server(url)


def ui_address() -> str:
    from prefect.settings import get_current_settings

    settings = get_current_settings()
    address = urlsplit(settings.ui_url or str(settings.api.url).removesuffix("/api"))
    return address._replace(netloc=address.netloc.rpartition("@")[2]).geturl()


def server_away(error: Any) -> SeatrialError | None:
    """For one of httpx's errors: what to say of it, if it was a call to Prefect."""
    from prefect.settings import get_current_settings

    with suppress(RuntimeError):  # It has no request.
        if str(error.request.url).startswith(str(get_current_settings().api.url)):
            return SeatrialError("Prefect's server has been away for minutes. The same command resumes the run.")
    return None


def _require_server(url: str) -> None:
    from prefect import get_client

    with get_client(sync_client=True) as client:
        if error := client.api_healthcheck():
            raise SetupError(
                f"PREFECT_API_URL: no Prefect server answers at {url.rpartition('@')[2]} ({type(error).__name__}). "
                "Start it, or unset the variable to use an embedded one."
            )


def _flush() -> None:
    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import APILogWorker

    with suppress(TimeoutError):
        APILogWorker.drain_all(timeout=5)
        EventsWorker.drain_all(timeout=5)
