"""The records that describe a cluster, and what a job sees of one. Importing this does not import Dask."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from seatrial.cluster.certificates import Certificates
from seatrial.cluster.files import FileReceiver
from seatrial.cluster.link import Link

type CallBack = Callable[..., Awaitable[Any]]
"""Takes the name of one of the job's callbacks and its arguments, and runs it in the driver."""

type Job[Result] = Callable[[Any, CallBack], Awaitable[Result]]
"""Runs on a worker, with what the set-up has built there. It must be picklable, as a `partial` of a function is."""


@dataclass(frozen=True)
class SchedulerAddress:
    """A scheduler that the user runs."""

    address: str
    certificates: Certificates
    driver_port: int = 0
    wait_seconds: float = 1800
    """How long jobs wait while the scheduler has no worker."""
    is_from_options: bool = False
    """Whether the user gave all this on the command line, and not in a config."""

    def setting(self, name: str) -> str:
        """Returns the name by which the user knows `workers`, `certificates` or `driver_port`."""
        if self.is_from_options:
            return f"--{name.replace('_', '-')}"
        return f"rollout.{name}"


@dataclass(frozen=True)
class WorkerInfo:
    """How a worker introduces itself to a driver."""

    name: str
    address: str
    """The address by which Dask knows it."""
    cache: str
    """Names its machine and its cache. Workers with the same one share their built environments."""
    slots: int


@dataclass(frozen=True)
class WorkerSetup:
    """What each worker builds once, before its first job for a driver."""

    opener: str
    """The `module:function` of an async context manager. It takes `argument` and a `DriverConnection`."""
    argument: Any


@dataclass(frozen=True)
class DriverConnection:
    """A worker's ways to its driver."""

    link: Link
    files: FileReceiver
    worker: WorkerInfo
