"""The gateway's side of one rollout: it samples turns, enforces the run's limits, and records what was sampled."""

import asyncio
import random
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from seatrial.base.errors import first_line
from seatrial.config.sections import RolloutConfig
from seatrial.gateway.chat import Chat, ChatRequest, TemplateError
from seatrial.gateway.prompts import PromptBuilder, RenderedPrompt
from seatrial.gateway.recording import Exchange, Recording, StoredConversations
from seatrial.gateway.refusals import ContextFull, RequestRefused
from seatrial.gateway.replay import GivenTurns, RecordedTurns
from seatrial.gateway.replies import ParsedReply, ReplyParser
from seatrial.runs.records import Limit
from seatrial.trainer.protocols import Sampler, SampleRequest
from seatrial.trainer.turns import Turn
from seatrial.trainer.turns.token_tree import TokenPath

_MAX_REPEATS = 10
"""How often an answered request may be repeated. No client retries this often, so the agent is going in circles."""
_SIDE_CALL_REPLY = "Untitled"


@dataclass(frozen=True)
class ServedModel:
    """The model that the gateway serves. All the sessions of a run share it."""

    chat: Chat
    parser: ReplyParser
    sampler: Sampler
    context_tokens: int


@dataclass(frozen=True)
class PendingReply:
    """A request that the session has accepted. `task` ends when the reply is sampled."""

    prompt_tokens: int
    task: asyncio.Future[Exchange]
    is_side_call: bool = False

    async def is_ready(self, seconds: float | None = None) -> bool:
        """Waits for the reply, for at most `seconds`. If the client leaves, the sample goes on for its retry."""
        await asyncio.wait([self.task], timeout=seconds)
        return self.task.done()

    async def exchange(self) -> Exchange:
        """Waits for the reply and returns it, or raises a `RequestRefused`."""
        await self.is_ready()
        if self.task.cancelled():
            raise _rollout_over()
        return self.task.result()


class _AgentClock:
    """A clock that stands still while at least one of the agent's turns is being sampled."""

    def __init__(self) -> None:
        self._open_samples = 0
        self._paused_at = 0.0
        self._paused_seconds = 0.0

    def now(self) -> float:
        if self._open_samples:
            return self._paused_at - self._paused_seconds
        return time.monotonic() - self._paused_seconds

    @contextmanager
    def paused(self) -> Iterator[None]:
        if not self._open_samples:
            self._paused_at = time.monotonic()
        self._open_samples += 1
        try:
            yield
        finally:
            self._open_samples -= 1
            if not self._open_samples:
                self._paused_seconds += time.monotonic() - self._paused_at


class RolloutSession:
    """Answers the chat requests of one rollout, and keeps its turns."""

    def __init__(
        self,
        model: ServedModel,
        settings: RolloutConfig,
        *,
        temperature: float,
        seed: int,
        group: str = "",
        given: GivenTurns | None = None,
        recorded: RecordedTurns | None = None,
    ) -> None:
        """A request is answered from `given`, or else from `recorded`, or else by the sampler."""
        self.model = model
        self.settings = settings
        self.max_turns = settings.max_turns
        """A replay lowers this. `settings` stay as they were, because an agent may put them in its prompt."""
        self.counts: Counter[str] = Counter()
        """How often each notable event happened, by the event's name."""
        self.limit: Limit | None = None
        """The limit that the rollout has hit, if any."""
        self.fault: tuple[str, str] | None = None
        """The cause and the detail of a failure that is not the agent's, if any."""
        self.over = asyncio.Event()
        """Set when the agent must stop."""
        self.stored = StoredConversations()
        """What the agent may refer to by `previous_response_id`."""
        self.last_request: ChatRequest | None = None
        """What the agent last asked the model, even if that was refused."""
        self._temperature = temperature
        self._group = group
        self._given = given or GivenTurns()
        self._recorded = recorded
        self._seeds = random.Random(seed)
        """Each turn takes the next seed, even one that is not sampled. So a turn's seed depends on its index alone."""
        self._clock = _AgentClock()
        self._recording = Recording(model.chat)
        self._builder = PromptBuilder(model.chat, model.parser, self._recording)
        self._building = asyncio.Lock()
        """One rollout builds one prompt at a time, so that it cannot take all the threads from the others."""
        self._samples: dict[tuple[TokenPath, tuple[str, ...]], asyncio.Task[Exchange]] = {}
        """The task that samples each turn, by the turn's prompt and stop strings."""
        self._repeats: Counter[asyncio.Task[Exchange]] = Counter()

    @property
    def exchanges(self) -> list[Exchange]:
        return self._recording.exchanges

    @property
    def turns(self) -> tuple[Turn, ...]:
        return tuple(exchange.turn for exchange in self.exchanges)

    def clock(self) -> float:
        """Returns the agent's own time, in seconds. It stands still while the agent waits for the sampler."""
        return self._clock.now()

    def end(self, limit: Limit) -> None:
        """Ends the rollout for hitting a limit, unless it has ended already."""
        if not self.over.is_set():
            self.limit = limit
            self.over.set()

    def fail(self, cause: str, detail: str) -> None:
        """Ends the rollout for a failure that is not the agent's. The first failure is the one that is kept."""
        self.fault = self.fault or (cause, detail)
        self.over.set()

    def close(self) -> None:
        """Ends the rollout and cancels unfinished samples. A turn that the agent never got is not part of it."""
        self.over.set()
        for task in self._samples.values():
            task.cancel()

    async def complete(self, request: ChatRequest) -> Exchange:
        """Samples a reply, or raises a `RequestRefused`."""
        pending = await self.submit(request)
        return await pending.exchange()

    async def submit(self, request: ChatRequest) -> PendingReply:
        """Starts to sample a reply, or raises a `RequestRefused`. A repeated request gets the same turn."""
        self.last_request = request
        prompt = await self._build_prompt(request)
        self._check_length(prompt)
        return PendingReply(len(prompt.tokens), self._find_or_start_sample(request, prompt))

    def answer_side_call(self) -> PendingReply:
        """Answers a call that is no part of the task, such as one for a title, with a fixed text.

        The model never sees the call. So a policy that holds the key cannot use it to sample outside its limits, or to
        sample what is not trained on.
        """
        self.counts["side_calls"] += 1
        chat = self.model.chat
        turn = Turn((), chat.encode(_SIDE_CALL_REPLY, at_start=True), None, "stop", 0, trained=False)
        answered: asyncio.Future[Exchange] = asyncio.Future()
        answered.set_result(Recording(chat).add(ChatRequest([]), turn, ParsedReply(_SIDE_CALL_REPLY)))
        return PendingReply(0, answered, is_side_call=True)

    async def count_tokens(self, request: ChatRequest) -> int:
        """Returns the length that the request's prompt would have now, even if that is past the context."""
        prompt = await self._build_prompt(request)
        return len(prompt.tokens)

    async def _build_prompt(self, request: ChatRequest) -> RenderedPrompt:
        if request.tools and not self.model.parser.can_call_tools:
            message = f"The agent offers tools, and the model has no calls. {self.model.parser.why_no_calls}"
            raise RequestRefused(400, "invalid_messages", message)
        try:
            async with self._building:
                return await asyncio.to_thread(self._builder.build, request)
        except TemplateError as error:
            raise RequestRefused(400, "invalid_messages", str(error)) from error

    def _check_length(self, prompt: RenderedPrompt) -> None:
        if len(prompt.tokens) < self.model.context_tokens:
            return
        refusal = ContextFull(len(prompt.tokens), self.model.context_tokens)
        if not self._samples:
            self.fail("prompt_too_long", str(refusal))
        elif not self.over.is_set():
            self.limit = "context"  # This is cleared if the agent shortens its history and goes on.
        raise refusal

    def _find_or_start_sample(self, request: ChatRequest, prompt: RenderedPrompt) -> asyncio.Task[Exchange]:
        stop = (*self.settings.stop, *request.stop, *self.model.chat.stop_strings)
        path = self._builder.store(prompt)
        key = (path, stop)
        task = self._samples.get(key)
        if task is None:
            out_of_turns = len(self._samples) >= self.max_turns
        else:
            self._repeats[task] += task.done()  # A retry that waits for a slow sampler is not the agent's fault.
            out_of_turns = self._repeats[task] > _MAX_REPEATS
        if out_of_turns:
            self.end("max_turns")
        if self.over.is_set():
            raise _rollout_over()
        self.limit = None
        if task is None:
            task = asyncio.create_task(self._answer(request, prompt.text, path, self._sample_request(path, stop)))
            self._samples[key] = task
        return task

    def _sample_request(self, prompt: TokenPath, stop: tuple[str, ...]) -> SampleRequest:
        return SampleRequest(
            tuple(prompt),
            max_tokens=min(self.settings.max_tokens, self.model.context_tokens - len(prompt)),
            temperature=self._temperature,
            seed=self._seeds.getrandbits(63),
            stop_tokens=self.model.chat.stop_tokens,
            stop_strings=stop,
            group=self._group,
            routing_start=prompt.routed_length(),
        )

    async def _answer(
        self, request: ChatRequest, prompt_text: str, prompt: TokenPath, sample_request: SampleRequest
    ) -> Exchange:
        turn = self._given.take(prompt)
        if turn is None and self._recorded:
            turn = self._recorded.take(prompt, sample_request)
        if turn is None:
            with self._clock.paused():
                turn = await self._sample(sample_request)
                await self._record(prompt, sample_request, turn)
        reply = self.model.parser.read(
            turn.sampled,
            prompt_text,
            request.tools,
            stop_strings=sample_request.stop_strings,
            cut_short=turn.finish_reason == "length",
        )
        self.counts["unparsed_tool_calls"] += reply.unparsed_call
        return self._recording.add(request, turn, reply)

    async def _sample(self, request: SampleRequest) -> Turn:
        try:
            return await self.model.sampler.sample(request)
        except Exception as error:
            self.fail("sampler", first_line(error))
            raise RequestRefused(503, "sampler_failed", "The sampler failed.") from error

    async def _record(self, prompt: TokenPath, request: SampleRequest, turn: Turn) -> None:
        if self._recorded is None:
            return
        try:
            await self._recorded.record(prompt, request, turn)
        except Exception as error:
            self.fail("gateway", first_line(error))
            raise RequestRefused(500, "gateway_failed", "The turn could not be recorded.") from error


def _rollout_over() -> RequestRefused:
    return RequestRefused(400, "rollout_over", "This rollout has used up its turns or its time.")
