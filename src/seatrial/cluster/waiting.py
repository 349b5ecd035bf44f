"""How long jobs wait while there is no usable worker, and what the user is told meanwhile."""

import logging
import math
import time

from seatrial.base.errors import SeatrialError, SetupError
from seatrial.cluster.jobs import SchedulerAddress
from seatrial.cluster.processes import LocalProcesses
from seatrial.cluster.roster import WorkerRoster

logger = logging.getLogger(__name__)

_REMINDER_SECONDS = 60


class WorkerWait:
    """Times the wait. `processes` is None if the user runs the scheduler and the workers."""

    def __init__(self, scheduler: SchedulerAddress, roster: WorkerRoster, processes: LocalProcesses | None) -> None:
        self._scheduler = scheduler
        self._roster = roster
        self._processes = processes
        self._began: float | None = None
        self._reminded_at = -math.inf

    def check(self, *, has_jobs: bool) -> SeatrialError | None:
        """Returns the error for the waiting jobs once there is no point in waiting. Call it every second or so."""
        now = time.monotonic()
        if not has_jobs or self._roster.usable():
            self._began = None
            self._reminded_at = -math.inf
            return None
        if self._began is None:
            self._began = now
        problem = self._why_not_to_wait(now - self._began)
        if not problem and not self._processes and now - self._reminded_at >= _REMINDER_SECONDS:
            self._reminded_at = now
            logger.warning("%s Waiting up to %g minutes in all.", self._lack(), self._scheduler.wait_seconds / 60)
        return problem

    def _why_not_to_wait(self, waited_seconds: float) -> SeatrialError | None:
        if self._processes and self._processes.problem:
            return self._processes.problem
        if self._roster.refused and (self._processes or not self._roster.has_given_a_slot):
            reasons = sorted(self._roster.refused.values())[:3]
            return SetupError("\n".join([f"{self._scheduler.setting('workers')}: no worker can be used.", *reasons]))
        if waited_seconds >= self._scheduler.wait_seconds:
            self._began = None
            return SeatrialError(f"Stopped waiting after {waited_seconds:.0f} s, and nothing is lost. {self._lack()}")
        return None

    def _lack(self) -> str:
        address = self._scheduler.address
        if not self._roster.is_scheduler_answering:
            return f"The scheduler at {address} does not answer."
        return f"The scheduler has no usable worker. Start one with: seatrial worker {address} --certificates DIR."
