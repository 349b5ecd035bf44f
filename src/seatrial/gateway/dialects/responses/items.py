"""The input items of a Responses request, and the chat messages that they stand for."""

import hashlib
import re
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field

from seatrial.gateway.dialects.chat_completions import AgentMessage, Attachment, Function, TextPart
from seatrial.gateway.dialects.history import ChatHistory, Parts, as_parts, text_part
from seatrial.gateway.dialects.responses.output import open_reasoning
from seatrial.gateway.dialects.responses.tools import CUSTOM_INPUT, ResponsesTool, function_name

_CALL_ITEM_ID = re.compile(r"(?:fc|ctc)_(?P<reply>[0-9a-f]{9})_\d+")
"""The id that the gateway gave to the item of a call. It tells which calls belong to one reply."""
_CODEX_HEADER = re.compile(r"Chunk ID: [0-9a-f]{6}\nWall time: (?P<seconds>[0-9]{1,9}\.[0-9]{4}) seconds\n")
"""Codex begins each command's output with a random id, which no tool takes, and with a time that jitters."""


class ItemText(BaseModel):
    type: Literal["text", "input_text", "output_text", "summary_text", "reasoning_text"]
    text: str

    def part(self) -> TextPart:
        return text_part(self.text)


class ItemRefusal(BaseModel):
    type: Literal["refusal"]
    refusal: str

    def part(self) -> TextPart:
        return text_part(self.refusal)


class ItemAttachment(BaseModel):
    type: Literal["input_image", "input_file", "input_audio"]

    def part(self) -> Attachment:
        if self.type == "input_image":
            return Attachment(type="image_url")
        return Attachment(type="file")


type _Content = Annotated[
    list[Annotated[ItemText | ItemRefusal | ItemAttachment, Field(discriminator="type")]], BeforeValidator(as_parts)
]


class MessageItem(BaseModel):
    """A message. An `agent_message` is one that Codex passes between an agent and its sub-agent."""

    type: Literal["message", "agent_message"]
    role: Literal["system", "developer", "user", "assistant"] = "user"
    content: _Content


class ReasoningItem(BaseModel):
    """Reasoning that the agent sends back. Agents keep different fields of it, and any one of them is enough."""

    type: Literal["reasoning"]
    content: list[ItemText] | None = None
    encrypted_content: str | None = None
    summary: list[ItemText] | None = None

    def text(self) -> str:
        content = "\n".join(part.text for part in self.content or ())
        summary = "\n".join(part.text for part in self.summary or ())
        return content or open_reasoning(self.encrypted_content or "") or summary


class CallItem(BaseModel):
    """A call of a function, which has `arguments`, or of a custom tool, which has `input`."""

    type: Literal["function_call", "custom_tool_call"]
    id: str | None = None
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str | dict[str, Any] | None = None
    input: str = ""

    def function(self) -> Function:
        name = function_name(self.namespace, self.name)
        if self.type == "custom_tool_call":
            return Function(name=name, arguments={CUSTOM_INPUT: self.input})
        return Function(name=name, arguments=self.arguments)


class ResultItem(BaseModel):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str | None = None
    output: _Content


class ToolsItem(BaseModel):
    """More tools, which are offered along with the request's own."""

    type: Literal["additional_tools"]
    tools: list[ResponsesTool]


class ReferenceItem(BaseModel):
    """Stands for an item of an earlier response, which the gateway has stored."""

    type: Literal["item_reference"]
    id: str


class SettingsItem(BaseModel):
    """A change of settings such as the reasoning effort. It is ignored, because the run sets those."""

    type: Literal["configuration_update"]


def as_items(value: Any) -> Any:
    """Spells out the API's short forms: text for a user's message, and a message or a reference without its type."""
    if isinstance(value, str):
        value = [{"role": "user", "content": value}]
    if not isinstance(value, list):
        return value
    return [_with_type(item) for item in value]


def _with_type(item: Any) -> Any:
    if not isinstance(item, dict) or item.get("type"):
        return item
    if "role" in item:
        return item | {"type": "message"}
    return item | {"type": "item_reference"}


type InputItem = Annotated[
    MessageItem | ReasoningItem | CallItem | ResultItem | ToolsItem | ReferenceItem | SettingsItem,
    Field(discriminator="type"),
]


def add_items(history: ChatHistory, items: Sequence[InputItem]) -> None:
    """Adds the messages that the items stand for. References must have been replaced by their items."""
    replies: dict[str, AgentMessage] = {}
    for item in items:
        if isinstance(item, MessageItem):
            _add_message(history, item)
        elif isinstance(item, ReasoningItem):
            history.add_reasoning(item.text())
        elif isinstance(item, CallItem):
            _add_call(history, item, replies)
        elif isinstance(item, ResultItem):
            _add_result(history, item)


def _add_message(history: ChatHistory, item: MessageItem) -> None:
    if item.role == "assistant":
        history.add_text(_parts(item.content))
    else:
        history.add(item.role, _parts(item.content))


def _add_call(history: ChatHistory, item: CallItem, replies: dict[str, AgentMessage]) -> None:
    """Some agents put each result straight after its call. The calls of one reply still go in one message."""
    ours = _CALL_ITEM_ID.fullmatch(item.id or "")
    if ours:
        replies[ours["reply"]] = history.add_call(item.call_id, item.function(), replies.get(ours["reply"]))
    else:
        history.add_call(item.call_id, item.function())


def _add_result(history: ChatHistory, item: ResultItem) -> None:
    call_id = item.call_id or ""
    parts = list(_parts(item.output))
    if parts and isinstance(parts[0], TextPart):
        parts[0] = text_part(_with_repeatable_header(parts[0].text, call_id))
    history.add_result(call_id, parts)


def _with_repeatable_header(output: str, call_id: str) -> str:
    """Keeps the form of Codex's header. With its own values, no recorded prompt would come up again after a resume."""
    header = _CODEX_HEADER.match(output)
    if header is None:
        return output
    chunk_id = hashlib.sha256(ascii(call_id).encode()).hexdigest()[:6]
    seconds = round(float(header["seconds"]), 1)
    return f"Chunk ID: {chunk_id}\nWall time: {seconds:.4f} seconds\n{output[header.end() :]}"


def _parts(content: _Content) -> Parts:
    return [entry.part() for entry in content]
