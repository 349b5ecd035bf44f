"""Runs Python as a user would who has set no switch, with a guard that lets no connection leave the machine."""

import os
import pty
import select
import subprocess
import sys

from seatrial.base.telemetry import SWITCHES
from tests.support.runs import ROOT

GUARD = """
import os, sys

attempts = []

def guard(event, arguments):
    if event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[0]
    elif event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    else:
        return
    if host not in ("127.0.0.1", b"127.0.0.1"):
        attempts.append(host)
        raise OSError(f"The test refuses {host}.")

sys.addaudithook(guard)
environment = dict(os.environ)
"""

CHECK = """
assert not attempts, attempts
changed = {name for name, _ in environment.items() ^ dict(os.environ).items()}
assert not changed, changed
"""


def run_isolated(code, *arguments, env):
    """Returns what `code` prints. Fails if it does, tries to call another machine, or changes the environment."""
    unset = {*SWITCHES, "AWS_EC2_METADATA_DISABLED", "CI", "GITHUB_ACTIONS"}
    # A proxy on loopback would lead past the guard.
    env = {name: value for name, value in env.items() if name not in unset and not name.lower().endswith("_proxy")}
    command = [sys.executable, "-c", "\n".join([GUARD, code, CHECK]), *map(str, arguments)]
    ours, terminal = pty.openpty()  # Prefect calls home only from a terminal.
    try:
        result = subprocess.run(command, stdout=terminal, stderr=subprocess.PIPE, text=True, env=env, cwd=ROOT)
        has_output = select.select([ours], [], [], 0)[0]
        output = os.read(ours, 4096).decode(errors="replace") if has_output else ""
    finally:
        os.close(ours)
        os.close(terminal)
    assert result.returncode == 0, result.stderr
    return output + result.stderr
