"""Runs one Harbor trial, and collects the facts from which `outcomes.classify` decides its outcome."""

import asyncio
import json
import shutil
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from harbor.agents.installed.base import NonZeroAgentExitCodeError
from harbor.environments.base import BaseEnvironment
from harbor.models.task.task import Task
from harbor.models.trial.config import AgentConfig, TaskConfig, TrialConfig, VerifierConfig
from harbor.models.trial.error_policy import ErrorPolicyOverride
from harbor.models.trial.result import StepResult, TrialResult
from harbor.trial.trial import Trial
from harbor.verifier.base import BaseVerifier

from seatrial.base.errors import first_line
from seatrial.base.paths import diagnose_full_disk
from seatrial.config import Config
from seatrial.data.harbor_tasks.reward_files import read_verifiers_rewards
from seatrial.data.localization.prepared import prepared_task
from seatrial.data.task_folders import refuse_huge_text
from seatrial.fix_tasks.prepared import prepared_fix_task
from seatrial.gateway.server import without_keys
from seatrial.gateway.session import RolloutSession
from seatrial.rollout.harbor_patches import (
    AgentRun,
    before_each_verifier,
    capture_exceptions,
    capture_full_disk_log_errors,
    delete_trial_loggers,
    isolate_trial_logs,
    read_reward_json_with,
    wrap_agent_run,
)
from seatrial.rollout.outcomes import TrialFacts
from seatrial.rollout.tampering import TamperingMonitor
from seatrial.rollout.task_patches import LoadedTask, create_trial, load_for_trial
from seatrial.rollout.trajectories.atif import trajectory_of
from seatrial.rollout.trial_hooks import GuardedSandbox, add_sandbox_hooks
from seatrial.runs.folder import RunFolder
from seatrial.runs.records import TaskRef
from seatrial.sandboxes.local.environment import LocalSandbox
from seatrial.sandboxes.network.forward import PortForward
from seatrial.sandboxes.registry import environment_config

_DEFAULT_AGENT_SECONDS = 1800
_NO_TIMEOUT = 1e9
_ERRORS_AT_A_CUT_REPLY = ("LengthFinishReasonError", "RuntimeError", "ValidationError")
"""What the official clients' `stream` and `parse` helpers raise for a reply that reached `rollout.max_tokens`."""


class GatewayFault(RuntimeError):
    """Tells Harbor that the rollout failed because of the gateway or the sampler, so that it skips the verifier."""


async def run_trial(
    config: Config,
    folder: RunFolder,
    task: TaskRef,
    name: str,
    agent: AgentConfig,
    session: RolloutSession | None = None,
    forward: tuple[int, int] | None = None,
    *,
    programs: Mapping[str, Path] | None = None,
    verifier_seconds: float | None = None,
    customize: Callable[[Trial], None] | None = None,
) -> TrialFacts:
    """Runs an agent and then the verifier on a task, in the trial folder `name`, and returns what happened.

    `session` is the gateway's session if the agent calls the model. The agent is stopped when that session ends.
    `forward` gives the ports by which an agent inside the local sandbox reaches the gateway.
    `programs` are the host's folders that such an agent needs in its sandbox.
    `verifier_seconds` caps the verifier's time. `customize` is called on the trial before it runs.

    A failure of the trial is returned, not raised. A full disk on the host raises a `DiskFullError`.
    """
    shutil.rmtree(folder.trials / name, ignore_errors=True)  # A killed run may have left this folder behind.
    isolate_trial_logs()
    log_errors = capture_full_disk_log_errors(name)
    try:
        trial = await _create_trial(config, folder, task, name, agent, programs, verifier_seconds)
        if customize:
            customize(trial)
        environment = trial.agent_environment
        exceptions = capture_exceptions(trial)
        sandboxes = _collect_sandboxes(trial)
        if forward and isinstance(environment, LocalSandbox):
            environment.forward = PortForward.to_host(*forward)
        monitor = None
        if session is not None:
            _enforce_limits(trial, session, config.rollout.timeout_seconds)
            monitor = TamperingMonitor(trial)
        facts = _read_result(await trial.run())
    except Exception as error:
        _raise_if_disk_is_full(error)
        return TrialFacts(exception=(type(error).__name__, str(error)))
    finally:
        delete_trial_loggers(name)

    for exception in [*exceptions, *log_errors]:
        _raise_if_disk_is_full(exception)
    facts = _with_underlying_cause(facts, exceptions)
    if monitor is not None:
        facts = replace(facts, touched_tests=monitor.touched)
    if session is not None:
        facts = replace(facts, limit=session.limit, fault=session.fault, turns=len(session.turns))
        await asyncio.to_thread(_write_missing_trajectory, trial, session, facts.summarizations)
    if any(isinstance(sandbox, GuardedSandbox) and sandbox.limit_hit for sandbox in sandboxes):
        facts = replace(facts, limit="sandbox_limit")
    return facts


async def _create_trial(
    config: Config,
    folder: RunFolder,
    task: TaskRef,
    name: str,
    agent: AgentConfig,
    programs: Mapping[str, Path] | None,
    verifier_seconds: float | None,
) -> Trial:
    task_folder, loaded = await asyncio.to_thread(_prepare_task, Path(task.path), config)
    trial_config = TrialConfig(
        task=TaskConfig(path=task_folder),
        trial_name=name,
        trials_dir=folder.trials,
        agent=agent,
        verifier=VerifierConfig(max_timeout_sec=verifier_seconds),
        environment=environment_config(config.sandbox, folder.leases, hidden=folder.path, programs=programs),
        environment_build_timeout_multiplier=_start_timeout_multiplier(config, loaded.task),
        override_error_policy={GatewayFault.__name__: ErrorPolicyOverride(should_grade=False)},
    )
    trial = await create_trial(trial_config, loaded)
    read_rewards = partial(read_verifiers_rewards, reward_key=config.data.reward_key, task_folder=task_folder)
    read_reward_json_with(trial, read_rewards)
    add_sandbox_hooks(trial, task_folder, config.sandbox)
    return trial


def _collect_sandboxes(trial: Trial) -> list[BaseEnvironment]:
    """Returns a list of the agent's sandbox, to which each verifier's separate sandbox is appended as the trial runs.

    A separate verifier runs the policy's code, so a limit that its sandbox hits is the policy's doing too.
    """
    sandboxes = [trial.agent_environment]

    def add(verifier: BaseVerifier) -> None:
        if verifier.environment in sandboxes:
            return
        sandboxes.append(verifier.environment)
        if isinstance(verifier.environment, LocalSandbox):
            verifier.environment.prepare_for_agent()  # Ends its set-up, after which a full disk counts as a limit.

    before_each_verifier(trial, add)
    return sandboxes


def _prepare_task(task: Path, config: Config) -> tuple[Path, LoadedTask]:
    """Returns the folder that Harbor should run, and its task. Raises if the task was broken after preflight."""
    refuse_huge_text(task)
    folder = prepared_fix_task(prepared_task(task, config), config)
    return folder, load_for_trial(folder)


def _start_timeout_multiplier(config: Config, task: Task) -> float | None:
    """Expresses `sandbox.start_timeout_seconds` as Harbor wants it: as a multiple of the task's own build time-out."""
    seconds = config.sandbox.start_timeout_seconds
    if config.sandbox.type == "snowflake":
        seconds = _NO_TIMEOUT  # This sandbox enforces the time-out itself, without counting the wait for its quota.
    if seconds is None:
        return None
    return float(seconds / task.config.environment.build_timeout_sec)


def _enforce_limits(trial: Trial, session: RolloutSession, timeout_seconds: float | None) -> None:
    """Makes the trial's agent stop when its time is up or the gateway ends the session.

    Harbor's own time-out would count the wait for the sampler, and Harbor knows nothing of the turn limit.
    """
    seconds = timeout_seconds or trial.task.config.agent.timeout_sec or _DEFAULT_AGENT_SECONDS
    # In a multi-step task, the agent runs once for each step, with the same session.
    close_session = not trial.task.has_steps
    wrap_agent_run(trial, lambda run: partial(_run_within_limits, run, session, seconds, close_session))


async def _run_within_limits(
    run: AgentRun, session: RolloutSession, seconds: float, close_session: bool, /, **arguments: Any
) -> None:
    deadline = session.clock() + seconds
    agent = asyncio.ensure_future(run(**arguments))
    session_over = asyncio.ensure_future(session.over.wait())
    try:
        while not agent.done() and not session_over.done():
            seconds_left = deadline - session.clock()
            if seconds_left <= 0:
                session.end("time")
            timeout = max(seconds_left, 0.05)
            await asyncio.wait([agent, session_over], timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
    finally:
        session_over.cancel()
        agent.cancel()
        if close_session:
            session.close()  # Anything that still has the key, such as code that the verifier runs, gets no sample.
        await asyncio.wait([agent])
    error = None if agent.cancelled() else agent.exception()
    if session.fault:
        _, detail = session.fault
        raise GatewayFault(detail)
    # At a limit the gateway refuses the agent's request, so an exception from the agent is expected.
    if not error or session.limit:
        return
    if isinstance(error, NonZeroAgentExitCodeError):
        # Harbor picks a subclass by searching the agent's output. The policy could print "rate limit" to go ungraded.
        raise NonZeroAgentExitCodeError(str(error)) from None
    reply_was_cut = session.exchanges and session.exchanges[-1].turn.finish_reason == "length"
    if reply_was_cut and type(error).__name__ in _ERRORS_AT_A_CUT_REPLY:
        session.limit = "no_answer"  # As an error, a reply that is too long would escape its reward.
        return
    raise error


def _read_result(result: TrialResult) -> TrialFacts:
    """Extracts the rewards, the first exception and the number of summarizations, over all the steps of a trial."""
    rewards = None
    if result.verifier_result:
        rewards = result.verifier_result.rewards
    exception = None
    summarizations = 0
    parts: list[StepResult | TrialResult] = [*(result.step_results or ()), result]
    for part in parts:
        if part.exception_info and exception is None:
            exception = (part.exception_info.exception_type, part.exception_info.exception_message)
        if part.agent_result and part.agent_result.metadata:
            count = part.agent_result.metadata.get("summarization_count")
            if isinstance(count, int):
                summarizations += count
    return TrialFacts(rewards=rewards, exception=exception, summarizations=summarizations)


def _with_underlying_cause(facts: TrialFacts, exceptions: list[BaseException]) -> TrialFacts:
    """Appends the exception's `__cause__` to its message. Harbor's messages often say what failed, but not why."""
    if facts.exception is None or not exceptions or exceptions[0].__cause__ is None:
        return facts
    exception_type, message = facts.exception
    cause = first_line(exceptions[0].__cause__)
    if cause in message:
        return facts
    return replace(facts, exception=(exception_type, f"{message} ({cause})"))


def _raise_if_disk_is_full(error: BaseException) -> None:
    """A full disk on the host stops the run instead of erroring the rollout, which runs again after a resume."""
    disk_error = diagnose_full_disk(error=error)
    if disk_error:
        raise disk_error from error


def _write_missing_trajectory(trial: Trial, session: RolloutSession, summarizations: int) -> None:
    """Writes the gateway's record of the rollout as `agent/trajectory.json`, unless the agent wrote that file."""
    path = trial.paths.agent_dir / "trajectory.json"
    if not session.exchanges or path.exists():
        return
    info = trial.result.agent_info
    agent = {"name": info.name, "version": info.version, "extra": {"summarization_count": summarizations}}
    trajectory = trajectory_of(session.exchanges, agent)
    text = without_keys(json.dumps(trajectory.to_json_dict(), indent=1))
    try:
        path.parent.mkdir(exist_ok=True)
        path.write_text(text)
    except OSError as error:
        _raise_if_disk_is_full(error)
        raise
