"""A turn: one model call, as token ids."""

import copy
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Literal

from seatrial.trainer.turns.routing import Routing
from seatrial.trainer.turns.token_tree import TokenPath, TokenTree, in_one_tree

type Tokens = tuple[int, ...]
type FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class _TurnFields:
    """What a `Turn` holds. Equality, hashing and `dataclasses.replace` go by these fields."""

    prompt: Tokens
    sampled: Tokens
    """Includes the token that ended the turn."""
    logprobs: tuple[float, ...] | None
    """Of the sampled tokens, at the sampling temperature (1 for greedy sampling). None if the sampler gives none."""
    finish_reason: FinishReason
    version: int
    """The number of updates in the weights that sampled the turn."""
    trained: bool
    """False for a turn that is only context: its sampled tokens give no loss terms."""
    routing: tuple[Routing, ...] = field(compare=False)
    """The experts of the turn's tokens, as far as a sampler has reported them for this turn or another of its tree."""


class Turn(_TurnFields):
    """One model call: a prompt, and the tokens that were sampled after it.

    A turn stores no tokens of its own. `path` is a view of its prompt and its sampled tokens in a `TokenTree`, which
    the turns of an episode share. `prompt`, `sampled` and `logprobs` build a new tuple each time they are read. In a
    loop over turns, use `prompt_length`, `sampled_length` or a slice of `path` instead of `prompt`.
    """

    path: TokenPath
    prompt_length: int
    _logprobs: "array[float] | None"

    def __init__(
        self,
        prompt: Sequence[int],
        sampled: Sequence[int],
        logprobs: Sequence[float] | None,
        finish_reason: FinishReason,
        version: int,
        trained: bool = True,
        routing: Iterable[Routing] = (),
    ) -> None:
        """If `prompt` is a `TokenPath`, the sampled tokens join its tree. Otherwise the turn gets a new tree."""
        if not isinstance(prompt, TokenPath):
            prompt = TokenTree().add(prompt)
        vars(self).update(  # A frozen dataclass refuses plain assignment.
            path=prompt.tree.add(sampled, after=prompt),
            prompt_length=len(prompt),
            _logprobs=_exact_array(logprobs),
            finish_reason=finish_reason,
            version=version,
            trained=trained,
        )
        for piece in routing:
            self.path.add_routing(piece)

    @property
    def prompt(self) -> Tokens:
        return tuple(self.path[: self.prompt_length])

    @property
    def sampled(self) -> Tokens:
        return tuple(self.path[self.prompt_length :])

    @property
    def logprobs(self) -> tuple[float, ...] | None:
        if self._logprobs is None:
            return None
        return tuple(self._logprobs)

    @property
    def routing(self) -> tuple[Routing, ...]:
        return tuple(self.path.routing(0, self.length))

    @property
    def length(self) -> int:
        """The number of tokens in the prompt and the sampled tokens together."""
        return len(self.path)

    @property
    def sampled_length(self) -> int:
        return len(self.path) - self.prompt_length

    @property
    def was_sampled(self) -> bool:
        """False for a reply that was given to the agent, as those of a prefix are."""
        return self.trained

    def with_path(self, path: TokenPath) -> "Turn":
        """Returns this turn as a view of `path`, which must hold the same tokens in another tree."""
        if path.tree is not self.path.tree:
            for piece in self.routing:
                path.add_routing(piece)
        return self._viewing(path)

    def _viewing(self, path: TokenPath) -> "Turn":
        turn = copy.copy(self)
        turn.path = path
        return turn

    def __repr__(self) -> str:
        return (
            f"Turn(prompt=<{self.prompt_length} tokens>, sampled={self.sampled}, logprobs={self.logprobs}, "
            f"finish_reason={self.finish_reason!r}, version={self.version}, trained={self.trained})"
        )


def _exact_array(values: Sequence[float] | None) -> "array[float] | None":
    """Returns the values as 32-bit floats if that changes none of them, and as 64-bit floats otherwise."""
    if values is None:
        return None
    narrow = array("f", values)
    if narrow.tolist() == list(values):
        return narrow
    return array("d", values)


def link_turns(turns: Iterable[Turn]) -> tuple[Turn, ...]:
    """Returns equal turns that share one `TokenTree`, so that memory and pickles hold each distinct token once."""
    turns = tuple(turns)
    if all(turn.path.tree is turns[0].path.tree for turn in turns):
        return turns
    paths = in_one_tree([turn.path for turn in turns])
    return tuple(turn._viewing(path) for turn, path in zip(turns, paths, strict=True))


def turns_for_training(episodes: Iterable[Iterable[Turn]]) -> list[tuple[Turn, ...]]:
    """Returns the trained turns of each episode of a batch, all in one tree.

    The prompt that a group has in common is then sent to the trainer once. Turns that are only context are left out,
    which loses nothing: their tokens are still in the prompts of the later turns.
    """
    trained = [[turn for turn in turns if turn.trained] for turns in episodes]
    linked = iter(link_turns(turn for turns in trained for turn in turns))
    return [tuple(islice(linked, len(turns))) for turns in trained]


def count_sampled(turns: Iterable[Turn]) -> int:
    """Returns the number of sampled tokens in the turns. The replies of a prefix do not count."""
    return sum(turn.sampled_length for turn in turns if turn.was_sampled)
