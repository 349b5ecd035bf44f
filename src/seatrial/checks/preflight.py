"""Finds every problem with the set-up that can be found without weights, a GPU job or a rollout."""

import asyncio
import logging
import shutil
from collections.abc import Awaitable, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

from seatrial.agents.launch import check_agent, trainable_agent_class
from seatrial.base.errors import SeatrialError, SetupError
from seatrial.base.paths import cache_dir, display_path
from seatrial.checks.task_problems import describe_problems, find_problems
from seatrial.config import Config
from seatrial.data.sources import local_tasks
from seatrial.gateway.chat import Chat
from seatrial.gateway.replies import ReplyParser
from seatrial.gateway.session import ServedModel
from seatrial.reporting.trackers import check_trackers
from seatrial.rollout.attempts import connect_gateway
from seatrial.rollout.shaping import load_reward_function
from seatrial.rollout.workers.runner import check_workers
from seatrial.runs.resuming.commands import new_run_command
from seatrial.runs.store import RunStore
from seatrial.sandboxes.registry import check_sandbox
from seatrial.trainer.algorithms.advantages import Group
from seatrial.trainer.config import LossConfig
from seatrial.trainer.protocols import Backend, Readiness, SupportedLosses
from seatrial.trainer.tokenizer import TokenizerSpec
from seatrial.warehouse import check_warehouse

logger = logging.getLogger(__name__)

_GIB = 1 << 30
_SANDBOX_BYTES = 30 << 20
"""The least memory that a local sandbox and its trial take."""
_TRIAL_GROUPS = (
    Group(rewards=(1.0, 0.0, 0.5), lengths=(30, 20, 10), endings=("finished", "max_turns", "finished")),
    Group(rewards=(0.0, 0.0), lengths=(10, 10), endings=("finished", "finished")),
    Group(rewards=(1.0,), lengths=(10,), endings=("finished",)),
)
"""Any run can meet these: rewards that differ, rewards that are equal, and one episode whose siblings errored."""


@dataclass(frozen=True)
class PreflightFindings:
    """What preflight has learned of a set-up that has no problems."""

    lines: list[str]
    """A description of the model, the trainer, the sandbox and the agent, for the user."""
    tokenizer: TokenizerSpec
    trainer: Readiness


class _Problems:
    """Gathers the problems of many checks, so that the user sees them all at once."""

    def __init__(self) -> None:
        self.found: list[str] = []

    async def check[T](self, work: Awaitable[T]) -> T | None:
        """Returns the check's result, or None if it raised a `SetupError`."""
        try:
            return await work
        except SetupError as error:
            self.found += [problem for problem in error.problems if problem not in self.found]
            return None


async def preflight(
    config: Config, store: RunStore, backend: Backend, *, trains: bool = True, keep_broken: bool = False
) -> PreflightFindings:
    """Raises one `SetupError` that lists every problem.

    With `keep_broken`, a broken task is no problem, because an audit of all tasks follows.
    """
    origins = config.origins
    for line in origins.taken + origins.unused + origins.inherited:  # First, because they may explain a problem.
        logger.info("%s", line)

    problems = _Problems()
    (tokenizer, model, readiness), (sandbox, agent_class) = await asyncio.gather(
        _check_model(config, backend, problems, trains), _check_in_driver(config, problems, keep_broken)
    )
    warehouse = await problems.check(asyncio.to_thread(check_warehouse, config))
    agent = None
    if agent_class:
        agent = await problems.check(asyncio.to_thread(check_agent, config, model))
    if agent_class and model:
        await problems.check(_check_gateway(config, model))
    if model:
        problems.found += _changed_template_problems(config, store, model.chat)
    if readiness:
        problems.found += readiness.problems
    if trains:
        problems.found += _loss_problems(config, backend.losses)
    problems.found += _memory_problems(config)
    problems.found += _disk_problems(config, store, readiness if trains else None)
    if problems.found or readiness is None or tokenizer is None:
        raise SetupError(*problems.found)

    lines = [*readiness.lines, f"Sandbox: {sandbox}", f"Agent: {agent}", *(warehouse or ())]
    for line in lines:
        logger.info("%s", line)
    return PreflightFindings([*origins.taken, *origins.inherited, *lines], tokenizer, readiness)


async def _check_model(
    config: Config, backend: Backend, problems: _Problems, trains: bool
) -> tuple[TokenizerSpec | None, ServedModel | None, Readiness | None]:
    tokenizer = await problems.check(backend.tokenizer())
    model = None
    if tokenizer:
        model = await problems.check(_read_chat_template(config, backend, tokenizer))
    context_tokens = config.rollout.max_context or 0
    if model:
        context_tokens = model.context_tokens
    readiness = await problems.check(backend.inspect(context_tokens, config.rollout.concurrency, trains=trains))
    return tokenizer, model, readiness


async def _read_chat_template(config: Config, backend: Backend, tokenizer: TokenizerSpec) -> ServedModel:
    chat = Chat(config.model, tokenizer)
    return ServedModel(chat, ReplyParser(chat), backend.sampler, chat.context_tokens(config.rollout.max_context))


async def _check_in_driver(config: Config, problems: _Problems, keep_broken: bool) -> tuple[str | None, type | None]:
    """Returns a description of the sandbox, and the agent's class.

    These checks run one after another, because they spend much of their time on imports, which threads cannot share.
    """
    await problems.check(asyncio.to_thread(_check_tasks, config, keep_broken))
    await problems.check(asyncio.to_thread(check_trackers, config.run.trackers))
    await problems.check(asyncio.to_thread(_check_advantage, config.trainer.loss))
    if config.rollout.reward_function:
        await problems.check(asyncio.to_thread(load_reward_function, config.rollout.reward_function))
    await problems.check(asyncio.to_thread(check_workers, config))
    sandbox = await problems.check(asyncio.to_thread(_check_sandbox, config))
    agent_class = await problems.check(asyncio.to_thread(trainable_agent_class, config))
    return sandbox, agent_class


def _check_sandbox(config: Config) -> str:
    workers = config.rollout.workers
    if isinstance(workers, str) and config.sandbox.type != "snowflake":  # This machine need not be able to run one.
        return f"{config.sandbox.type}, on the workers of {workers}, which each check it"
    return check_sandbox(config.sandbox, config.rollout.concurrency)


def _check_tasks(config: Config, keep_broken: bool) -> None:
    """Checks the sources. A set that is all on this machine already must also have a task that can run."""
    problems: list[str] = []
    for key, sources in (("data.train", config.data.train), ("data.eval", config.data.eval)):
        found = []
        for source in sources:
            try:
                found.append(local_tasks(source))
            except SetupError as error:
                problems.append(f"{key}: {error}")
        is_used = key == "data.train" or config.trainer.eval_max_tasks != 0
        if is_used and all(found) and not keep_broken:
            folders = [folder for folders in found for folder in folders]
            problems += [f"{key}: {line}" for line in _why_none_can_run(config, folders)]
    if problems:
        raise SetupError(*problems)


def _why_none_can_run(config: Config, folders: Sequence[Path]) -> list[str]:
    """Stops at the first task that can run. The export then looks at them all, and leaves out the others."""
    problems = []
    for folder in folders:
        found = find_problems(config, [folder], fetches=False)
        if not found:
            return []
        problems.append(found[folder])
    return describe_problems(problems)


def _check_advantage(loss: LossConfig) -> None:
    """Tries the advantage function on a few small groups, so that a mistake in it costs no GPU time."""
    estimator = loss.advantage_estimator()
    try:
        for group in _TRIAL_GROUPS:
            estimator(group)
    except SeatrialError as error:
        raise SetupError(str(error)) from error


async def _check_gateway(config: Config, model: ServedModel) -> None:
    gateway, _ = await connect_gateway(config, model)
    await gateway.stop()


def _changed_template_problems(config: Config, store: RunStore, chat: Chat) -> list[str]:
    """A run must go on with the prompts that its earlier steps were trained on."""
    kept = store.chat_template
    if not store.has_begun or not kept.exists() or chat.users_template in (None, kept.read_text(encoding="utf-8")):
        return []
    return [
        f"model.chat_template: {config.model.chat_template} has changed since {display_path(store.path)} began. "
        f"To resume, copy {display_path(kept)} over it. To train with the new template, use another run.dir.\n"
        f"{new_run_command(store)}"
    ]


def _loss_problems(config: Config, supported: SupportedLosses) -> list[str]:
    algorithm = config.trainer.loss.algorithm
    is_custom = ":" in algorithm
    if algorithm in supported.names or (is_custom and supported.custom):
        return []
    return [
        f"trainer.loss.algorithm: the {config.trainer.backend} backend cannot run {algorithm}. "
        f"Choose {' or '.join(supported.names)}, or set trainer.backend=torch."
    ]


def _memory_problems(config: Config) -> list[str]:
    most_sandboxes = psutil.virtual_memory().total // _SANDBOX_BYTES
    if config.sandbox.type == "local" and config.rollout.concurrency > most_sandboxes:
        return [f"rollout.concurrency: this machine's memory holds {most_sandboxes} idle sandboxes at most. Lower it."]
    return []


def _disk_problems(config: Config, store: RunStore, readiness: Readiness | None) -> list[str]:
    """Without `readiness`, the run saves no checkpoint and no model."""
    run_bytes = _GIB // 10
    if readiness:  # A new checkpoint is written before an old one is removed.
        new_checkpoints = max(1, config.trainer.most_checkpoints + 1 - len(store.checkpoints()))
        run_bytes += readiness.checkpoint_bytes * new_checkpoints + readiness.model_bytes
    advice = "Free some, lower trainer.keep_checkpoints, or set run.dir elsewhere."
    if store.has_begun:
        advice = "Free some, lower trainer.keep_checkpoints, or move the folder to another disk and set run.dir to it."
    return [
        *_space_problems(store.path, run_bytes, advice),
        *_space_problems(cache_dir(), _GIB // 2, "Free some, or set SEATRIAL_CACHE elsewhere."),
    ]


def _space_problems(folder: Path, needed_bytes: int, advice: str) -> list[str]:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        free_bytes = shutil.disk_usage(folder).free
    except OSError as error:
        return [f"disk: {display_path(folder)} cannot be made: {error.strerror}."]
    if free_bytes >= needed_bytes:
        return []
    needed = needed_bytes / _GIB
    free = free_bytes / _GIB
    return [f"disk: {display_path(folder)} needs {needed:.1f} GiB, and {free:.1f} is free. {advice}"]
