"""Runs one attempt at a rollout: the gateway's session, the agent and the trial.

What goes in and what comes out is plain data that can be pickled. Nothing here reads or writes the run's records, so an
attempt can run on another machine. It writes only its trial folder, and the leases of its sandboxes.
"""

import asyncio
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from seatrial.agents.launch import connect_agent, install_agent, trainable_agent_class
from seatrial.agents.registry import runs_in_sandbox
from seatrial.config import Config
from seatrial.gateway.endpoints.session import new_session
from seatrial.gateway.replay import GivenTurns, OnTurn, RecordedTurns
from seatrial.gateway.routes import Route, route_for, start_gateway, verify_route
from seatrial.gateway.server import Gateway
from seatrial.gateway.session import RolloutSession, ServedModel
from seatrial.rollout.outcomes import TrialFacts
from seatrial.rollout.trials import run_trial
from seatrial.runs.folder import RunFolder
from seatrial.runs.records import TaskRef
from seatrial.runs.resuming.journal import JournalEntry
from seatrial.trainer.packing.tree import count_branches
from seatrial.trainer.turns import Turn


@dataclass(frozen=True)
class Rollout:
    """One run of the agent on one task. All its attempts share a seed, so a retry trains on the same samples."""

    name: str
    task: TaskRef
    temperature: float
    seed: int
    is_evaluation: bool = False
    oldest_version: int = 0
    """A recorded turn from older weights would be too stale to train on, and is sampled again."""
    prefix: tuple[Turn, ...] = ()
    """The turns whose replies the agent gets first. They are only context."""

    @property
    def group(self) -> str:
        return self.name.rpartition("-")[0]


@dataclass(frozen=True)
class Attempt:
    """All that is needed to run a rollout once."""

    rollout: Rollout
    name: str
    """The id of the episode, and the name of its trial folder."""
    recorded: tuple[JournalEntry, ...] = ()
    """The turns that the rollout has sampled before. Each is served again if its prompt comes up."""


@dataclass(frozen=True)
class AttemptResult:
    """What an attempt sampled, and the facts that decide its outcome."""

    facts: TrialFacts
    turns: tuple[Turn, ...]
    counts: dict[str, int]
    """How often each notable event happened, by the event's name."""
    seconds: float


async def connect_gateway(config: Config, model: ServedModel) -> tuple[Gateway, Route]:
    """Returns a running gateway, and its address for the agent. Raises a `SetupError` if that does not reach it."""
    in_sandbox = runs_in_sandbox(await asyncio.to_thread(trainable_agent_class, config))
    gateway = Gateway()
    await start_gateway(gateway, config)
    try:
        route = route_for(gateway, config, in_sandbox=in_sandbox)
        if config.agent.api_base and not in_sandbox:
            with gateway.opened(RolloutSession(model, config.rollout, temperature=1.0, seed=0)) as key:
                await verify_route(config.agent.api_base, gateway, key)
    except BaseException:
        await gateway.stop()
        raise
    return gateway, route


class AttemptRunner:
    """Runs attempts in this process, any number at once. Build one with `start`, and end it with `stop`."""

    def __init__(
        self,
        config: Config,
        folder: RunFolder,
        model: ServedModel,
        gateway: Gateway,
        route: Route,
        programs: Mapping[str, Path],
    ) -> None:
        self.model = model
        self.gateway = gateway
        self._config = config
        self._folder = folder
        self._route = route
        self._programs = programs

    @classmethod
    async def start(cls, config: Config, folder: RunFolder, model: ServedModel) -> Self:
        """Returns a runner whose agent is installed, and whose gateway is listening.

        Of `folder`, it uses only the trials and the leases. Sandboxes cannot see that folder.
        """
        await asyncio.to_thread(trainable_agent_class, config)  # An agent that is refused is not downloaded.
        programs = await install_agent(config)
        gateway, route = await connect_gateway(config, model)
        return cls(config, folder, model, gateway, route, programs)

    async def stop(self) -> None:
        await self.gateway.stop()

    async def run(self, attempt: Attempt, on_turn: OnTurn) -> AttemptResult:
        """Runs the attempt, and awaits `on_turn` for each newly sampled turn before the agent gets its reply.

        A failure of the trial is returned. An error in `on_turn` ends the trial, and is then raised.
        """
        began = time.monotonic()
        rollout = attempt.rollout
        errors: list[Exception] = []

        async def pass_on(entry: JournalEntry) -> None:
            if rollout.is_evaluation:  # Only an update needs the experts.
                entry = replace(entry, routing=())
            try:
                await on_turn(entry)
            except Exception as error:  # The gateway would only tell the agent.
                errors.append(error)
                raise

        recorded = RecordedTurns(attempt.recorded, pass_on, rollout.oldest_version)
        session = new_session(
            self.model,
            self._config.rollout,
            temperature=rollout.temperature,
            seed=rollout.seed,
            group=rollout.group,
            given=GivenTurns(rollout.prefix),
            recorded=recorded,
        )
        facts = await self.run_agent(session, rollout.task, attempt.name)
        if errors:
            raise errors[0]
        counts = {"branches": count_branches(session.turns), "summarizations": facts.summarizations}
        counts |= session.counts
        counts |= recorded.counts
        facts = replace(facts, prefix_turns=len(rollout.prefix))
        return AttemptResult(facts, session.turns, counts, round(time.monotonic() - began, 3))

    async def run_agent(self, session: RolloutSession, task: TaskRef, name: str) -> TrialFacts:
        """Runs the agent on a task with the given session, in the trial folder `name`."""
        with self.gateway.opened(session) as key, connect_agent(self._config, session, self._route.url, key) as agent:
            return await run_trial(
                self._config, self._folder, task, name, agent, session, self._route.forward, programs=self._programs
            )
