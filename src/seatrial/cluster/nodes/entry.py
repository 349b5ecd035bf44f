"""The one function that Dask runs. A worker of any version must be able to answer it, so its names do not change."""

import hashlib
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any


class WorkerRefusedError(Exception):
    """A worker cannot work for a run. The arguments are its Dask address, and a sentence that names it."""


@cache
def own_version() -> str:
    """Returns Seatrial's version with a digest of its source, because two checkouts may share a version's number."""
    package = Path(__file__).parents[2]
    digest = hashlib.sha256()
    for parent, folders, names in package.walk(follow_symlinks=True):
        folders[:] = sorted(name for name in folders if (parent / name / "__init__.py").exists())
        for name in sorted(names):
            if name.endswith(".py"):
                digest.update((parent / name).read_bytes())
    return f"{version('seatrial')}+{digest.hexdigest()[:8]}"


async def offer_slot(drivers_version: str, host: str, port: int, run: str, ticket: str) -> None:
    """Offers the driver at `host` a slot of this worker for the job `ticket`, and holds it until that job ends."""
    from distributed import get_worker

    worker: Any = get_worker()
    if not hasattr(worker, "offer_slot"):
        raise WorkerRefusedError(worker.address, f"The worker {worker.name} was not started by `seatrial worker`.")
    if own_version() != drivers_version:
        raise worker.refusal(f"it has Seatrial {own_version()}, and the driver has {drivers_version}.")
    await worker.offer_slot(host, port, run, ticket)
