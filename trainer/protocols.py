"""What the rest of Seatrial knows of a trainer: two protocols, and the plain records that cross them."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from seatrial.trainer.tokenizer import TokenizerSpec
from seatrial.trainer.turns import Turn

type Metrics = dict[str, float]


@dataclass(frozen=True)
class SampleRequest:
    """Asks a sampler to continue a prompt, until a stop token, a stop string or `max_tokens`."""

    prompt: Sequence[int]
    max_tokens: int
    temperature: float
    seed: int
    stop_tokens: frozenset[int] = frozenset()
    stop_strings: tuple[str, ...] = ()
    group: str = ""
    """Requests of one group share prefixes, so a sampler with several caches keeps them together."""
    routing_start: int = 0
    """For a mixture of experts: the routed experts of this many first tokens are known, and need not be reported."""


@dataclass(frozen=True)
class Example:
    """One episode, ready for training. Each token that it sampled adds one term to the loss, with this advantage."""

    turns: tuple[Turn, ...]
    advantage: float

    @property
    def trained_turns(self) -> list[Turn]:
        """The turns that give loss terms: not those that are only context, or that sampled nothing."""
        return [turn for turn in self.turns if turn.trained and turn.sampled_length]


@dataclass(frozen=True)
class Batch:
    """The episodes of one update. `temperature` is the one at which they were sampled."""

    examples: tuple[Example, ...]
    learning_rate: float
    temperature: float
    supervised: bool = False
    """Imitate the examples, with one optimizer step on their cross-entropy. The weights' version does not rise."""
    replayed: bool = False
    """The run is repeating an earlier update to restore its weights, so `trainer.max_logprob_gap` is not enforced."""


@dataclass(frozen=True)
class Readiness:
    """What a backend tells preflight: a summary, any problems, and the disk space and the GPUs that it needs."""

    lines: tuple[str, ...]
    """A summary of the model and the hardware, to show to the user."""
    problems: tuple[str, ...] = ()
    checkpoint_bytes: int = 0
    """The space that one checkpoint takes in the run folder."""
    model_bytes: int = 0
    """The space that the exported model takes in the run folder, with any weights that are passed to a sampler."""
    parameters: int = 0
    training_gpus: int = 0
    gpus: int = 0
    """All the GPUs that the run holds, for training and for sampling. The user's own vLLM servers are not counted."""


@dataclass(frozen=True)
class SupportedLosses:
    """The values of `trainer.loss.algorithm` that a backend can run. Preflight refuses any other."""

    names: tuple[str, ...]
    custom: bool
    """Whether the backend also runs a user's own `module:function`."""


class Sampler(Protocol):
    """Generates tokens from the weights that were last synced to it."""

    async def sample(self, request: SampleRequest) -> Turn:
        """Samples one turn. It is safe to call concurrently. During an update, it may wait for the next sync."""


class Backend(Protocol):
    """Holds a model's weights, trains them, and provides a sampler for them.

    After a `TransientError` the state of the weights is unknown. The caller must then call `start` again, restore a
    checkpoint, and repeat the updates since.
    """

    @property
    def sampler(self) -> Sampler: ...

    @property
    def losses(self) -> SupportedLosses: ...

    @property
    def alive(self) -> bool:
        """Whether the backend has started, and can still take calls."""

    async def tokenizer(self) -> TokenizerSpec:
        """Returns the model's tokenizer and chat template. It may be called before `start`."""

    async def inspect(self, context_tokens: int, concurrency: int, *, trains: bool) -> Readiness:
        """Checks whether `start` can work, without taking a GPU. Problems are returned, or raised as a `SetupError`.

        The backend sizes its sampler for `concurrency` rollouts of `context_tokens` each. `trains` is False if it will
        only sample.
        """

    async def wait_for_device(self, seconds: float) -> None:
        """Waits, before `start`, while other programs hold the GPUs. Raises a `SeatrialError` after `seconds`."""

    async def start(self) -> None:
        """Loads the initial model, at version 0. The version counts the updates that the weights have had."""

    async def update(self, batch: Batch) -> Metrics:
        """Trains on a batch. The version rises by one, even if the batch holds nothing to learn from."""

    async def sync(self) -> None:
        """Gives the sampler the trained weights."""

    async def checkpoint(self, folder: Path) -> None:
        """Saves the trained weights, the optimizer and the version."""

    async def begin_checkpoint(self, folder: Path) -> None:
        """Starts to save what `checkpoint` would save now. Other calls may follow, and do not change what is saved."""

    async def finish_checkpoint(self) -> None:
        """Returns once the checkpoint that was begun last is written. Call it before beginning another."""

    async def restore(self, folder: Path) -> None:
        """Loads what `checkpoint` saved. The sampler gets those weights at the next `sync`."""

    async def export(self, folder: Path) -> None:
        """Writes a model that `from_pretrained` loads."""

    async def close(self) -> None:
        """Releases the processes and GPUs. It is safe to call at any time, and more than once."""
