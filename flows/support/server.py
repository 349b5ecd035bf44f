"""Which Prefect server a command uses: the user's own, or an embedded one."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from seatrial.base.errors import SeatrialError, SetupError, remember_secret
from seatrial.base.resuming import how_to_resume
from seatrial.base.telemetry import bypass_proxy_for_loopback
from seatrial.flows.support.embedded_server import await_server, embedded_server, server_log
from seatrial.flows.support.server_password import find_password_file, new_password

CLIENT_SETTINGS = {"PREFECT_CLIENT_MAX_RETRIES": "8"}
"""Prefect doubles the pause between retries, so a call then survives eight minutes without a server."""


@contextmanager
def prefect_api(while_starting: Callable[[], object] = lambda: None, *, ui_port: int | None = None) -> Iterator[None]:
    """Uses the server that PREFECT_API_URL or the Prefect profile names, or else an embedded one.

    `while_starting` is called while an embedded server starts. With `ui_port`, that server also has the UI and the
    scheduler.
    """
    from prefect.context import FlowRunContext, TaskRunContext
    from prefect.settings import get_current_settings

    if FlowRunContext.get() or TaskRunContext.get():  # The caller's flow has a server, if only Prefect's temporary one.
        yield
    elif get_current_settings().api.url:
        with own_server():
            while_starting()
            yield
    else:
        with _new_server(while_starting, ui_port):
            yield


@contextmanager
def own_server() -> Iterator[None]:
    """Uses the server that the user has named. If that is one of their `seatrial serve`, its password is found."""
    from prefect.settings import PREFECT_API_AUTH_STRING, get_current_settings, temporary_settings

    settings = get_current_settings()
    if not settings.api.url:
        raise SetupError("PREFECT_API_URL: a work pool needs your Prefect server. Set it, or use `seatrial serve`.")
    login: dict[Any, str] = {}
    file = embedded_password_file()
    if file:
        login[PREFECT_API_AUTH_STRING] = file.read_text()
        bypass_proxy_for_loopback()
    with temporary_settings(login):
        hide_password()
        _require_server(settings.api.url)
        yield


@contextmanager
def _new_server(while_starting: Callable[[], object], ui_port: int | None) -> Iterator[None]:
    from filelock import FileLock
    from prefect.settings import (
        PREFECT_API_AUTH_STRING,
        PREFECT_API_URL,
        PREFECT_UI_URL,
        get_current_settings,
        temporary_settings,
    )

    settings = get_current_settings()
    home = settings.home
    home.mkdir(mode=0o700, parents=True, exist_ok=True)
    chosen = settings.server.api.auth_string
    password = chosen.get_secret_value() if chosen else new_password()
    remember_secret(password)
    variables = settings.to_environment_variables(exclude_unset=True)
    starting = FileLock(home / "seatrial-server.lock")  # Two servers must not create one database at once.
    starting.acquire()
    try:
        with embedded_server(variables, home, password, ui_port) as url:
            while_starting()
            await_server(url, server_log(home))
            starting.release()
            client: dict[Any, str] = {
                PREFECT_API_URL: url,
                PREFECT_UI_URL: url.removesuffix("/api"),
                PREFECT_API_AUTH_STRING: password,
            }
            with temporary_settings(client):
                try:
                    yield
                finally:
                    _send_last_logs_and_events()
    finally:
        starting.release(force=True)


def embedded_password_file() -> Path | None:
    """The file with the password of the server in use. Returns None unless Seatrial started that server."""
    from prefect.settings import get_current_settings

    settings = get_current_settings()
    return find_password_file(settings.home, str(settings.api.url))


def hide_password() -> None:
    """Keep the server's password out of the run's log and errors."""
    from prefect.settings import get_current_settings

    password = get_current_settings().api.auth_string
    if password:
        remember_secret(password.get_secret_value())


def has_api_url() -> bool:
    """Whether Prefect's settings name a server."""
    from prefect.settings import get_current_settings

    return bool(get_current_settings().api.url)


def ui_address() -> str:
    """The address of Prefect's UI, without any login that the API's address holds."""
    from prefect.settings import get_current_settings

    settings = get_current_settings()
    address = urlsplit(settings.ui_url or str(settings.api.url).removesuffix("/api"))
    return address._replace(netloc=address.netloc.rpartition("@")[2]).geturl()


def explain_lost_server(error: Any) -> SeatrialError | None:
    """Returns the error to show if httpx's `error` came from a call to Prefect's server, and otherwise None."""
    from prefect.settings import get_current_settings

    with suppress(RuntimeError):  # It has no request.
        if str(error.request.url).startswith(str(get_current_settings().api.url)):
            return SeatrialError(f"Prefect's server has been away for minutes. {how_to_resume()}")
    return None


def _require_server(url: str) -> None:
    import httpx
    from prefect import get_client

    address = url.rpartition("@")[2]
    with get_client(sync_client=True) as client:
        error = client.api_healthcheck()
        if error:
            raise SetupError(
                f"PREFECT_API_URL: no Prefect server answers at {address} ({type(error).__name__}). "
                "Start it, or unset the variable to use an embedded one."
            )
        try:
            client.hello()  # The health check needs no login.
        except httpx.HTTPStatusError as refusal:
            if refusal.response.status_code == httpx.codes.UNAUTHORIZED:
                raise SetupError(
                    f"PREFECT_API_AUTH_STRING: the Prefect server at {address} refuses the login. "
                    "Set the variable to that server's password."
                ) from None


def _send_last_logs_and_events() -> None:
    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import APILogWorker

    with suppress(TimeoutError):
        APILogWorker.drain_all(timeout=5)
        EventsWorker.drain_all(timeout=5)
