"""A process that cannot be a fork silently starts in the ordinary way. The whole suite then takes minutes longer."""

import os
import signal
import subprocess
import sys

import psutil
import pytest

from seatrial.trainer.backends.local.connection import worker_environment
from tests.support.processes import descendants, gone, working_process
from tests.support.startup.fork_server import ADDRESS, FORKED_COMMAND, forking

pytestmark = [pytest.mark.slow, pytest.mark.skipif(ADDRESS not in os.environ, reason="CUDA does not survive a fork")]


def starts_with(module, env):
    code = f"import sys; print({module!r} in sys.modules)"
    return subprocess.check_output([sys.executable, "-c", code], env=env, text=True) == "True\n"


def test_a_process_with_a_trainers_variables_is_a_fork_unless_it_would_differ():
    env = worker_environment() | forking("-c")
    assert starts_with("torch", env), "A new variable may belong among fork_server.py's harmless ones."
    assert not starts_with("torch", env | {"OMP_NUM_THREADS": "3"})


def test_a_command_is_a_fork_that_has_prefect_and_no_torch():
    """Its server imports the command line and the flows. So this also shows that the driver imports no torch."""
    assert starts_with("prefect", os.environ | FORKED_COMMAND)
    assert not starts_with("torch", os.environ | FORKED_COMMAND)


WITH_A_CHILD = """
import signal, subprocess, sys

signal.signal(signal.SIGHUP, lambda *_: sys.exit(7))
child = subprocess.Popen(["cat"], stdin=subprocess.PIPE)
print(flush=True)
child.wait()
"""


@pytest.mark.parametrize(("number", "status"), [(signal.SIGHUP, 7), (signal.SIGTERM, -15), (signal.SIGKILL, -9)])
def test_a_forks_signals_and_children_are_its_proxys(number, status):
    command = [sys.executable, "-c", WITH_A_CHILD]
    with psutil.Popen(command, env=os.environ | FORKED_COMMAND, stdout=subprocess.PIPE) as proxy:
        proxy.stdout.readline()
        fork = working_process(proxy)
        (child,) = descendants(proxy)
        proxy.send_signal(number)
        assert proxy.wait(30) == status
    assert fork.pid != proxy.pid and gone([fork, child])
