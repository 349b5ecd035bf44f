"""Reads an endpoint's chat completion, in any of the forms that servers give it."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from pydantic import BaseModel, Field, NonNegativeInt

from seatrial.gateway.dialects.bodies import parse_json
from seatrial.gateway.replies import ParsedReply
from seatrial.gateway.replies.parsed import ParsedCall
from seatrial.gateway.replies.reasoning import ReasoningMarkers

_THINK = ReasoningMarkers("<think>", "</think>")
_CALL_MARKERS = ("<tool_call>", "[TOOL_CALLS]", "<function=")
_MOST_TOKENS = 1 << 24


class _ServedFunction(BaseModel):
    name: str | None = None
    arguments: Any = None


class _ServedCall(BaseModel):
    id: str | None = None
    function: _ServedFunction
    extra_content: Any = None


class _ServedMessage(BaseModel):
    content: str | list[dict[str, Any]] | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    reasoning_details: Any = None
    tool_calls: list[_ServedCall] | None = None


class _ServedChoice(BaseModel):
    message: _ServedMessage
    finish_reason: str | None = None


class _ServedUsage(BaseModel):
    prompt_tokens: NonNegativeInt | None = Field(None, le=_MOST_TOKENS)
    completion_tokens: NonNegativeInt | None = Field(None, le=_MOST_TOKENS)


class ServedBody(BaseModel):
    """The body of a chat completion."""

    choices: list[_ServedChoice] = Field(min_length=1)
    usage: _ServedUsage | None = None


@dataclass(frozen=True)
class Completion:
    """An endpoint's reply. A count of 0 tokens means that the server gave none."""

    reply: ParsedReply
    finish_reason: Literal["stop", "length"]
    prompt_tokens: int = 0
    sampled_tokens: int = 0
    reasoning_field: str = "reasoning_content"
    """The field in which the server gave the reasoning, and so takes it back."""
    message_extras: dict[str, Any] = field(default_factory=dict)
    """What the server must get back with this message, such as the signature of its reasoning."""
    call_extras: tuple[dict[str, Any], ...] = ()
    """The same for each call, with the server's own id for it."""


def read_completion(body: ServedBody, stop: Sequence[str], has_tools: bool) -> Completion:
    """As with our own sampler, no call counts in a reply that was cut short, or that holds a malformed call."""
    choice = body.choices[0]
    message = choice.message
    is_cut = choice.finish_reason in ("length", "max_tokens", "model_length")
    reasoning, content = _reasoning_and_content(message)
    for text in stop:  # Some servers take no stop strings, and some leave them in the reply.
        content, found, _ = content.partition(text)
        is_cut = is_cut and not found

    served_calls = message.tool_calls or []
    calls = tuple(call for call in map(_parse_call, served_calls) if call)
    is_broken = bool(served_calls) and (is_cut or len(calls) < len(served_calls))
    if is_broken:
        written = [f"{call.function.name}({call.function.arguments})" for call in served_calls]
        content = "\n".join(filter(None, [content, *written]))
        calls = ()
    has_call_as_text = has_tools and not calls and any(marker in content for marker in _CALL_MARKERS)

    usage = body.usage or _ServedUsage.model_validate({})
    return Completion(
        ParsedReply(content, reasoning, calls, unparsed_call=is_broken or has_call_as_text),
        "length" if is_cut else "stop",
        usage.prompt_tokens or 0,
        usage.completion_tokens or 0,
        "reasoning" if message.reasoning and not message.reasoning_content else "reasoning_content",
        _given(reasoning_details=message.reasoning_details),
        tuple(_given(id=call.id, extra_content=call.extra_content) for call in served_calls if calls),
    )


def _reasoning_and_content(message: _ServedMessage) -> tuple[str, str]:
    reasoning = message.reasoning_content or message.reasoning or ""
    if isinstance(message.content, list):
        thoughts = [part.get("thinking") for part in message.content if part.get("type") == "thinking"]
        return reasoning or _text_of(thoughts), _text_of(message.content)
    content = message.content or message.refusal or ""
    if reasoning:
        return reasoning, content.lstrip("\n")
    # A server without a reasoning parser leaves the reasoning in the content.
    reasoning, rest = _THINK.split(content, prompt="")
    return reasoning, rest or ""


def _text_of(parts: Any) -> str:
    if isinstance(parts, list):
        return "".join(map(_text_of, parts))
    if isinstance(parts, dict):
        return _text_of(parts.get("text"))
    return str(parts or "")


def _parse_call(call: _ServedCall) -> ParsedCall | None:
    """Returns None for a call that has no name, or whose arguments are not a JSON object."""
    arguments = call.function.arguments or "{}"
    if not isinstance(arguments, str):
        arguments = json.dumps(arguments)
    try:
        parsed = parse_json(arguments)
    except ValueError:
        return None
    if not call.function.name or not isinstance(parsed, dict):
        return None
    return ParsedCall(call.function.name, parsed)


def _given(**fields: Any) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value}
