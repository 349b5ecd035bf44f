"""What the driver knows of the workers: which are there, which are refused, and which have an environment."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from seatrial.cluster.jobs import WorkerInfo
from seatrial.cluster.link import Link
from seatrial.cluster.nodes.client import SchedulerClient

logger = logging.getLogger(__name__)


@dataclass(eq=False)
class ConnectedWorker:
    """One connection of a worker. A worker that comes back is a new one."""

    link: Link
    info: WorkerInfo | None = None
    jobs: int = 0


class WorkerRoster:
    """The scheduler's workers, each of which is known by its Dask address."""

    def __init__(self, client: SchedulerClient) -> None:
        self.connected: set[ConnectedWorker] = set()
        """The workers that have had a ticket of this driver's."""
        self.refused: dict[str, str] = {}
        """Why a worker cannot be used, by its address."""
        self.has_given_a_slot = False
        self._client = client
        self._caches_with: dict[str, set[str]] = defaultdict(set)
        """The workers' caches that have an environment, by its name."""
        self._promised: Counter[str] = Counter()
        """How many tickets ask for a worker and have no slot yet, by its address."""
        self._logged_refusals: set[str] = set()

    @property
    def is_scheduler_answering(self) -> bool:
        return self._client.is_connected

    def usable(self) -> list[str]:
        return [address for address in self._client.workers if address not in self.refused]

    def refuse(self, address: str, message: str) -> None:
        self.refused[address] = message
        if message not in self._logged_refusals:
            self._logged_refusals.add(message)
            logger.warning("%s", message)

    def note_job(self, worker: WorkerInfo, environment: str) -> None:
        """Notes that the worker gets a job, and so will have its environment."""
        self.has_given_a_slot = True
        self._caches_with[environment].add(worker.cache)

    @contextmanager
    def candidates(self, environment: str, all_jobs: int) -> Iterator[list[str]]:
        """Yields the workers to ask Dask for, or none if any will do. Leave the block once the job has its slot."""
        preferred = self._preferred_worker(environment, all_jobs)
        if preferred is None:
            yield self.usable() if self.refused else []
            return
        self._promised[preferred] += 1
        try:
            yield [preferred]
        finally:
            self._promised[preferred] -= 1

    async def refresh(self) -> None:
        """Asks the scheduler for its workers, and disconnects from those that it has given up on.

        A frozen worker keeps its connection open. Only the scheduler notices, by its missing heartbeats.
        """
        connected = [(worker.link, worker.info.address) for worker in self.connected if worker.info]
        if not await self._client.refresh():
            return
        registered = set(self._client.workers)
        self.refused = {address: why for address, why in self.refused.items() if address in registered}
        for link, address in connected:
            if address not in registered:
                link.close()

    def _preferred_worker(self, environment: str, all_jobs: int) -> str | None:
        """Returns the least busy worker that has the environment, unless it has more than its share of the jobs."""
        if not environment:
            return None
        caches = self._caches_with[environment]
        share = all_jobs / max(1, len(self._client.workers))
        loads = {}
        for worker in self.connected:
            info = worker.info
            if info and info.cache in caches and info.address not in self.refused:
                load = worker.jobs + self._promised[info.address]
                if load < info.slots and load <= share:
                    loads[info.address] = load
        return min(loads, key=loads.__getitem__, default=None)
