"""A scheduler and workers on this machine, as children of the driver that end when it does.

Other users of the machine can reach loopback too. So these processes get throw-away certificates, over their lifelines.
"""

import asyncio
import json
import logging
import os
import sys
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from seatrial.base.errors import SeatrialError
from seatrial.base.lifeline import start_async_child
from seatrial.base.paths import display_path
from seatrial.cluster.certificates import Certificates

logger = logging.getLogger(__name__)

_EXIT_SECONDS = 1.5
_MAX_QUICK_DEATHS = 3
_QUICK_SECONDS = 60


class LocalProcesses:
    """Keeps a scheduler and `count` workers running. One that dies is started again."""

    def __init__(self, count: int, slots: int, log: Path) -> None:
        """The processes' own output goes to the file `log`."""
        self.count = count
        self.certificates = Certificates.generate(days=3650)
        self.problem: SeatrialError | None = None
        """Set if a process keeps dying."""
        self._slots = slots
        self._log = log
        self._port = "0"
        self._keepers: list[asyncio.Task[None]] = []

    async def start(self) -> str:
        """Returns the scheduler's address."""
        announced: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self._keepers.append(asyncio.create_task(self._keep("scheduler", [], announced)))
        outcomes: list[asyncio.Future[Any]] = [announced, *self._keepers]
        await asyncio.wait(outcomes, return_when=asyncio.FIRST_COMPLETED)
        if self.problem:
            raise self.problem
        address = announced.result()
        self._port = address.rpartition(":")[2]
        for number in range(1, self.count + 1):
            arguments = [address, f"--name=local-{number}", f"--slots={self._slots}"]
            self._keepers.append(asyncio.create_task(self._keep("worker", arguments)))
        return address

    async def stop(self) -> None:
        for keeper in self._keepers:
            keeper.cancel()
        await asyncio.gather(*self._keepers, return_exceptions=True)

    async def _keep(self, command: str, arguments: list[str], announced: asyncio.Future[str] | None = None) -> None:
        clock = asyncio.get_running_loop().time
        quick_deaths = 0
        while quick_deaths < _MAX_QUICK_DEATHS:
            began = clock()
            if command == "scheduler":  # A new scheduler takes the old one's port, where the others look for it.
                arguments = ["--host=127.0.0.1", f"--port={self._port}"]
            status = await self._run([command, *arguments], announced)
            logger.warning("A local %s process ended with status %d.", command, status)
            quick_deaths += 1
            if clock() - began > _QUICK_SECONDS:
                quick_deaths = 0
        self.problem = SeatrialError(f"rollout.workers: a {command} keeps dying. See {display_path(self._log)}.")

    async def _run(self, arguments: list[str], announced: asyncio.Future[str] | None) -> int:
        """Runs one process to its end, and returns its status. If this is cancelled, the process is ended."""
        loop = asyncio.get_running_loop()
        command = [sys.executable, "-P", "-m", "seatrial", *arguments, "--child"]
        # A user's agent must import there as it does here.
        variables = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        with self._log.open("ab") as log:
            process, lifeline = await start_async_child(command, env=variables, stdout=log, stderr=log)
        try:
            lifeline.setblocking(False)
            with suppress(ConnectionError):
                await loop.sock_sendall(lifeline, f"{json.dumps(asdict(self.certificates))}\n".encode())
                address = await loop.sock_recv(lifeline, 200)  # Only a scheduler answers.
                if address and announced and not announced.done():
                    announced.set_result(address.decode())
            return await process.wait()
        finally:
            lifeline.close()
            with suppress(TimeoutError):
                await asyncio.wait_for(process.wait(), _EXIT_SECONDS)
            with suppress(ProcessLookupError):
                process.kill()
            await process.wait()


def certificates_from_parent() -> Certificates:
    """Reads the certificates from the lifeline, in a child. It exits if the driver has died already."""
    line = sys.stdin.buffer.readline()
    if not line.endswith(b"\n"):
        sys.exit(1)
    return Certificates(**json.loads(line))


def announce_to_parent(address: str) -> None:
    with suppress(OSError):
        os.write(0, address.encode())
