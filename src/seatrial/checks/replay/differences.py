"""Compares what the model was shown in an episode with what it would have been shown in the replay."""

import difflib
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from seatrial.gateway.server import without_keys
from seatrial.runs.episodes import turn_parents
from seatrial.trainer.turns import TextTurn, Turn

type Decode = Callable[[Sequence[int]], str]


@dataclass(frozen=True)
class TurnDifference:
    """A turn whose prompt has other new text than it had. That text is mostly the output of the reply before it."""

    turn: int
    """The turn's number in the recorded episode, from 1."""
    after: str | None
    """The reply that this turn follows. None for the first turn of a conversation."""
    diff: list[str]
    """The lines of a unified diff, from the recorded text to the replay's."""


def find_differences(
    recorded: Sequence[Turn], replayed: Sequence[Turn], served: Sequence[int], decode: Decode
) -> list[TurnDifference]:
    """`served` has the index in `recorded` of each replayed turn. A difference counts in the turn that brought it."""
    recorded_parents = list(turn_parents(recorded))
    differences = []
    for index, turn, (_, shared) in zip(served, replayed, turn_parents(replayed), strict=False):
        original = recorded[index]
        if original.path.prefix(original.prompt_length) == turn.path.prefix(turn.prompt_length):
            continue
        parent, originally_shared = recorded_parents[index]
        before = without_keys(decode(original.path[originally_shared : original.prompt_length]))
        now = without_keys(decode(turn.path[shared : turn.prompt_length]))
        if before == now:
            continue
        after = None
        # A turn that shares little with its parent, such as only the system prompt, begins another conversation.
        if originally_shared and 2 * originally_shared >= recorded[parent].prompt_length:
            after = without_keys(decode(recorded[parent].sampled))
        differences.append(TurnDifference(index + 1, after, _diff(before, now)))
    return differences


def find_text_differences(recorded: Sequence[TextTurn], replayed: Sequence[TextTurn]) -> list[TurnDifference]:
    """The same for the turns of an endpoint, each of which holds its new text."""
    differences = []
    for index, (original, turn) in enumerate(zip(recorded, replayed, strict=False)):
        if original.text.context == turn.text.context:
            continue
        after = None
        if index and not original.text.is_new_history:
            after = recorded[index - 1].text.reply
        differences.append(TurnDifference(index + 1, after, _diff(original.text.context, turn.text.context)))
    return differences


def _diff(before: str, now: str) -> list[str]:
    lines = difflib.unified_diff(before.split("\n"), now.split("\n"), n=1, lineterm="")
    return list(lines)[2:]  # The first two would name files.
