"""Only the user can use the Prefect server that Seatrial starts."""

import json
import os
import stat
import subprocess
from pathlib import Path
from urllib.parse import urlsplit

import httpx
import psutil
import pytest
from prefect import get_client
from prefect.settings import temporary_settings
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from seatrial import SetupError
from seatrial.flows.support.server import prefect_api
from tests.support.outages import Relay
from tests.support.processes import descendants, eventually, gone
from tests.support.runs import SEATRIAL
from tests.support.startup.fork_server import FORKED_COMMAND

pytestmark = pytest.mark.slow

SOCKETS = ["events/in", "events/out", "logs/out", "task_runs/subscriptions/scheduled", "work_pools/a/workers/connect"]


@pytest.fixture
def url(prefect_url):
    """The shared server's address, without its password."""
    return f"http://127.0.0.1:{urlsplit(prefect_url).port}/api"


def readable_by_others(home, *patterns):
    paths = [path for pattern in patterns for path in home.glob(pattern)]
    assert len(paths) >= len(patterns)
    return [path.name for path in paths if stat.S_IMODE(path.stat().st_mode) & 0o077]


@pytest.mark.parametrize("login", [None, ("seatrial", ""), ("seatrial", "a guess")])
def test_a_call_without_the_password_is_refused(url, login):
    for method, route in (("POST", "flows/"), ("POST", "events/filter"), ("GET", "admin/settings")):
        reply = httpx.request(method, f"{url}/{route}", json={"name": "a"}, auth=login, trust_env=False)
        assert reply.status_code == 401


@pytest.mark.parametrize("route", SOCKETS)
@pytest.mark.parametrize("subprotocols", [None, ["prefect"]])
def test_a_websocket_without_the_password_is_refused(url, route, subprotocols):
    address = f"{url.replace('http', 'ws')}/{route}"
    with (
        pytest.raises((ConnectionClosed, InvalidStatus)),
        connect(address, subprotocols=subprotocols, proxy=None) as ws,
    ):
        ws.send(json.dumps({"type": "auth", "token": "a guess"}))
        ws.recv(timeout=30)


def test_only_the_servers_own_origin_is_allowed(url):
    def allows(origin):
        headers = {"Origin": origin, "Access-Control-Request-Method": "POST"}
        return "access-control-allow-origin" in httpx.options(f"{url}/flows/", headers=headers, trust_env=False).headers

    assert allows(url.removesuffix("/api"))
    assert not any(allows(origin) for origin in ("https://example.com", "http://127.0.0.1:1", "null"))


def test_the_password_is_in_a_private_file_and_on_no_command_line(url, private_home):
    home = private_home / "prefect"
    password = os.environ["PREFECT_API_AUTH_STRING"]
    assert (home / f"seatrial-server-{urlsplit(url).port}.password").read_text() == password
    assert not readable_by_others(home, "*.password", "prefect.db*", "*.log")
    servers = [
        each.cmdline()
        for each in psutil.Process().children()
        if "seatrial.flows.support.embedded_server" in each.cmdline()
    ]
    assert servers and password not in str(servers)


def test_a_second_command_finds_the_password_of_the_users_server(url):
    with temporary_settings({"PREFECT_API_URL": url, "PREFECT_API_AUTH_STRING": ""}), prefect_api():
        assert get_client(sync_client=True).hello().is_success


@pytest.mark.parametrize("password", ["", "a:guess"])
def test_a_refused_login_to_the_users_own_server_is_named(url, password):
    relay = Relay(url)
    with (
        temporary_settings({"PREFECT_API_URL": relay.url, "PREFECT_API_AUTH_STRING": password}),
        pytest.raises(SetupError, match=r"PREFECT_API_AUTH_STRING: .* refuses the login"),
        prefect_api(),
    ):
        pass
    relay.cut()


def test_an_old_database_becomes_private_and_a_killed_command_leaves_no_password(new_home):
    home = Path(new_home["PREFECT_HOME"])
    (home / "prefect.db").chmod(0o644)
    env = new_home | FORKED_COMMAND
    with psutil.Popen([*SEATRIAL, "ui", "--port", "0"], stdout=subprocess.DEVNULL, env=env) as command:
        try:
            children = eventually(lambda: descendants(command, "embedded_server"), 180)
            assert children and not readable_by_others(home, "*.password", "prefect.db*", "*.log")
        finally:
            command.kill()
    assert gone(children) and not list(home.glob("*.password"))
