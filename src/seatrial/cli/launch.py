"""Runs flows, and their schedules, from the command line."""

import asyncio
import os
import shlex
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from seatrial.base.environment import garbage_collection_paused
from seatrial.base.errors import SeatrialError
from seatrial.cli.display import showing_progress

_EXIT_GRACE_SECONDS = 4
"""Seconds that Prefect gets to record a stop, before the process exits regardless.

Prefect's server may be unreachable, and a thread may still be busy with work that is no longer wanted.
"""


def run_flow(name: str, **parameters: Any) -> Any:
    """Run the flow of this name in this process, and show its progress."""
    # Prefect would print each stage's state, and a traceback for each mistake of the user's. Its UI still shows them.
    _configure_prefect(console_level="CRITICAL")
    from seatrial.flows.support.calling import call_flow, has_stopped

    @cache
    def load() -> Callable[..., Any]:
        with garbage_collection_paused():
            return _import_flow(name)

    threading.Thread(target=_exit_soon_after, args=[has_stopped], daemon=True).start()
    try:
        with showing_progress():
            return call_flow(load, **parameters)
    except (KeyboardInterrupt, asyncio.CancelledError):
        raise SeatrialError("Stopped before the end.") from None


def serve(name: str, config: Path, overrides: Sequence[str], cron: str | None, zone: str | None, port: int) -> None:
    """Register the run's deployments, and run them from this process until it is interrupted."""
    _configure_prefect(console_level="INFO")
    from seatrial.flows.support import deployments
    from seatrial.flows.support.server import prefect_api

    plan = deployments.DeploymentPlan(name, config, overrides, cron, zone)
    plan.deployments()  # Refuses a wrong name or schedule before a server starts.

    def announce() -> None:
        when = f"on the schedule {cron!r} ({zone or 'UTC'})" if cron else "when you press Run"
        print(f"Serving seatrial-run/{name}, which trains {when}. Ctrl-C stops it.\n{_how_to_log_in()}", flush=True)

    with prefect_api(ui_port=port):
        asyncio.run(deployments.serve(plan, announce))


def show_ui(port: int) -> None:
    """Serve Prefect's UI for this user's runs until Ctrl-C. If the user has a server, only print its address."""
    from seatrial.flows.support.server import has_api_url, prefect_api

    has_own_server = has_api_url()
    with suppress(KeyboardInterrupt), prefect_api(ui_port=port):
        print(_how_to_log_in(), flush=True)
        if not has_own_server:
            print("Ctrl-C stops the UI, and no run.", flush=True)
            threading.Event().wait()


def _how_to_log_in() -> str:
    from seatrial.flows.support.server import embedded_password_file, ui_address

    lines = [f"UI: {ui_address()}"]
    password_file = embedded_password_file()
    if password_file:
        lines.append(f"Log in with the password that this prints: cat {shlex.quote(str(password_file))}")
    return "\n".join(lines)


def deploy(name: str, config: Path, overrides: Sequence[str], cron: str | None, zone: str | None, pool: str) -> None:
    """Register the run's deployments on a work pool of the user's Prefect server."""
    _configure_prefect(console_level="CRITICAL")
    from seatrial.flows.support import deployments
    from seatrial.flows.support.server import own_server, ui_address

    plan = deployments.DeploymentPlan(name, config, overrides, cron, zone)
    plan.deployments(pool)  # Refuses a wrong name or schedule before the server is contacted.
    with own_server(), showing_progress():
        asyncio.run(deployments.deploy(plan, pool, Path.cwd()))
    print(f"Its workers need Seatrial, and {config}.\nUI: {ui_address()}")


def _import_flow(name: str) -> Callable[..., Any]:
    """Import and return a flow. The flows take seconds to import, so only a command that runs one imports them."""
    from seatrial.flows.check import check
    from seatrial.flows.evaluation import score
    from seatrial.flows.preview import preview
    from seatrial.flows.run import train
    from seatrial.flows.saving import save
    from seatrial.flows.teacher import teach

    flows: dict[str, Callable[..., Any]] = {
        "check": check,
        "preview": preview,
        "save": save,
        "score": score,
        "teach": teach,
        "train": train,
    }
    return flows[name]


def _configure_prefect(console_level: str) -> None:
    """Set Prefect's variables, unless the user has. This must happen before Prefect is imported."""
    from seatrial.flows.support.server import CLIENT_SETTINGS

    for variable, value in {**CLIENT_SETTINGS, "PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL": console_level}.items():
        os.environ.setdefault(variable, value)


def _exit_soon_after(event: threading.Event) -> None:
    """Wait for `event`, and end the process if it is still running `_EXIT_GRACE_SECONDS` later."""
    event.wait()
    time.sleep(_EXIT_GRACE_SECONDS)
    sys.stdout.flush()
    os._exit(1)
