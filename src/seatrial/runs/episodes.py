"""The record of one attempt at a rollout, and its form on disk.

On disk, a turn's prompt is the first `shared` tokens of the turn with the index `parent` (its prompt, then its sampled
tokens), followed by `prompt`. Without `parent`, that turn is the one before. Without `trained`, the turn is trained.
An endpoint's turn has no tokens. Its `text` holds its transcript, and `usage` the server's counts.
"""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field, fields
from typing import Any

from seatrial.runs.records import Outcome
from seatrial.trainer.turns import TextTurn, Turn, TurnText, link_turns
from seatrial.trainer.turns.token_tree import TokenPath, TokenTree


@dataclass(frozen=True)
class Episode:
    """One attempt at a rollout: its turns, and how it was graded."""

    rollout: str
    """Names the draw, or the evaluation and task, and the member of the group. It never names the training step."""
    attempt: int
    task: str
    seed: int
    outcome: Outcome
    turns: tuple[Turn, ...]
    """They share one tree of tokens, even if the turns that were given did not."""
    seconds: float
    counts: dict[str, int] = field(default_factory=dict)
    """How often each notable event happened in the rollout, by the event's name."""
    retried_for: tuple[str, ...] = ()
    """Why each earlier attempt at this rollout did not count."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "turns", link_turns(self.turns))

    @property
    def id(self) -> str:
        return episode_id(self.rollout, self.attempt)

    def to_json(self) -> dict[str, Any]:
        """Returns the content of the episode's file. Readers of outlines need `task` and `outcome` before `turns`."""
        values = {entry.name: getattr(self, entry.name) for entry in fields(self)}
        values["outcome"] = asdict(self.outcome)
        values["turns"] = _turns_to_json(self.turns)
        return values

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> "Episode":
        parsed: dict[str, Any] = {
            "outcome": Outcome(**values["outcome"]),
            "turns": _turns_from_json(values["turns"]),
            "retried_for": tuple(values.get("retried_for", ())),
        }
        return cls(**(values | parsed))


def episode_id(rollout: str, attempt: int) -> str:
    return f"{rollout}-a{attempt}"


def _turns_to_json(turns: Sequence[Turn]) -> list[dict[str, Any]]:
    stored_turns: list[dict[str, Any]] = []
    for index, (parent, shared) in enumerate(turn_parents(turns)):
        turn = turns[index]
        if isinstance(turn, TextTurn):
            usage = {"prompt_tokens": turn.prompt_length, "sampled_tokens": turn.sampled_length}
            stored_turns.append({"text": asdict(turn.text), "usage": usage, "finish_reason": turn.finish_reason})
            continue
        stored = {
            "prompt": turn.path[shared : turn.prompt_length].tolist(),
            "sampled": turn.sampled,
            "logprobs": turn.logprobs,
            "finish_reason": turn.finish_reason,
            "version": turn.version,
            "trained": turn.trained,
            "shared": shared,
        }
        if shared and parent != index - 1:
            stored["parent"] = parent
        stored_turns.append(stored)
    return stored_turns


def _turns_from_json(stored_turns: Sequence[dict[str, Any]]) -> tuple[Turn, ...]:
    tree = TokenTree()
    turns: list[Turn] = []
    for stored in stored_turns:
        if "text" in stored:
            turns.append(TextTurn(TurnText(**stored["text"]), **stored["usage"], finish_reason=stored["finish_reason"]))
            continue
        context = None
        if stored["shared"]:
            parent = turns[stored.get("parent", -1)]
            context = parent.path.prefix(stored["shared"])
        prompt = tree.add(stored["prompt"], after=context)
        trained = stored.get("trained", True)
        turns.append(
            Turn(prompt, stored["sampled"], stored["logprobs"], stored["finish_reason"], stored["version"], trained)
        )
    return tuple(turns)


def turn_parents(turns: Sequence[Turn]) -> Iterator[tuple[int, int]]:
    """Yields, for each turn of one tree, the earlier turn that shares most with its prompt, and how many tokens."""
    parents = TurnParents()
    for turn in turns:
        yield parents.nearest(turn.path.prefix(turn.prompt_length))
        parents.add(turn.path)


class TurnParents:
    """Takes the paths of one tree's turns one by one, and finds the one that shares most with a new prompt."""

    def __init__(self) -> None:
        self._count = 0
        self._reached = {0: (0, 0)}
        """For each segment that a path so far passes through: the furthest position reached, and by which path."""

    def nearest(self, prompt: TokenPath) -> tuple[int, int]:
        """Returns the index of that path, and how many tokens it shares."""
        while prompt.segment not in self._reached:
            prompt = prompt.before_segment()
        position, index = self._reached[prompt.segment]
        return index, min(position, len(prompt))

    def add(self, path: TokenPath) -> None:
        while path.segment not in self._reached:
            self._reached[path.segment] = (len(path), self._count)
            path = path.before_segment()
        self._reached[path.segment] = max(self._reached[path.segment], (len(path), self._count))
        self._count += 1
