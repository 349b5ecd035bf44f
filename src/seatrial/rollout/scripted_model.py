"""A scripted stand-in for the model, which lets the checks run the real agent on a task before any GPU starts."""

from dataclasses import replace

from seatrial.config.sections import RolloutConfig
from seatrial.gateway.chat import Message
from seatrial.gateway.endpoints.model import EndpointModel
from seatrial.gateway.session import RolloutSession, ServedModel
from seatrial.rollout.trajectories.imitation import imitated_turns
from seatrial.rollout.trajectories.model_calls import ModelCall, implied_tools
from seatrial.trainer.protocols import SampleRequest
from seatrial.trainer.turns import Tokens, Turn

_ANY_PROMPT_BYTES = 1 << 22
END_OF_SCRIPT = "sampler"
"""The error cause with which a session without a scripted reply ends. It shows that the agent's first prompt fits."""


class _ScriptedSampler:
    """A sampler that answers every request with the given tokens, or fails if it was given none."""

    def __init__(self, tokens: Tokens | None) -> None:
        self._tokens = tokens

    async def sample(self, request: SampleRequest) -> Turn:
        if self._tokens is None:
            raise RuntimeError("This trial only measures the first prompt.")
        return Turn(request.prompt, self._tokens, (0.0,) * len(self._tokens), "stop", 0)


def scripted_session(model: ServedModel, settings: RolloutConfig, reply: Message | None) -> RolloutSession:
    """Returns a gateway session of one turn, in which the model writes `reply`.

    If `reply` is None, the session fails at the first request, with the cause `END_OF_SCRIPT`. This function raises a
    `TemplateError` if the gateway cannot parse the reply in the form that the model's chat template gives it.
    """
    tokens = None
    if reply is not None:
        call = ModelCall([{"role": "user", "content": "?"}], None, reply)
        if "tool_calls" in reply:
            call = replace(call, tools=implied_tools([call]))
        tokens = imitated_turns([call], model)[0].sampled
    one_turn = settings.model_copy(update={"max_turns": 1})
    scripted_model = replace(model, sampler=_ScriptedSampler(tokens))
    if isinstance(model, EndpointModel):  # Its plain tokenizer counts bytes, and so cannot tell whether a prompt fits.
        scripted_model = replace(scripted_model, context_tokens=_ANY_PROMPT_BYTES)
    return RolloutSession(scripted_model, one_turn, temperature=1.0, seed=0)
