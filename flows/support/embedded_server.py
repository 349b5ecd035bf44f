"""Runs Prefect's embedded server as a child process that ends with the driver.

Prefect can start the same server by itself, but it stops that server from an exit hook, which a killed process never
runs.
"""

import os
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from seatrial.base.environment import garbage_collection_paused
from seatrial.base.errors import SetupError
from seatrial.base.lifeline import on_parent_exit, start_child
from seatrial.base.telemetry import SWITCHES, bypass_proxy_for_loopback
from seatrial.flows.support.server_password import keep_private, password_file, write_password

_START_SECONDS = 300
"""How long the server may take to start. Its first start on a machine also creates the database."""
_SHUTDOWN_SECONDS = 5
"""How long the server may take to write its last events before it is ended by force."""


def server_log(home: Path) -> Path:
    return home / "seatrial-server.log"


@contextmanager
def embedded_server(variables: dict[str, str], home: Path, password: str, ui_port: int | None) -> Iterator[str]:
    """Runs a server while the block runs, and yields the address of its API. `await_server` waits until it answers.

    `variables` are the user's Prefect settings, and `home` is Prefect's home folder. With a `ui_port`, the server
    listens on that port, and also runs the UI and the scheduler.
    """
    listener = _listen(ui_port)
    port = listener.getsockname()[1]
    url = f"http://127.0.0.1:{port}/api"
    password_path = password_file(home, port)
    command = [sys.executable, "-P", "-m", __name__, str(listener.fileno()), str(password_path)]
    env = {
        **SWITCHES,
        **os.environ,
        **variables,
        "PREFECT_SERVER_API_AUTH_STRING": password,
        "PREFECT_SERVER_API_CORS_ALLOWED_ORIGINS": f"http://127.0.0.1:{port},http://localhost:{port}",
        "PREFECT_UI_ENABLED": "0",
        "PREFECT_SERVER_UI_ENABLED": "0",
    }
    if ui_port is not None:
        command.append("ui")
        env |= _ui_variables(home)
    server_log(home).write_text("")
    keep_private(home)
    write_password(password_path, password)
    server = _PrefectServerThread(command, env, listener, server_log(home))
    server.start()
    bypass_proxy_for_loopback()
    try:
        yield url
    finally:
        password_path.unlink(missing_ok=True)
        server.stop()


def _listen(port: int | None) -> socket.socket:
    try:
        return socket.create_server(("127.0.0.1", port or 0))
    except OSError as error:
        raise SetupError(
            f"--port: {port} cannot be used: {os.strerror(error.errno or 0)}. Choose another, or set "
            "PREFECT_API_URL to the Prefect server that has it."
        ) from None


def _ui_variables(home: Path) -> dict[str, str]:
    return {
        "PREFECT_UI_ENABLED": "1",
        "PREFECT_SERVER_UI_ENABLED": "1",
        # The browser calls the API at whatever host and port it loaded the page from, so a forwarded port works.
        "PREFECT_SERVER_UI_API_URL": "/api",
        "PREFECT_SERVER_UI_STATIC_DIRECTORY": str(home / "seatrial-ui"),
        "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "0",
        # If concurrency slots were kept in memory, a run would lose its slot in a restart, and Prefect would end it.
        "PREFECT_SERVER_CONCURRENCY_LEASE_STORAGE": "prefect.server.concurrency.lease_storage.filesystem",
    }


class _PrefectServerThread(threading.Thread):
    """Starts the server's process, and starts it again whenever it is killed.

    This thread keeps the listening socket, so calls wait in the socket's queue while a dead server is replaced.
    """

    def __init__(self, command: list[str], env: dict[str, str], listener: socket.socket, log: Path) -> None:
        super().__init__(name="prefect-server", daemon=True)
        self._command = command
        self._env = env
        self._listener = listener
        self._log = log
        self._lifeline: socket.socket | None = None
        self._is_stopping = False

    def run(self) -> None:
        with self._listener:  # Closing the socket tells the waiting callers that no server will come.
            while not self._is_stopping:
                if self._run_server() > 0:
                    return  # The server failed by itself, and would fail again.

    def stop(self) -> None:
        self._is_stopping = True
        if self._lifeline:
            self._lifeline.close()
        self.join()

    def _run_server(self) -> int:
        """Returns the exit status, which is negative if a signal killed the server."""
        with self._log.open("a") as output:
            server, self._lifeline = start_child(
                self._command, pass_fds=[self._listener.fileno()], stdout=output, stderr=output, env=self._env
            )
        with self._lifeline:
            if self._is_stopping:  # `stop` was called while this server was starting.
                self._lifeline.close()
            return server.wait()


def await_server(url: str, log: Path) -> None:
    """Blocks until the server answers. Raises a `SetupError` that names `log` if it does not."""
    import httpx

    try:
        httpx.get(f"{url}/health", timeout=_START_SECONDS, trust_env=False).raise_for_status()
    except httpx.HTTPError as error:
        raise SetupError(
            f"Prefect's embedded server did not start; see {log}. "
            "If its database is from another version of Prefect, set PREFECT_HOME to a new folder."
        ) from error


def _serve(descriptor: int, password_path: Path, *, with_ui: bool) -> None:
    """The child's main function. It serves Prefect's API on the listening socket that it has inherited."""
    os.umask(0o077)  # A new database, and every other file that the server writes, is for this user only.
    server: Any = None

    def shut_down() -> None:
        password_path.unlink(missing_ok=True)  # A parent that was killed has not removed it.
        if server is None:
            os._exit(0)
        server.should_exit = True
        threading.Timer(_SHUTDOWN_SECONDS, os._exit, [0]).start()

    on_parent_exit(shut_down)
    with garbage_collection_paused():
        import uvicorn
        from prefect.server.api.server import create_app

        app = create_app(ephemeral=not with_ui)
    server = uvicorn.Server(uvicorn.Config(app, log_level="error", timeout_graceful_shutdown=1))
    listener = socket.socket(fileno=descriptor)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    server.run([listener])
    os._exit(0 if server.started else 1)


if __name__ == "__main__":
    _serve(int(sys.argv[1]), Path(sys.argv[2]), with_ui="ui" in sys.argv)
