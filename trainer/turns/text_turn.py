"""A turn of a served model, which gives text and counts of tokens, and no token ids."""

from dataclasses import dataclass

from seatrial.trainer.turns.turn import FinishReason, Turn

PLACEHOLDER = 0


@dataclass(frozen=True)
class TurnText:
    """What a transcript shows of a turn."""

    context: str
    """The messages that the request added to the turn before it."""
    reply: str
    is_new_history: bool = False
    """Whether the agent rewrote its history. `context` then starts at the first message that differs."""


class TextTurn(Turn):
    """Its lengths are the server's counts, so metrics read it as any other turn. It is never trained.

    Its ids are placeholders, which are neither stored nor to be decoded.
    """

    text: TurnText

    def __init__(self, text: TurnText, prompt_tokens: int, sampled_tokens: int, finish_reason: FinishReason) -> None:
        prompt = [PLACEHOLDER] * prompt_tokens
        sampled = [PLACEHOLDER] * sampled_tokens
        super().__init__(prompt, sampled, None, finish_reason, version=0, trained=False)
        self.text = text

    @property
    def was_sampled(self) -> bool:
        return True
