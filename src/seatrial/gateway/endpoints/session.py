"""The gateway's side of a rollout whose replies come from an endpoint. It enforces the same limits as any other."""

import asyncio
import hashlib
import json
import math
from dataclasses import dataclass
from typing import Any, NoReturn, override

from seatrial.config.sections import RolloutConfig
from seatrial.gateway.chat import AlignedText, ChatRequest
from seatrial.gateway.endpoints.client import Sampling
from seatrial.gateway.endpoints.completions import Completion
from seatrial.gateway.endpoints.connecting import find_outage
from seatrial.gateway.endpoints.failures import EndpointFailure
from seatrial.gateway.endpoints.history import ServerHistory, turn_text
from seatrial.gateway.endpoints.model import EndpointModel
from seatrial.gateway.recording import Exchange
from seatrial.gateway.refusals import ContextFull, RequestRefused
from seatrial.gateway.session import PendingReply, RolloutSession, ServedModel
from seatrial.trainer.turns import TextTurn
from seatrial.trainer.turns.token_tree import shared_length

_CHARACTERS_PER_TOKEN = 4
"""For the counts that a server does not give."""
_MAX_WASTED_REQUESTS = 10
"""How many requests may repeat an answered one, or overflow the context, before the agent is stopped."""
_REFUSAL_SECONDS = 30
"""A stream opens this late at the most. Agents act on a full context only if the HTTP status tells them of it."""


def new_session(model: ServedModel, settings: RolloutConfig, **options: Any) -> RolloutSession:
    """Returns a session of the kind that the model needs. `options` are those of `RolloutSession`."""
    if isinstance(model, EndpointModel):
        return EndpointSession(model, settings, **options)
    return RolloutSession(model, settings, **options)


@dataclass(frozen=True)
class TextExchange(Exchange):
    """An exchange without token ids."""

    number: int

    @property
    @override
    def reasoning_length(self) -> int:
        return min(_estimate(self.reply.reasoning), self.turn.sampled_length)

    @override
    def call_id(self, index: int) -> str:
        return hashlib.sha256(repr((self.number, index)).encode()).hexdigest()[:9]


class EndpointSession(RolloutSession):
    """Forwards each request of one rollout to the endpoint. The agent never sees the endpoint's URL or its key."""

    def __init__(self, model: EndpointModel, settings: RolloutConfig, **options: Any) -> None:
        super().__init__(model, settings, **options)
        self._endpoint = model.endpoint
        self._history = ServerHistory()
        self._exchanges: list[Exchange] = []
        self._answers: dict[bytes, asyncio.Task[Exchange]] = {}
        """The task that gets each turn, by a digest of its request."""
        self._wasted_requests = 0

    @property
    @override
    def exchanges(self) -> list[Exchange]:
        return self._exchanges

    @override
    def close(self) -> None:
        super().close()
        for task in self._answers.values():
            task.cancel()

    @override
    async def count_tokens(self, request: ChatRequest) -> int:
        return _estimate_prompt(request)

    @override
    async def submit(self, request: ChatRequest) -> PendingReply:
        self.last_request = request
        pending = PendingReply(_estimate_prompt(request), self._find_or_start_answer(request))
        if not await pending.is_ready(_REFUSAL_SECONDS):
            return pending
        exchange = await pending.exchange()
        return PendingReply(exchange.turn.prompt_length, pending.task)

    def _find_or_start_answer(self, request: ChatRequest) -> asyncio.Task[Exchange]:
        digest = hashlib.sha256(json.dumps([request.messages, request.tools, request.stop]).encode()).digest()
        task = self._answers.get(digest)
        if task is None and len(self._answers) >= self.max_turns:
            self.end("max_turns")
        if task and task.done():
            self._wasted_requests += 1
        if self._wasted_requests > _MAX_WASTED_REQUESTS:
            self.end(self.limit or "max_turns")
        if self.over.is_set():
            raise RequestRefused(400, "rollout_over", "This rollout has used up its turns or its time.")
        if task is None:
            task = asyncio.create_task(self._forward(request, digest))
            self._answers[digest] = task
        return task

    async def _forward(self, request: ChatRequest, digest: bytes) -> Exchange:
        """Only the server can count a prompt's tokens, so `rollout.max_context` is enforced on its reply."""
        context_tokens = self.model.context_tokens
        messages = [self._history.for_server(message) for message in request.messages]
        stop = tuple(dict.fromkeys([*self.settings.stop, *request.stop]))
        sampling = Sampling(self._temperature, self._seeds.getrandbits(31), self.settings.max_tokens)
        with self._clock.paused():
            try:
                completion = await self._endpoint.complete(ChatRequest(messages, request.tools, stop), sampling)
            except EndpointFailure as failure:
                if failure.is_overflow:
                    refusal = ContextFull(max(_estimate_prompt(request), context_tokens + 1), context_tokens)
                    self._refuse_overflow(digest, refusal, f"The endpoint refuses the first prompt. {failure}")
                await self._refuse_failure(failure)
        prompt_tokens = completion.prompt_tokens or _estimate_prompt(request)
        if prompt_tokens >= context_tokens:
            refusal = ContextFull(prompt_tokens, context_tokens)
            self._refuse_overflow(digest, refusal, str(refusal))
        if not self.over.is_set():
            self.limit = None  # The agent may have shortened a history that did not fit.
        return self._add_exchange(request, completion, prompt_tokens)

    def _refuse_overflow(self, digest: bytes, refusal: ContextFull, detail: str) -> NoReturn:
        """A prompt that does not fit takes no turn. It is the policy's limit, unless it is the first prompt."""
        del self._answers[digest]
        self._wasted_requests += 1
        if not self._answers:
            self.fail("prompt_too_long", detail)
        elif not self.over.is_set():
            self.limit = "context"
        raise refusal

    async def _refuse_failure(self, failure: EndpointFailure) -> NoReturn:
        """Errors the rollout. If every rollout would fail alike, it notes an outage, and no attempt is spent."""
        endpoint = self._endpoint
        if failure.refuses_tools:
            endpoint.outage = (
                f"--endpoint: {endpoint.address.shown} refuses the agent's tools: {failure} "
                "Turn on the server's tool calls, or choose an agent that needs none, such as terminus-2."
            )
            endpoint.has_tools = False
        if endpoint.has_tools:
            endpoint.outage = await find_outage(endpoint)
        self.fail("endpoint", endpoint.outage or str(failure))
        raise RequestRefused(503, "endpoint_failed", "The endpoint failed.") from None

    def _add_exchange(self, request: ChatRequest, completion: Completion, prompt_tokens: int) -> Exchange:
        previous = []
        if self._exchanges:
            previous = self._exchanges[-1].messages
        kept = shared_length(previous, request.messages)
        messages = [*previous[:kept], *request.messages[kept:]]  # Each message is held once.
        text = turn_text(previous, request, completion.reply)
        sampled_tokens = completion.sampled_tokens or _estimate(text.reply)
        turn = TextTurn(text, prompt_tokens, sampled_tokens, completion.finish_reason)
        exchange = TextExchange(
            turn,
            AlignedText("", [0], [0]),
            completion.reply,
            request.tools,
            range(len(messages)),
            messages,
            number=len(self._exchanges),
        )
        self._exchanges.append(exchange)
        self._history.add(completion, [exchange.call_id(index) for index in range(len(completion.reply.calls))])
        self.counts["unparsed_tool_calls"] += completion.reply.unparsed_call
        self.counts["estimated_usage"] += not completion.prompt_tokens
        return exchange


def _estimate_prompt(request: ChatRequest) -> int:
    texts = [str(value) for message in request.messages for value in message.values()]
    if request.tools:
        texts.append(json.dumps(request.tools))
    return _estimate(" ".join(texts))


def _estimate(text: str) -> int:
    return math.ceil(len(text) / _CHARACTERS_PER_TOKEN)
