"""Asks an endpoint for one reply. It waits out rate limits and faults, and leaves out what the server refuses."""

import json
import logging
import math
import ssl
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import httpx
from pydantic import ValidationError
from tenacity import AsyncRetrying, RetryCallState, retry_if_exception, wait_random_exponential

from seatrial.base.errors import first_line, redacted
from seatrial.gateway.chat import ChatRequest, Message
from seatrial.gateway.dialects.bodies import parse_json
from seatrial.gateway.endpoints.addresses import Address
from seatrial.gateway.endpoints.completions import Completion, ServedBody, read_completion
from seatrial.gateway.endpoints.failures import EndpointFailure, words_of
from seatrial.gateway.replies import ParsedReply
from seatrial.gateway.templates.arranging import Demands, arrange

logger = logging.getLogger(__name__)

_MESSAGE_FIELDS = ("reasoning_content", "reasoning", "reasoning_details")
_REFUSABLE_FIELDS = ("seed", "top_p", "chat_template_kwargs", *_MESSAGE_FIELDS, "stop", "max_tokens", "temperature")
"""If an error names several, the first is left out first. `max_tokens` gives way to `max_completion_tokens`."""
_ROLES = "a later system message, or two messages of one role in a row"
_STRICT_ROLES = Demands(one_system=True, no_later_system=True, roles_alternate=True)
_CONNECT_SECONDS = 10
_LONGEST_WAIT_SECONDS = 120
_SHORTEST_KEY_IN_REPLY = 16
"""A shorter key, such as `password`, may be a word that the model wrote by chance."""


@dataclass(frozen=True)
class Patience:
    """How long a request may take, and how often it is tried."""

    seconds: float = 1200
    tries: int = 6
    tries_at_rate_limit: int = 15
    backoff_seconds: float = 1.0
    """The wait is random, up to this at first. That bound doubles with each try, up to a minute."""

    def is_spent(self, state: RetryCallState) -> bool:
        if _last_failure(state).is_rate_limit:
            return state.attempt_number >= self.tries_at_rate_limit
        return state.attempt_number >= self.tries or (state.seconds_since_start or 0) >= self.seconds

    def wait(self, state: RetryCallState) -> float:
        backoff = wait_random_exponential(self.backoff_seconds, max=60)(state)
        return backoff + min(_last_failure(state).retry_after, _LONGEST_WAIT_SECONDS)


@dataclass(frozen=True)
class Sampling:
    """How a reply is to be sampled."""

    temperature: float
    seed: int
    max_tokens: int


@dataclass
class Endpoint:
    """One model of one server. It holds no connection, so it can be sent to a worker."""

    address: Address
    model: str
    template_variables: dict[str, Any] = field(default_factory=dict)
    extra_body: dict[str, Any] = field(default_factory=dict)
    patience: Patience = Patience()
    listing: dict[str, Any] = field(default_factory=dict)
    """What the server's `/models` says of the model."""
    refused: set[str] = field(default_factory=set)
    """The fields that requests leave out, because the server has refused them."""
    outage: str | None = None
    """Why no rollout can get a reply at present."""
    has_tools: bool = True
    """False once the server has refused a request for its tools. That outage does not pass."""

    async def complete(self, request: ChatRequest, sampling: Sampling, patience: Patience | None = None) -> Completion:
        """Raises an `EndpointFailure`. The request's messages must be in OpenAI's form."""
        left_out = set(self.refused)
        limits_reply = True
        while True:
            body = self._body(request, sampling, left_out, limits_reply)
            try:
                served = await self._post(body, patience or self.patience)
            except EndpointFailure as failure:
                if failure.is_unparsed_call:
                    return Completion(ParsedReply("", unparsed_call=True), "stop")
                if failure.is_cut_short:
                    return Completion(ParsedReply(""), "length", sampled_tokens=sampling.max_tokens)
                if limits_reply and (failure.is_overflow or failure.is_reply_limit_too_high):
                    limits_reply = False  # The server's own limit is lower, and the prompt alone may still fit.
                    continue
                refused = _refused_part(failure, body)
                if refused is None or refused in left_out:
                    raise
                left_out.add(refused)
            else:
                self._note_refused(left_out)  # Only a reply shows that these were the trouble.
                return read_completion(served, request.stop, has_tools=bool(request.tools))

    def _body(self, request: ChatRequest, sampling: Sampling, left_out: set[str], limits_reply: bool) -> dict[str, Any]:
        messages = list(request.messages)
        if _ROLES in left_out:
            messages = arrange(messages, _STRICT_ROLES)
        body: dict[str, Any] = {
            "model": self.model,
            "messages": [_without(_with_null_content(message), left_out) for message in messages],
            "temperature": sampling.temperature,
            "top_p": 1,
            "seed": sampling.seed,
        }
        if limits_reply:
            body["max_completion_tokens" if "max_tokens" in left_out else "max_tokens"] = sampling.max_tokens
        optional = {"tools": request.tools, "stop": request.stop, "chat_template_kwargs": self.template_variables}
        body |= {name: value for name, value in optional.items() if value}
        return _without(body, left_out) | self.extra_body

    def _note_refused(self, left_out: set[str]) -> None:
        for name in sorted(left_out - self.refused):
            if name == "temperature":
                logger.warning("The endpoint refuses the temperature, so it samples at its own.")
            elif name == _ROLES:
                logger.info("The endpoint refuses %s, so such messages are joined.", name)
            elif name != "max_tokens":
                logger.info("The endpoint refuses `%s`, so requests leave it out.", name)
        self.refused |= left_out

    async def _post(self, body: dict[str, Any], patience: Patience) -> ServedBody:
        retrying = AsyncRetrying(
            retry=retry_if_exception(lambda error: isinstance(error, EndpointFailure) and error.may_pass),
            stop=patience.is_spent,
            wait=patience.wait,
            reraise=True,
        )
        served: ServedBody = await retrying(self._post_once, body, patience.seconds)
        return served

    async def _post_once(self, body: dict[str, Any], seconds: float) -> ServedBody:
        answer = await call(self.address, "/chat/completions", body, seconds)
        try:
            served = ServedBody.model_validate(answer)
        except ValidationError:
            raise EndpointFailure(200, "The answer is not a chat completion.") from None
        if served.choices[0].finish_reason in ("abort", "error"):
            raise EndpointFailure(502, "The server gave up in the middle of a reply.")
        return served


async def call(address: Address, route: str, body: dict[str, Any] | None, seconds: float) -> Any:
    """Posts `body`, or makes a GET without one. Returns the answer's JSON, or raises an `EndpointFailure`.

    A redirect is not followed, because the prompts would go to a server that the user did not name.
    """
    response = await _send(address, route, body, seconds)
    text = response.text
    for secret in address.secrets:
        if body and len(secret) >= _SHORTEST_KEY_IN_REPLY:
            text = text.replace(secret, "[secret]")
    try:
        answer = parse_json(text)
    except ValueError:
        answer = None
    status = response.status_code
    if response.is_success and isinstance(answer, dict) and answer.get("error") and not answer.get("choices"):
        status = _status_in(answer["error"])  # A proxy may have sent its 200 before the model failed.
    if httpx.codes.is_success(status):
        return answer
    words = words_of(answer or "")
    if not words and not text.lstrip().startswith("<"):
        words = text
    if response.is_redirect:
        words = "It redirects to another URL. Give that one."
    raise EndpointFailure(status, words or response.reason_phrase, address.secrets, _retry_after(response))


async def _send(address: Address, route: str, body: dict[str, Any] | None, seconds: float) -> httpx.Response:
    headers = {"Content-Type": "application/json"}
    if address.authorization:
        headers["Authorization"] = address.authorization
    timeout = httpx.Timeout(seconds, connect=_CONNECT_SECONDS)
    logging.getLogger("httpx").addFilter(_hide_secrets)
    try:
        async with httpx.AsyncClient(
            headers=headers, timeout=timeout, verify=_ssl_context(), trust_env=not address.is_loopback
        ) as client:
            if body is None:
                return await client.get(address.url(route))
            return await client.post(address.url(route), content=json.dumps(body))
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise EndpointFailure(0, first_line(error), address.secrets) from None


def _hide_secrets(record: logging.LogRecord) -> bool:
    """httpx logs the URL of each request, which a program that calls Seatrial may have turned on."""
    record.msg = redacted(record.getMessage())
    record.args = ()
    return True


@cache
def _ssl_context() -> ssl.SSLContext:
    return httpx.create_ssl_context()


def _status_in(error: Any) -> int:
    match error:
        case {"code": int(code)} if 400 <= code < 600:
            return code
    return 502


def _retry_after(response: httpx.Response) -> float:
    try:
        seconds = float(response.headers.get("retry-after", 0))
    except ValueError:  # It may be a date.
        return 0.0
    if math.isnan(seconds):
        return 0.0
    return max(seconds, 0.0)


def _last_failure(state: RetryCallState) -> EndpointFailure:
    assert state.outcome is not None
    failure = state.outcome.exception()
    assert isinstance(failure, EndpointFailure)
    return failure


def _refused_part(failure: EndpointFailure, body: dict[str, Any]) -> str | None:
    """Returns the part of the request that the server complains of, if a request can do without it."""
    if failure.is_overflow:
        return None
    if failure.refuses_roles:
        return _ROLES
    sent = set(body).union(*body["messages"])
    return next((name for name in _REFUSABLE_FIELDS if name in sent and failure.names(name)), None)


def _without(fields: dict[str, Any], names: Iterable[str]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if name not in names}


def _with_null_content(message: Message) -> Message:
    """Some servers refuse an empty text beside tool calls."""
    if message.get("tool_calls") and not message["content"]:
        return message | {"content": None}
    return message
