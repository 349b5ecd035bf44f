"""The backend of an evaluation or a teacher whose model an endpoint serves. It starts no process."""

from pathlib import Path
from typing import NoReturn

from seatrial.base.errors import SeatrialError, SetupError, TransientError
from seatrial.base.resuming import how_to_resume
from seatrial.gateway.endpoints.client import Endpoint
from seatrial.gateway.endpoints.connecting import find_outage
from seatrial.gateway.endpoints.model import plain_tokenizer
from seatrial.trainer.protocols import Batch, Metrics, Readiness, Sampler, SampleRequest, SupportedLosses
from seatrial.trainer.tokenizer import TokenizerSpec
from seatrial.trainer.turns import Turn


class EndpointBackend:
    """An outage counts as a trainer that died: the stage is retried, and no rollout spends an attempt on it."""

    losses = SupportedLosses((), custom=False)

    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint

    @property
    def sampler(self) -> Sampler:
        return self

    @property
    def alive(self) -> bool:
        return self.endpoint.outage is None

    async def tokenizer(self) -> TokenizerSpec:
        return plain_tokenizer(self.endpoint)

    async def inspect(self, context_tokens: int, concurrency: int, *, trains: bool) -> Readiness:
        model = f"{self.endpoint.model} at {self.endpoint.address.shown}"
        return Readiness((f"Model: {model}, with up to {context_tokens:,} tokens of context",))

    async def start(self) -> None:
        """Ends an outage, if the server answers again."""
        if self.endpoint.outage is None:
            return
        if not self.endpoint.has_tools:
            raise SetupError(self.endpoint.outage)
        self.endpoint.outage = await find_outage(self.endpoint)
        if self.endpoint.outage:
            raise TransientError(f"{self.endpoint.outage} {how_to_resume()}")

    async def wait_for_device(self, seconds: float) -> None:
        pass

    async def sync(self) -> None:
        pass

    async def finish_checkpoint(self) -> None:
        pass

    async def close(self) -> None:
        pass

    async def sample(self, request: SampleRequest) -> Turn:
        _refuse()

    async def update(self, batch: Batch) -> Metrics:
        _refuse()

    async def checkpoint(self, folder: Path) -> None:
        _refuse()

    begin_checkpoint = restore = export = checkpoint


def _refuse() -> NoReturn:
    raise SeatrialError("An endpoint gives neither token ids nor weights, so it can only be scored, or teach.")
