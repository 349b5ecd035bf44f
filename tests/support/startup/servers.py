"""Starts the fork servers."""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager

from tests.support.startup import fork_server, libraries


@contextmanager
def running_fork_servers():
    """The processes that this one starts inside the block can be forks, and its trainers are."""
    if shutil.which("nvidia-smi"):  # CUDA does not survive a fork.
        yield
        return
    with tempfile.TemporaryDirectory() as folder, ExitStack() as servers:
        env = os.environ | {"SEATRIAL_CACHE": f"{folder}/cache", "PREFECT_HOME": f"{folder}/prefect"}
        for name in libraries.IMPORTERS:
            with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
                listener.bind(f"{folder}/{name}")
                listener.listen()
                command = [sys.executable, "-P", fork_server.__file__, name, str(listener.fileno())]
                options = {"pass_fds": [listener.fileno()], "start_new_session": True, "env": env}
                server = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, **options)
            servers.enter_context(server)
            server.wait()  # It goes on in a process of its own, until its standard input closes.
        os.environ[fork_server.ADDRESS] = folder
        os.environ[fork_server.PROGRAMS] = fork_server.TRAINER
        yield
