"""The two ways in which a session answers without the sampler: by prompt, and by position."""

import hashlib
from collections.abc import Awaitable, Callable, Sequence

from seatrial.runs.episodes import TurnParents
from seatrial.runs.resuming.journal import JournalEntry
from seatrial.trainer.protocols import SampleRequest
from seatrial.trainer.turns import Turn
from seatrial.trainer.turns.token_tree import TokenPath, TokenTree, shared_length

type OnTurn = Callable[[JournalEntry], Awaitable[None]]
"""Stores a turn that has just been sampled. The agent gets the reply only when this has returned."""
type _RequestKey = tuple[str, tuple[str, ...]]
"""The digest of a prompt, and the stop strings."""

_PARALLEL_REQUESTS = 16
"""How far ahead of its place in the order a given turn may be asked for."""


class RecordedTurns:
    """Serves the turns that an interrupted attempt sampled, and passes each new turn to `on_turn`.

    A turn is served only for the very ids that it was sampled on, so it is trained like any other. A turn from weights
    older than `oldest_version` is not served.
    """

    def __init__(self, entries: Sequence[JournalEntry], on_turn: OnTurn, oldest_version: int = 0) -> None:
        self._entries = entries
        self._on_turn = on_turn
        self._waiting: dict[_RequestKey, tuple[JournalEntry, TokenPath]] = {}
        self._served: list[JournalEntry] = []
        self._parents = TurnParents()
        self._ids: list[str] = []
        """The id of each turn in `_parents`: those of this attempt that the journal holds."""

        tree = TokenTree()
        paths: dict[str | None, TokenPath] = {None: tree.add(())}
        for entry in entries:
            if entry.parent not in paths:  # That entry was damaged.
                continue
            prompt = tree.add(entry.prompt, after=paths[entry.parent].prefix(entry.shared))
            path = tree.add(entry.sampled, after=prompt)
            paths[entry.id] = path
            for piece in entry.routing:
                path.add_routing(piece)
            if entry.version >= oldest_version:
                self._waiting[_digest(prompt), entry.stop_strings] = (entry, path)

    @property
    def counts(self) -> dict[str, int]:
        """How much of what was recorded has been served, and how much has not. Empty if nothing was recorded."""
        if not self._entries:
            return {}
        recorded_tokens = sum(len(entry.sampled) for entry in self._entries)
        served_tokens = sum(len(entry.sampled) for entry in self._served)
        return {
            "turns_recovered": len(self._served),
            "turns_lost": len(self._entries) - len(self._served),
            "tokens_recovered": served_tokens,
            "tokens_lost": recorded_tokens - served_tokens,
        }

    def take(self, prompt: TokenPath, request: SampleRequest) -> Turn | None:
        """Returns the turn that was recorded for this request, in the tree of `prompt`, or None if there is none."""
        if not self._waiting:
            return None
        found = self._waiting.pop((_digest(prompt), request.stop_strings), None)
        if found is None:
            return None
        entry, path = found
        routing = path.routing(request.routing_start, len(path))
        turn = Turn(prompt, entry.sampled, entry.logprobs, entry.finish_reason, entry.version, routing=routing)
        self._served.append(entry)
        self._parents.add(turn.path)
        self._ids.append(entry.id)
        return turn

    async def record(self, prompt: TokenPath, request: SampleRequest, turn: Turn) -> None:
        """Passes on a turn that the sampler has just returned for this request."""
        path = prompt.tree.add(turn.sampled, after=prompt)
        parent, shared = self._parents.nearest(prompt)
        entry = JournalEntry(
            id=_digest(path),
            parent=self._ids[parent] if shared else None,
            shared=shared,
            prompt=tuple(prompt[shared:]),
            sampled=turn.sampled,
            logprobs=turn.logprobs,
            finish_reason=turn.finish_reason,
            version=turn.version,
            stop_strings=request.stop_strings,
            routing=tuple(turn.path.routing(request.routing_start, turn.length)),
        )
        await self._on_turn(entry)
        self._parents.add(path)  # Only now, so that no entry is written before its parent.
        self._ids.append(entry.id)


class GivenTurns:
    """Serves the replies of another episode in their order, whatever the commands print. They are only context.

    An agent that sends requests side by side sends them in no fixed order. So of the next few turns, a request gets the
    first one whose prompt begins most like its own. In a single conversation, that is the very next turn.
    """

    def __init__(self, turns: Sequence[Turn] = ()) -> None:
        self._turns = turns
        self._waiting = list(range(len(turns)))
        self.served: list[int] = []
        """The index of each turn that has been served, in that order."""

    def take(self, prompt: TokenPath) -> Turn | None:
        """Returns the next reply as a turn in the tree of `prompt`, or None if all have been served."""
        if not self._waiting:
            return None
        tokens = prompt[:]

        def likeness(index: int) -> int:
            turn = self._turns[index]
            return shared_length(tokens, turn.path[: turn.prompt_length])

        chosen = max(self._waiting[:_PARALLEL_REQUESTS], key=likeness)
        self._waiting.remove(chosen)
        self.served.append(chosen)
        given = self._turns[chosen]
        return Turn(prompt, given.sampled, None, given.finish_reason, given.version, trained=False)


def _digest(path: TokenPath) -> str:
    return hashlib.sha256(path[:]).hexdigest()[:32]
