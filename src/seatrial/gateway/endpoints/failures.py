"""Reads what went wrong from an endpoint's answer. Servers agree on few codes, so this goes by their words too."""

import re
from collections.abc import Iterable
from typing import Any

_MESSAGE_CHARS = 500
_SHORT_SECRET = 8
_OVERFLOW = re.compile(
    r"context_length_exceeded|maximum context length|context (length|limit|window)|available context size"
    r"|max context size|maximum model length|(prompt|input) is too long|maximum number of tokens allowed"
    r"|`inputs` (tokens|must have less)|reduce the length|max_tokens must be at least 1",
    re.IGNORECASE,
)
_REPLY_LIMIT_TOO_HIGH = re.compile(
    r"max_(completion_|new_)?tokens\W* (is too large|must be (less|at most|<=))|max_tokens: \d+ >", re.IGNORECASE
)
_UNPARSED_CALL = re.compile(r"tool_use_failed|Failed to parse input at pos|error parsing tool call")
_CUT_SHORT = re.compile(r"Could not finish the message because max_tokens")
_ROLES = re.compile(r"roles? must alternate|system (message|role)s? .*(beginning|first|not supported)", re.IGNORECASE)
_NO_TOOLS = re.compile(
    r"enable-auto-tool-choice|requires --jinja|not support (tool|function)|tools? .{0,20}not supported", re.IGNORECASE
)


class EndpointFailure(Exception):
    """A request got no reply. `status` is 0 if nothing answered.

    The message hides the `secrets`. `words` does not, because a key such as `token` may be a word that matters.
    """

    def __init__(self, status: int, words: str, secrets: Iterable[str] = (), retry_after: float = 0.0) -> None:
        self.status = status
        self.words = " ".join(words.split())
        self.retry_after = retry_after
        message = " ".join(_hide(words, secrets).split())[:_MESSAGE_CHARS]
        if status:
            message = f"HTTP {status}: {message}"
        super().__init__(message.rstrip(".: ") + ".")

    @property
    def is_bad_request(self) -> bool:
        return self.status in (400, 413, 422)

    @property
    def is_bad_key(self) -> bool:
        return self.status in (401, 403)

    @property
    def is_rate_limit(self) -> bool:
        """An account without credit gets the same status, and waiting does not help it."""
        return self.status == 429 and "insufficient_quota" not in self.words

    @property
    def is_overflow(self) -> bool:
        """Whether the prompt, with the longest reply that was asked for, does not fit."""
        return self.status == 413 or (self.is_bad_request and bool(_OVERFLOW.search(self.words)))

    @property
    def is_reply_limit_too_high(self) -> bool:
        return self.is_bad_request and bool(_REPLY_LIMIT_TOO_HIGH.search(self.words))

    @property
    def is_unparsed_call(self) -> bool:
        """Whether the model replied, and the server could not parse its tool call. That is the model's failure."""
        return bool(_UNPARSED_CALL.search(self.words))

    @property
    def is_cut_short(self) -> bool:
        return bool(_CUT_SHORT.search(self.words))

    @property
    def refuses_roles(self) -> bool:
        return bool(_ROLES.search(self.words))

    @property
    def refuses_tools(self) -> bool:
        return bool(_NO_TOOLS.search(self.words))

    @property
    def may_pass(self) -> bool:
        """Whether the same request may get a reply later. llama.cpp answers some bad requests with 500."""
        if self.is_unparsed_call or self.refuses_roles or self.refuses_tools:
            return False
        return self.is_rate_limit or self.status in (0, 408, 409) or self.status >= 500

    def names(self, field: str) -> bool:
        """Whether the server refuses the request, and names this field."""
        return self.is_bad_request and bool(re.search(rf"\b{field}\b", self.words))


def _hide(text: str, secrets: Iterable[str]) -> str:
    """A short secret is hidden only where it stands as a word."""
    for secret in sorted(secrets, key=len, reverse=True):
        pattern = re.escape(secret)
        if len(secret) < _SHORT_SECRET:
            pattern = rf"(?<!\w){pattern}(?!\w)"
        text = re.sub(pattern, "[secret]", text)
    return text


def words_of(body: Any) -> str:
    """Returns the message and the codes in an error's JSON. It leaves out any copy of the request."""
    if isinstance(body, list):
        return " ".join(map(words_of, body))
    if not isinstance(body, dict):
        return str(body)
    names = ("error", "detail", "message", "msg", "loc", "param", "code")
    return " ".join(words_of(body[name]) for name in names if body.get(name) and not isinstance(body[name], int))
