"""The base class of Seatrial's own agents, and the connection through which any agent reaches the model."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import cache
from importlib.metadata import version
from typing import Any, ClassVar, override

from harbor.agents.base import BaseAgent
from harbor.agents.capabilities import AgentCapabilities
from harbor.environments.base import BaseEnvironment
from pydantic import ValidationError

from seatrial.agents.task_tools.mcp_servers import connect_mcp_servers
from seatrial.agents.task_tools.skills import describe_skills
from seatrial.base.errors import SetupError, did_you_mean
from seatrial.base.settings import Settings
from seatrial.config.explain import explain
from seatrial.data.localization.answers import Locations
from seatrial.gateway.chat import Message
from seatrial.gateway.server import MODEL_ALIAS
from seatrial.gateway.session import RolloutSession

LITELLM_MODEL = f"hosted_vllm/{MODEL_ALIAS}"
"""The model name that makes litellm treat the gateway as a vLLM server."""

REQUEST_TIMEOUT_SECONDS = 86_400
"""The time-out of an agent's requests to the gateway, chosen so that it never fires.

A request may wait for a busy sampler for any length of time, and Seatrial enforces the rollout's time limit itself.
"""

WITH_TASK_TOOLS = AgentCapabilities(skills=True, mcp_servers=True)
"""The `capabilities` of an agent that shows the model a task's skills and MCP servers, as `with_task_tools` does."""


@dataclass(frozen=True)
class AgentConnection:
    """What an agent is given for one rollout: access to the gateway, and the settings that apply to every agent."""

    url: str
    """The gateway's OpenAI-compatible base URL."""
    key: str = field(repr=False)
    """The API key, which is valid for this rollout only."""
    session: RolloutSession
    """The gateway's record of this rollout. An agent calls `session.end` to report that it stopped at a limit."""
    command_seconds: int
    """The time limit of each command in the sandbox."""
    summarize: bool
    """Whether the agent may summarize its history when the context fills up."""
    sandbox_type: str = "local"
    """The config's `sandbox.type`."""


class BuiltInAgent[S: Settings](BaseAgent):
    """A Harbor agent of Seatrial's own, which is given its connection to the gateway as an object.

    A subclass sets `settings_model` and implements `name` and `run`. The config's `agent.kwargs` are validated with
    that model, and are then available as `self.settings`.
    """

    settings_model: ClassVar[type[Settings]]

    def __init__(self, connection: AgentConnection, settings: Mapping[str, Any], **harbor_arguments: Any) -> None:
        # To parse a model's name, Harbor imports litellm, which takes ten seconds.
        harbor_arguments["skip_model_parsing"] = True
        super().__init__(**harbor_arguments)
        self.connection = connection
        try:
            parsed: Any = self.settings_model.model_validate(settings)
        except ValidationError as error:
            raise SetupError(*explain(error, "agent.kwargs.", self.settings_model.model_fields)) from None
        self.settings: S = parsed

    def check(self) -> None:
        """Raises an exception if a rollout could not start with these settings. Preflight calls this once."""

    def localization_reply(self, locations: Locations) -> Message | None:
        """Returns the message that the model must write in this agent to submit `locations` as its answer.

        The first-task check plays this message to prove that a right answer earns the reward. An agent that has no
        such message returns None.
        """
        return None

    @property
    def needs_tools(self) -> bool:
        """Whether the agent works only with a model whose chat template supports tool calls."""
        return False


class HostAgent[S: Settings](BuiltInAgent[S]):
    """An agent that runs in the driver process and sends its commands to the sandbox."""

    async def with_task_tools(self, instruction: str, environment: BaseEnvironment) -> str:
        """Returns the instruction, followed by what the model must know of the task's MCP servers and skills."""
        return await add_task_tools(self, instruction, environment)

    @override
    def version(self) -> str:
        return _seatrial_version()

    @override
    async def setup(self, environment: BaseEnvironment) -> None:
        """Does nothing, because a host agent installs nothing in the sandbox."""


async def add_task_tools(agent: BaseAgent, instruction: str, environment: BaseEnvironment) -> str:
    """Adds the task's MCP servers and skills to the instruction, for an agent whose model has a terminal."""
    additions = []
    if agent.mcp_servers:
        additions.append(await connect_mcp_servers(environment, agent.mcp_servers))
    if agent.skills_dir:
        additions.append(await describe_skills(environment, agent.skills_dir))
    for text in filter(None, additions):
        instruction = f"{instruction.rstrip()}\n\n{text}"
    return instruction


def reject_unknown_settings(section: str, given: Mapping[str, Any], known: Collection[str]) -> None:
    """Raises a `SetupError` that lists the names in `agent.kwargs.<section>` that are not among `known`.

    The agents' libraries silently ignore unknown settings, which would hide a typing mistake.
    """
    problems = [
        f"agent.kwargs.{section}.{name}: no such setting.{did_you_mean(name, known)}"
        for name in given
        if name not in known
    ]
    if problems:
        raise SetupError(*problems)


@cache
def _seatrial_version() -> str:
    """Each trial asks for this twice, and looking it up takes milliseconds."""
    return version("seatrial")
