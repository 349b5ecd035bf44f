"""Turns, and the tree of integer arrays in which the turns of an episode share their tokens."""

from seatrial.trainer.turns.routing import Routing
from seatrial.trainer.turns.text_turn import TextTurn, TurnText
from seatrial.trainer.turns.turn import (
    FinishReason,
    Tokens,
    Turn,
    count_sampled,
    link_turns,
    turns_for_training,
)

__all__ = [
    "FinishReason",
    "Routing",
    "TextTurn",
    "Tokens",
    "Turn",
    "TurnText",
    "count_sampled",
    "link_turns",
    "turns_for_training",
]
