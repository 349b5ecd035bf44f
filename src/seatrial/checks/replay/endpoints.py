"""Stands in for the endpoint that answered an episode, which has the text of its replies and no token ids."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, override

from seatrial.gateway.chat import ChatRequest
from seatrial.gateway.endpoints.addresses import Address
from seatrial.gateway.endpoints.client import Endpoint, Patience, Sampling
from seatrial.gateway.endpoints.completions import Completion
from seatrial.gateway.replies import ParsedCall, ParsedReply
from seatrial.trainer.turns import TextTurn

_REASONING = re.compile(r"<think>\n(.*?)\n</think>(?:\n|$)", re.DOTALL)
_CALL = re.compile(r"\[call\] (?P<name>\S+) (?P<arguments>\{.*\})")


class RecordedEndpoint(Endpoint):
    """Gives the recorded replies in order, and reaches no server."""

    def __init__(self, turns: Sequence[TextTurn]) -> None:
        super().__init__(Address("", "", None, None, ()), "recorded")
        self._turns = iter(turns)

    @override
    async def complete(self, request: ChatRequest, sampling: Sampling, patience: Patience | None = None) -> Completion:
        turn = next(self._turns)
        reply = _reply_in(turn.text.reply, has_tools=bool(request.tools))
        extras: tuple[dict[str, Any], ...] = tuple({} for _ in reply.calls)
        return Completion(reply, turn.finish_reason, turn.prompt_length, turn.sampled_length, call_extras=extras)


def _reply_in(text: str, *, has_tools: bool) -> ParsedReply:
    """Reads a reply as `turn_text` has written it: the reasoning, the content, and then a line for each call."""
    reasoning = ""
    found = _REASONING.match(text)
    if found:
        reasoning = found[1]
        text = text[found.end() :]
    lines = text.split("\n")
    calls: list[ParsedCall] = []
    while has_tools and lines:
        call = _call_in(lines[-1])
        if call is None:
            break
        calls.insert(0, call)
        lines.pop()
    return ParsedReply("\n".join(lines), reasoning, tuple(calls))


def _call_in(line: str) -> ParsedCall | None:
    found = _CALL.fullmatch(line)
    if found:
        with suppress(ValueError):
            return ParsedCall(found["name"], json.loads(found["arguments"]))
    return None
