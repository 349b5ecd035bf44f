"""Runs a task without the model: with Harbor's `nop` agent, which does nothing, or `oracle`, the task's solution."""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import Any, Literal

from harbor.environments.base import BaseEnvironment
from harbor.models.trial.config import AgentConfig
from harbor.trial.trial import Trial

from seatrial.agents.terminal import Terminal
from seatrial.config import Config
from seatrial.data.localization.answers import is_arctic_export
from seatrial.rollout.harbor_patches import wrap_agent_run
from seatrial.rollout.outcomes import classify
from seatrial.rollout.trials import run_trial
from seatrial.rollout.workbench import Check, Workbench
from seatrial.runs.records import Outcome, TaskRef
from seatrial.runs.store import RunStore

type ReferenceAgent = Literal["nop", "oracle"]


def has_oracle(task: TaskRef) -> bool:
    """Whether the task has a reference solution. An Arctic task has none on disk, but gets one when it is prepared."""
    folder = Path(task.path)
    solutions = [*folder.glob("solution/solve.*"), *folder.glob("steps/*/solution/solve.*")]
    return bool(solutions) or is_arctic_export(folder)


async def reference_trial(
    config: Config,
    store: RunStore,
    task: TaskRef,
    name: str,
    agent: ReferenceAgent,
    *,
    customize: Callable[[Trial], None] | None = None,
    verifier_seconds: float | None = None,
) -> Outcome:
    """Runs `nop` or `oracle` on the task, in the trial folder `name`, with up to `rollout.attempts` attempts.

    A verifier that fails always gives an errored outcome here, whatever `rollout.on_verifier_error` says.
    `customize` is called on each attempt's trial before it runs. `verifier_seconds` shortens the verifier's time-out.
    """
    strict = config.rollout.model_copy(update={"on_verifier_error": "error"})
    for _ in range(strict.attempts):
        facts = await run_trial(
            config, store, task, name, AgentConfig(name=agent), customize=customize, verifier_seconds=verifier_seconds
        )
        outcome = classify(facts, strict, config.data.reward_key)
        if not outcome.retryable or outcome.cause == "sandbox_build":
            break
    return outcome


def give_command(trial: Trial, command: str, seconds: int) -> None:
    """Makes a trial's `nop` agent run one command, just as a policy's is run. It gives that command at every step."""

    async def run(environment: BaseEnvironment, **_: Any) -> None:
        await Terminal(environment, seconds).run(command)

    wrap_agent_run(trial, lambda _: run)


async def _run_reference_agent(agent: ReferenceAgent, workbench: Workbench, task: TaskRef, name: str) -> Outcome:
    return await reference_trial(workbench.config, workbench.store, task, name, agent)


class VerifierChecks:
    """Finds out, once for each task, whether its verifier works without the policy's changes.

    A working verifier is recorded in the run folder. A broken one is remembered only in memory, because the user may
    repair it before resuming the run.
    """

    def __init__(
        self, store: RunStore, run_check: Callable[[Check[Outcome], TaskRef, str], Awaitable[Outcome]]
    ) -> None:
        self._store = store
        self._run_check = run_check
        self._locks: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._broken: set[str] = set()

    async def works(self, task: TaskRef) -> bool | Outcome:
        """Returns whether the verifier gives a reward to `nop` or to `oracle`.

        If a sandbox fault leaves the answer unknown, this returns the errored outcome of that trial instead.
        """
        async with self._locks[task.digest]:
            if task.digest in self._broken:
                return False
            if self._store.has_working_verifier(task):
                return True
            agents: list[ReferenceAgent] = ["nop"]
            if has_oracle(task):
                # A working verifier may still crash after `nop`, because it reads a file that any solution writes.
                agents.append("oracle")
            for agent in agents:
                name = f"check-verifier-{task.digest[:12]}-{agent}"
                outcome = await self._run_check(partial(_run_reference_agent, agent), task, name)
                if outcome.reward is not None:
                    await asyncio.to_thread(self._store.record_working_verifier, task)
                    return True
                if outcome.retryable:
                    return outcome
            self._broken.add(task.digest)
            return False
