"""A scheduler and workers as the manual starts them, each worker with a cache and a working folder of its own."""

import os
import subprocess

import psutil
from typer.testing import CliRunner

from seatrial.cli.app import app
from tests.support.manual import commands
from tests.support.ports import free_port
from tests.support.processes import eventually, working_process
from tests.support.runs import ROOT, SEATRIAL
from tests.support.startup.fork_server import FORKED_COMMAND


class UsersCluster:
    def __init__(self, folder):
        self.folder = folder
        self.certificates = folder / "certificates"
        self.port = free_port()
        self.address = f"tls://127.0.0.1:{self.port}"
        self.processes = {}
        assert CliRunner().invoke(app, self.manuals_command("certificates")).exit_code == 0

    def __enter__(self):
        self.start_scheduler()
        return self

    def __exit__(self, *_):
        for name in reversed(list(self.processes)):
            self.stop(name)

    @property
    def settings(self):
        """The keys of `rollout` that use this cluster."""
        return {"workers": self.address, "certificates": self.certificates}

    def manuals_command(self, name):
        """The arguments of the manual's last such command, for this cluster."""
        words = [words for words in commands(ROOT / "docs/workers.md") if words[0] == name][-1]
        here = {"tls://HEAD:8786": self.address, "HEAD": "127.0.0.1", "~/cluster": str(self.certificates)}
        for theirs, ours in here.items():
            words = [word.replace(theirs, ours) for word in words]
        return words

    def start_scheduler(self):
        self._start("scheduler", [*self.manuals_command("scheduler"), f"--port={self.port}"], "is listening")

    def start_worker(self, name, **variables):
        """Does nothing if that worker is running."""
        if name not in self.processes:
            arguments = [*self.manuals_command("worker"), f"--name={name}"]
            self._start(name, arguments, "has joined", FORKED_COMMAND | variables)

    def stop(self, name):
        process = self.processes.pop(name)
        process.terminate()
        return process.wait(60)

    def kill(self, name):
        process = self.processes.pop(name)
        process.kill()
        process.wait()

    def process(self, name):
        return working_process(psutil.Process(self.processes[name].pid))

    def cache(self, name):
        return self.folder / name / "cache"

    def log(self, name):
        return (self.folder / name / "log").read_text()

    def _start(self, name, arguments, ready, variables=None):
        home = self.folder / name
        home.mkdir(exist_ok=True)
        env = os.environ | {"SEATRIAL_CACHE": str(self.cache(name))} | (variables or {})
        with (home / "log").open("w") as log:
            command = [*SEATRIAL, *arguments]
            process = subprocess.Popen(command, cwd=home, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        self.processes[name] = process
        eventually(lambda: ready in self.log(name) or process.poll() is not None, 120)
        assert ready in self.log(name), self.log(name)
