"""A run, as a worker holds it: in a temporary run folder in the cache, for its trials and its sandboxes' leases.

That folder has a lock and a watchdog, as a driver's has. So a worker that is killed leaves no sandbox either.
"""

import asyncio
import shutil
import uuid
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress

from seatrial.base.errors import SetupError
from seatrial.base.files import write_json
from seatrial.base.leases import Lease
from seatrial.base.paths import cache_dir
from seatrial.cluster.jobs import DriverConnection
from seatrial.cluster.link import LinkLostError
from seatrial.driver import registry
from seatrial.driver.cleanup import sweep
from seatrial.driver.releasing import release_all
from seatrial.driver.watchdog import with_watchdog
from seatrial.rollout.workers.setup import RunSetup, open_workbench
from seatrial.rollout.workers.trial_jobs import WorkersRun
from seatrial.runs.folder import RunFolder
from seatrial.runs.store import RunStore


@asynccontextmanager
async def open_run_on_worker(setup: RunSetup, driver: DriverConnection) -> AsyncIterator[WorkersRun]:
    await asyncio.to_thread(_remove_dead_workers_folders)
    store = RunStore(setup.config.in_folder(cache_dir() / "workers" / uuid.uuid4().hex[:16]))
    async with AsyncExitStack() as stack:
        stack.callback(_remove_unless_leases_are_left, store)
        stack.callback(store.close, "completed")
        write_json(store.path / "run.json", store.header() | {"id": setup.run_id})  # Sandboxes are tagged with it.
        registry.register(store.path)
        stack.enter_context(with_watchdog(store.path))
        shared_leases: list[Lease] = []
        stack.push_async_callback(_release, store, shared_leases, driver)
        if setup.config.sandbox.type == "snowflake":
            lease = await asyncio.to_thread(_open_snowflake_lease, setup, store)
            await driver.link.call("open_lease", lease)
            shared_leases.append(lease)
        workbench = await stack.enter_async_context(open_workbench(setup, store, driver))
        files = driver.files
        yield WorkersRun(workbench, None if setup.is_drivers_machine else files)


def _open_snowflake_lease(setup: RunSetup, store: RunStore) -> Lease:
    """Opens the lease ahead of the first sandbox, so that the driver has it before there is anything to release."""
    from seatrial.sandboxes.snowflake.leases import lease_for_run
    from seatrial.sandboxes.snowflake.settings import read_settings

    return lease_for_run(store.leases, setup.run_id, read_settings(setup.config.sandbox.kwargs)).lease


async def _release(store: RunStore, shared_leases: list[Lease], driver: DriverConnection) -> None:
    left = await asyncio.to_thread(release_all, store.leases)
    for lease in shared_leases:
        if lease not in left:
            with suppress(LinkLostError):
                await driver.link.call("close_lease", lease)


def _remove_unless_leases_are_left(folder: RunFolder) -> None:
    if not folder.leases.still_open():
        registry.forget(folder.path)
        shutil.rmtree(folder.path, ignore_errors=True)


def _remove_dead_workers_folders() -> None:
    for header in (cache_dir() / "workers").glob("*/run.json"):
        folder = RunFolder(header.parent)
        with suppress(OSError, SetupError):  # Another worker is removing it too.
            if not folder.has_writer() and not sweep(folder).alive:
                _remove_unless_leases_are_left(folder)
