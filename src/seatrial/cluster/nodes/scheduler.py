"""Runs Dask's scheduler, for `seatrial scheduler` and for a run's local workers."""

import asyncio
import logging
import socket
from collections.abc import Callable
from typing import Any, override

from distributed import Scheduler

from seatrial.base.errors import SetupError
from seatrial.base.paths import cache_dir
from seatrial.cluster.addresses import bracketed
from seatrial.cluster.certificates import Certificates
from seatrial.cluster.nodes.settings import WithoutHttp, configure_node, security


class _ClosedScheduler(WithoutHttp, Scheduler):
    @override
    async def listen(self, port_or_addr: Any = None, allow_offload: bool = True, **options: Any) -> None:
        # For 0.0.0.0, Dask would find its own address by connecting a socket towards a public one.
        await super().listen(port_or_addr, allow_offload, default_host=socket.gethostname(), **options)


async def run_scheduler(host: str, port: int, certificates: Certificates, announce: Callable[[str], None]) -> None:
    """Serves until it is cancelled. `announce` gets the scheduler's address once it is listening."""
    configure_node(logging.WARNING)
    scheduler = _ClosedScheduler(
        host=bracketed(host),
        port=port,
        protocol="tls",
        security=security(certificates),
        dashboard=False,
        local_directory=str(cache_dir() / "dask"),
    )
    try:
        await scheduler
    except RuntimeError as error:
        if not isinstance(error.__cause__, OSError):
            raise
        raise SetupError(f"--host, --port: cannot listen on {host}:{port}: {error.__cause__.strerror}.") from None
    announce(scheduler.address)
    try:
        await scheduler.finished()
    finally:
        await asyncio.wait([asyncio.create_task(scheduler.close())], timeout=3)
