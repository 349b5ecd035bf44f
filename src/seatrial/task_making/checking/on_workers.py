"""Verifies bugs on the workers of a scheduler. Each worker gets the repository's built environment once."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from seatrial.base.errors import SeatrialError
from seatrial.cluster.jobs import CallBack, DriverConnection, Job, SchedulerAddress, WorkerSetup
from seatrial.cluster.link import Handlers
from seatrial.fix_tasks.environments import RepoEnvironment, open_suite
from seatrial.sandboxes.jail.bubblewrap import find_bubblewrap
from seatrial.sandboxes.jail.process import SandboxError
from seatrial.task_making.bugs import Bug, UnusableBugError
from seatrial.task_making.checking.baseline import Baseline
from seatrial.task_making.checking.verification import BugVerifier, VerifiedBug

if TYPE_CHECKING:
    from seatrial.cluster.driver import Cluster


class WorkersVerifier:
    """Has the methods of a `BugVerifier`."""

    def __init__(self, cluster: "Cluster") -> None:
        self._cluster = cluster

    @property
    def capacity(self) -> int:
        return max(1, self._cluster.worker_count)

    async def verify(self, bug: Bug) -> VerifiedBug:
        async def prepare() -> tuple[Job[VerifiedBug | str], Handlers]:
            return partial(_verify, bug), {}

        verdict = await self._cluster.run(f"The bug {bug.digest}", prepare)
        if isinstance(verdict, str):
            raise UnusableBugError(verdict)
        return verdict


@asynccontextmanager
async def verifying_on_workers(
    scheduler: SchedulerAddress, environment: RepoEnvironment, baseline: Baseline
) -> AsyncIterator[WorkersVerifier]:
    from seatrial.cluster.driver import Cluster

    cluster = await Cluster.connect(scheduler, WorkerSetup(f"{__name__}:open_verifier", (environment, baseline)), {})
    try:
        yield WorkersVerifier(cluster)
    finally:
        await cluster.stop()


@asynccontextmanager
async def open_verifier(
    measured: tuple[RepoEnvironment, Baseline], driver: DriverConnection
) -> AsyncIterator[BugVerifier]:
    """A worker's set-up. Tests keep a core busy, and a worker has about one, so it runs one suite."""
    environment, baseline = measured
    find_bubblewrap()
    tree = await driver.files.fetch(environment.tree)
    packages = await driver.files.fetch(environment.packages)
    async with AsyncExitStack() as stack:
        suite = await stack.enter_async_context(open_suite(replace(environment, tree=tree, packages=packages)))
        # On a machine where the suite cannot run, every bug would be rejected for good.
        collected = await suite.collect()
        if not baseline.tests.keys() <= set(collected.collected):
            raise SeatrialError(f"the repository's tests cannot be loaded there. {collected.output[-500:]}")
        yield BugVerifier([suite], baseline)


async def _verify(bug: Bug, verifier: BugVerifier, _: CallBack) -> VerifiedBug | str:
    """Returns the verified bug, or the reason why it is unusable."""
    try:
        return await verifier.verify(bug)
    except UnusableBugError as reason:
        return str(reason)
    except SandboxError as error:
        raise SeatrialError(
            f"A worker's sandbox failed. The finished tasks are kept, and the same command makes the rest.\n{error}"
        ) from error
