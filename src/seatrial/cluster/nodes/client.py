"""The driver's Dask client: it submits tickets, and knows which workers the scheduler has."""

import asyncio
import logging
import time
from contextlib import suppress
from typing import Any

from distributed import Client, Future

from seatrial.base.errors import SetupError, first_line
from seatrial.cluster.jobs import SchedulerAddress
from seatrial.cluster.nodes.entry import offer_slot
from seatrial.cluster.nodes.settings import own_address_towards, security

_FIRST_ANSWER_SECONDS = 15
"""A job script may have started the scheduler only a moment ago."""
_ANSWER_SECONDS = 30


class SchedulerClient:
    """A connection to the scheduler, which `refresh` opens again whenever it has been lost."""

    def __init__(self, scheduler: SchedulerAddress) -> None:
        self.workers: list[str] = []
        """The addresses of the scheduler's workers, as of the last `refresh`."""
        self._scheduler = scheduler
        self._client: Client | None = None
        logging.getLogger("distributed").setLevel(logging.CRITICAL)  # The run says in its own words what is wrong.

    @property
    def is_connected(self) -> bool:
        return self._client is not None and self._client.status == "running"

    async def find_own_address(self) -> str:
        """Returns this machine's IP address towards the scheduler. Raises a `SetupError` if no scheduler answers."""
        scheduler = self._scheduler
        deadline = time.monotonic() + min(_FIRST_ANSWER_SECONDS, scheduler.wait_seconds)
        while True:
            try:
                return await own_address_towards(
                    scheduler.address, scheduler.certificates, scheduler.setting("certificates")
                )
            except OSError as error:
                if time.monotonic() >= deadline:
                    raise SetupError(
                        f"{scheduler.setting('workers')}: no scheduler answers at {scheduler.address} "
                        f"({first_line(error)}). Start one with `seatrial scheduler`."
                    ) from None
            await asyncio.sleep(0.5)

    async def refresh(self) -> bool:
        """Asks for the scheduler's workers, and returns whether it answered. If it did not, it has none."""
        with suppress(OSError):
            if self._client is None or self._client.status == "closed":
                await self._connect()
            if self._client and self.is_connected:
                self.workers = list(await asyncio.wait_for(self._client.nthreads(), _ANSWER_SECONDS))
                return True
        self.workers = []
        return False

    async def submit(self, key: str, arguments: tuple[Any, ...], preferred: list[str]) -> BaseException | None:
        """Has Dask run `offer_slot`, on a `preferred` worker if one is there. Returns its exception, if any."""
        if not self._client or not self.is_connected:
            return None
        future: Future[Any] = self._client.submit(
            offer_slot, *arguments, key=key, workers=preferred or None, allow_other_workers=bool(preferred)
        )
        try:
            error: BaseException | None = await future.exception()
        finally:
            future.release()
        return error

    async def close(self) -> None:
        if self._client:
            with suppress(OSError):
                await self._client.close(timeout=2)

    async def _connect(self) -> None:
        self._client = Client(
            self._scheduler.address,
            security=security(self._scheduler.certificates),
            asynchronous=True,
            set_as_default=False,
            timeout=10,
        )
        await self._client
