"""Lets a worker's gateway use the driver's sampler. Of each prompt, only what the last one lacked is sent."""

from dataclasses import replace
from typing import Any

from seatrial.cluster.jobs import CallBack
from seatrial.trainer.protocols import Sampler, SampleRequest
from seatrial.trainer.turns import Turn
from seatrial.trainer.turns.token_tree import TokenArray, shared_length, token_array

type _Reply = tuple[Any, ...]
"""The arguments of a `Turn` that follow its prompt."""


class DriversSampler:
    """The sampler of one attempt on a worker."""

    def __init__(self, call_back: CallBack) -> None:
        self._call_back = call_back
        self._last_prompt = token_array()

    async def sample(self, request: SampleRequest) -> Turn:
        prompt = token_array(request.prompt)
        shared = shared_length(self._last_prompt, prompt)
        self._last_prompt = prompt
        reply = await self._call_back("sample", replace(request, prompt=()), shared, prompt[shared:])
        return Turn(prompt, *reply)


class SampleServer:
    """The driver's side of one `DriversSampler`. Requests arrive in the order in which they were made."""

    def __init__(self, sampler: Sampler) -> None:
        self._sampler = sampler
        self._last_prompt = token_array()

    async def sample(self, request: SampleRequest, shared: int, rest: TokenArray) -> _Reply:
        self._last_prompt[shared:] = rest
        prompt = self._last_prompt[:]  # An array is copied in one go, where a tuple needs an object for each token.
        turn = await self._sampler.sample(replace(request, prompt=prompt))
        return turn.sampled, turn.logprobs, turn.finish_reason, turn.version, turn.trained, turn.routing
