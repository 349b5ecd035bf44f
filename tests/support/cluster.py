"""A scheduler and workers as a user starts them, each worker with a cache and a working folder of its own."""

import os
import subprocess

import psutil

from seatrial.cluster.certificates import Certificates
from tests.support.ports import free_port
from tests.support.processes import eventually
from tests.support.runs import SEATRIAL


class UsersCluster:
    def __init__(self, folder):
        self.folder = folder
        self.certificates = folder / "certificates"
        self.port = free_port()
        self.address = f"tls://127.0.0.1:{self.port}"
        self.processes = {}
        Certificates.generate().write(self.certificates)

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

    def start_scheduler(self):
        self._start("scheduler", ["scheduler", f"--port={self.port}"], "is listening")

    def start_worker(self, name, program=SEATRIAL, **variables):
        """Does nothing if that worker is running."""
        if name not in self.processes:
            self._start(name, ["worker", self.address, f"--name={name}"], "has joined", program, variables)

    def stop(self, name):
        process = self.processes.pop(name)
        process.terminate()
        return process.wait(60)

    def kill(self, name):
        process = self.processes.pop(name)
        process.kill()
        process.wait()

    def process(self, name):
        return psutil.Process(self.processes[name].pid)

    def cache(self, name):
        return self.folder / name / "cache"

    def log(self, name):
        return (self.folder / name / "log").read_text()

    def _start(self, name, arguments, ready, program=SEATRIAL, variables=None):
        home = self.folder / name
        home.mkdir(exist_ok=True)
        env = os.environ | {"SEATRIAL_CACHE": str(self.cache(name))} | (variables or {})
        with (home / "log").open("w") as log:
            command = [*program, *arguments, f"--certificates={self.certificates}"]
            process = subprocess.Popen(command, cwd=home, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        self.processes[name] = process
        eventually(lambda: ready in self.log(name) or process.poll() is not None, 120)
        assert ready in self.log(name), self.log(name)
