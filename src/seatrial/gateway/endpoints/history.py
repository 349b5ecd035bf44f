"""A rollout's conversation with an endpoint: as the server must get it back, and as a transcript shows it."""

import json
from collections.abc import Sequence
from typing import Any

from seatrial.gateway.chat import ChatRequest, Message
from seatrial.gateway.endpoints.completions import Completion
from seatrial.gateway.replies import ParsedReply
from seatrial.gateway.server import without_keys
from seatrial.trainer.turns import TurnText
from seatrial.trainer.turns.token_tree import shared_length


class ServerHistory:
    """Agents know a tool call by the gateway's id, and drop the fields that they do not know. This puts both back."""

    def __init__(self) -> None:
        self._reasoning_field = "reasoning_content"
        self._call_extras: dict[str, dict[str, Any]] = {}
        self._message_extras: dict[str, dict[str, Any]] = {}
        """By the id of each of the message's calls."""
        self._servers_ids: set[str] = set()

    def add(self, completion: Completion, call_ids: Sequence[str]) -> None:
        if completion.reply.reasoning:
            self._reasoning_field = completion.reasoning_field
        for call_id, extras in zip(call_ids, completion.call_extras, strict=True):
            kept = dict(extras)
            if kept.get("id") in self._servers_ids:  # Some servers give every call the same id.
                del kept["id"]
            self._servers_ids.add(kept.get("id", call_id))
            self._call_extras[call_id] = kept
            self._message_extras[call_id] = completion.message_extras

    def for_server(self, message: Message) -> Message:
        """Returns one of the gateway's messages in OpenAI's form."""
        sent: Message = {"role": message["role"], "content": message["content"]}
        if "reasoning_content" in message:
            sent[self._reasoning_field] = message["reasoning_content"]
        if "tool_call_id" in message:
            call_id = message["tool_call_id"]
            sent["tool_call_id"] = self._call_extras.get(call_id, {}).get("id", call_id)
        calls = message.get("tool_calls")
        if calls:
            sent["tool_calls"] = [self._call_for_server(call) for call in calls]
            sent |= self._message_extras.get(calls[0]["id"], {})
        return sent

    def _call_for_server(self, call: dict[str, Any]) -> dict[str, Any]:
        function = call["function"] | {"arguments": _as_text(call["function"]["arguments"])}
        return call | {"function": function} | self._call_extras.get(call["id"], {})


def turn_text(previous: Sequence[Message], request: ChatRequest, reply: ParsedReply) -> TurnText:
    """`previous` are the messages of the turn before. The copy of that turn's reply is not shown again."""
    kept = shared_length(previous, request.messages)
    is_new_history = kept < len(previous)
    added = list(request.messages[kept:])
    if previous and not is_new_history and added and added[0]["role"] == "assistant":
        del added[0]
    parts = [_describe_message(message) for message in added]
    if request.tools and not previous:
        parts.insert(0, f"[tools]\n{', '.join(tool['function']['name'] for tool in request.tools)}")
    calls = [(call.name, call.arguments) for call in reply.calls]
    said = _describe(reply.reasoning, reply.content, calls)
    return TurnText(without_keys("\n\n".join(parts)), without_keys(said), is_new_history)


def _describe_message(message: Message) -> str:
    calls = [(call["function"]["name"], call["function"]["arguments"]) for call in message.get("tool_calls", ())]
    return f"[{message['role']}]\n{_describe(message.get('reasoning_content', ''), message['content'], calls)}"


def _describe(reasoning: str, content: str, calls: Sequence[tuple[str, Any]]) -> str:
    lines = [content, *(f"[call] {name} {_as_text(arguments)}" for name, arguments in calls)]
    if reasoning:
        lines.insert(0, f"<think>\n{reasoning}\n</think>")
    return "\n".join(filter(None, lines))


def _as_text(arguments: Any) -> str:
    if isinstance(arguments, str):
        return arguments
    return json.dumps(arguments, ensure_ascii=False)
