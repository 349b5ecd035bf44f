"""Small jobs on a real Dask scheduler and real workers, which share this process so that they start at once."""

import asyncio
import sys
from contextlib import asynccontextmanager

import psutil
import pytest

from seatrial.base.errors import DiskFullError, SeatrialError
from seatrial.cluster import driver
from seatrial.cluster.certificates import Certificates
from seatrial.cluster.driver import Cluster
from seatrial.cluster.jobs import SchedulerAddress, WorkerSetup
from seatrial.cluster.nodes import settings
from seatrial.cluster.nodes.entry import own_version
from seatrial.cluster.nodes.scheduler import run_scheduler
from seatrial.cluster.nodes.worker import WorkerSettings, run_worker
from tests.support.processes import until
from tests.support.runs import ROOT


@asynccontextmanager
async def keep_connection(_, connection):
    yield connection


async def report(connection, call_back):
    return await call_back("report", connection.worker.name)


async def fill_the_disk_of_a(connection, _):
    if connection.worker.name == "a":
        raise DiskFullError("The worker's disk is full.")
    return connection.worker.name


async def lose_the_link(connection, _):
    connection.link.close()


class Nodes:
    """A scheduler, a driver, and workers with one slot each."""

    def __init__(self):
        self.certificates = Certificates.generate()
        self._tasks = []

    async def start(self):
        announced = asyncio.Future()
        self._tasks.append(asyncio.create_task(run_scheduler("127.0.0.1", 0, self.certificates, announced.set_result)))
        self.address = await announced
        setup = WorkerSetup(f"{__name__}:keep_connection", None)
        self.cluster = await Cluster.connect(SchedulerAddress(self.address, self.certificates), setup, {})

    async def stop(self):
        await self.cluster.stop()
        for task in reversed(self._tasks):
            task.cancel()
            await asyncio.wait([task])

    async def add_worker(self, name):
        count = self.cluster.worker_count
        arguments = WorkerSettings(self.address, self.certificates, name, slots=1, host=None, port=0, wait_seconds=60)
        self._tasks.append(asyncio.create_task(run_worker(arguments)))
        await until(lambda: self.cluster.worker_count > count)

    def run(self, job, **callbacks):
        async def prepare():
            return job, callbacks

        self._tasks.append(asyncio.create_task(asyncio.wait_for(self.cluster.run("The job", prepare), 120)))
        return self._tasks[-1]


@pytest.fixture
async def nodes(monkeypatch):
    monkeypatch.setattr(driver, "_POLL_SECONDS", 0.1)
    nodes = Nodes()
    await nodes.start()
    yield nodes
    await nodes.stop()


class StuckOnA:
    """A callback that never returns to the worker `a`, and gives any other its own name."""

    def __init__(self):
        self.events = []

    async def __call__(self, worker):
        self.events.append(f"began on {worker}")
        try:
            if worker == "a":
                await asyncio.Future()
            return worker
        finally:
            self.events.append(f"ended on {worker}")


async def test_a_worker_that_joins_takes_the_jobs_that_wait_for_a_busy_one(nodes):
    await nodes.add_worker("a")
    callback = StuckOnA()
    jobs = [nodes.run(report, report=callback) for _ in range(4)]
    await until(lambda: callback.events)
    await nodes.add_worker("b")
    await until(lambda: sum(job.done() for job in jobs) == 3)
    assert [job.result() for job in jobs if job.done()] == ["b"] * 3
    assert callback.events.count("began on a") == 1


async def test_a_task_that_dask_runs_twice_ends_its_first_run_before_the_second_begins(nodes):
    await nodes.add_worker("a")
    cluster = nodes.cluster
    first_began = asyncio.Event()
    events = []

    async def callback(_):
        if first_began.is_set():
            events.append("the second began")
            return "second"
        first_began.set()
        try:
            await asyncio.Future()
        finally:
            events.append("the first ended")

    job = nodes.run(report, report=callback)
    await first_began.wait()
    await nodes.add_worker("b")
    (ticket,) = cluster._tickets
    await cluster._client.submit("again", (own_version(), *cluster._own_address, cluster._id, ticket), [])
    assert await job == "second"
    assert events == ["the first ended", "the second began"]


@pytest.fixture
def impatient_scheduler(monkeypatch):
    monkeypatch.setitem(settings._NODE_SETTINGS, "distributed.scheduler.worker-ttl", "1 s")


@pytest.mark.slow
async def test_a_frozen_workers_job_goes_to_another(impatient_scheduler, nodes, tmp_path, caplog):
    nodes.certificates.write(tmp_path)
    command = [sys.executable, "-m", "seatrial", "worker", nodes.address, f"--certificates={tmp_path}", "--name=a"]
    frozen = psutil.Popen(command, cwd=ROOT)
    try:
        callback = StuckOnA()
        job = nodes.run(report, report=callback)
        await until(lambda: callback.events, 120)
        await nodes.add_worker("b")
        frozen.suspend()
        assert await job == "b"
    finally:
        frozen.kill()
        frozen.wait()
    assert "The worker a is gone" in caplog.text


async def test_only_a_worker_whose_own_disk_is_full_is_refused(nodes, caplog):
    async def fill_the_drivers_disk(_):
        raise DiskFullError("The driver's disk is full.")

    await nodes.add_worker("a")
    await nodes.add_worker("b")
    with pytest.raises(DiskFullError, match="The driver's"):
        await nodes.run(report, report=fill_the_drivers_disk)
    assert "refused" not in caplog.text
    assert await asyncio.gather(*(nodes.run(fill_the_disk_of_a) for _ in range(4))) == ["b"] * 4
    assert "The worker a is refused: its disk is full" in caplog.text


async def test_a_job_that_loses_every_worker_is_given_up(nodes):
    await nodes.add_worker("a")
    with pytest.raises(SeatrialError, match="The job has lost 10 workers"):
        await nodes.run(lose_the_link)
