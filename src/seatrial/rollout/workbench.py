"""What a trial needs of the process that runs it, and the two kinds of work that the pool asks for."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from seatrial.config import Config
from seatrial.rollout.attempts import Attempt, AttemptResult, AttemptRunner, Rollout
from seatrial.runs.records import TaskRef
from seatrial.runs.resuming.journal import TurnJournal
from seatrial.runs.store import RunStore

type Check[Result] = Callable[[Workbench, TaskRef, str], Awaitable[Result]]
"""Runs trials of a task without the policy, in trial folders whose names begin with its last argument.

A worker may run it. So it must be picklable, as a `partial` of a function is, and so must its result.
"""


@dataclass(frozen=True)
class Workbench:
    """Runs trials in this process. `WorkerRunner` has the same methods, and uses a workbench on each worker."""

    config: Config
    store: RunStore
    """The run folder, or on a worker a temporary folder in its place."""
    runner: AttemptRunner

    async def run_attempt(self, rollout: Rollout, name: str, journal: TurnJournal) -> AttemptResult:
        """Runs the attempt `name`. It goes on from the journal's turns, and adds the new ones."""
        recorded = await asyncio.to_thread(journal.read)
        return await self.runner.run(Attempt(rollout, name, recorded), journal.append)

    async def run_check[Result](self, check: Check[Result], task: TaskRef, name: str) -> Result:
        return await check(self, task, name)

    async def stop(self) -> None:
        await self.runner.stop()
