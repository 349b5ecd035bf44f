"""What a worker needs before its first trial of a run: the driver describes it, and the worker builds it."""

import asyncio
import os
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

from seatrial.agents.command_line.installing import programs_cache
from seatrial.agents.launch import check_agent, install_agent, trainable_agent_class
from seatrial.agents.registry import runs_in_sandbox
from seatrial.base.errors import SetupError, remember_secret
from seatrial.cluster.files import FileReceiver
from seatrial.cluster.jobs import DriverConnection
from seatrial.config import Config
from seatrial.gateway.chat import Chat
from seatrial.gateway.endpoints.client import Endpoint
from seatrial.gateway.endpoints.model import EndpointModel
from seatrial.gateway.replies import ReplyParser
from seatrial.gateway.session import ServedModel
from seatrial.rollout.attempts import AttemptRunner
from seatrial.rollout.workbench import Workbench
from seatrial.rollout.workers.users_code import find_users_modules, importable
from seatrial.runs.store import RunStore
from seatrial.sandboxes.registry import check_sandbox
from seatrial.trainer.protocols import Sampler
from seatrial.trainer.tokenizer import TokenizerSpec

_AGENTS_FILES = ("config_file", "system_prompt_file", "prompt_template_path", "skills", "checkout")
"""The keys of `agent.kwargs` that name files or folders of the driver's machine."""


@dataclass(frozen=True)
class _ModelSpec:
    """All of a served model but its sampler. The tokenizer has the user's chat template, if there is one."""

    tokenizer: TokenizerSpec
    context_tokens: int
    endpoint: Endpoint | None
    """The outside server that answers instead of the sampler, if there is one."""


@dataclass(frozen=True)
class RunSetup:
    """What the driver sends each worker. It may hold an endpoint's key, and is never written to a disk."""

    config: Config
    run_id: str
    model: _ModelSpec
    is_drivers_machine: bool
    """Whether the worker is the driver's child, and so has its files, modules and variables."""
    modules: Mapping[str, Path]
    programs: tuple[Path, ...]
    """The folders in the driver's cache that hold the agent's programs."""
    variables: tuple[str, ...]
    """The names in `sandbox.host_env` that the driver has a value for. The values do not travel."""


async def describe_run(config: Config, run_id: str, model: ServedModel) -> RunSetup:
    """Raises a `SetupError` if the run's agent cannot work on workers."""
    agent_class = await asyncio.to_thread(trainable_agent_class, config)
    if runs_in_sandbox(agent_class) and config.sandbox.type != "local":
        raise SetupError(
            f"rollout.workers: each worker has a gateway of its own, which {config.agent.name} cannot reach from "
            f"inside a {config.sandbox.type} sandbox. Use sandbox.type=local, an agent on the host, or no workers."
        )
    programs = await install_agent(config)
    is_drivers_machine = isinstance(config.rollout.workers, int)
    modules = {}
    if not is_drivers_machine:
        modules = await asyncio.to_thread(find_users_modules, config)
    return RunSetup(
        config=_with_own_gateway(config),
        run_id=run_id,
        model=_describe_model(model),
        is_drivers_machine=is_drivers_machine,
        modules=modules,
        programs=tuple(folder for folder in programs.values() if folder.parent == programs_cache()),
        variables=tuple(name for name in config.sandbox.host_env if name in os.environ),
    )


def _with_own_gateway(config: Config) -> Config:
    """Any address in the config is that of one gateway, and each worker starts its own on a free loopback port."""
    kwargs = {key: value for key, value in config.agent.kwargs.items() if key != "api_base"}
    sections = {
        "agent": config.agent.model_copy(update={"kwargs": kwargs}),
        "gateway": type(config.gateway)(),
        "model": config.model.model_copy(update={"chat_template": None}),
    }
    return config.model_copy(update=sections)


def _describe_model(model: ServedModel) -> _ModelSpec:
    tokenizer = model.chat.vocabulary
    template = model.chat.users_template
    if template:
        tokenizer = replace(tokenizer, chat_template=template, tools_template=template)
    if isinstance(model, EndpointModel):
        return _ModelSpec(tokenizer, model.context_tokens, model.endpoint)
    return _ModelSpec(tokenizer, model.context_tokens, None)


@asynccontextmanager
async def open_workbench(setup: RunSetup, store: RunStore, driver: DriverConnection) -> AsyncIterator[Workbench]:
    """On a worker, yields a workbench whose trials and leases go to `store`. Raises a `SetupError` if it cannot."""
    config = setup.config
    async with AsyncExitStack() as stack:
        if not setup.is_drivers_machine:
            modules = {name: await driver.files.fetch(path) for name, path in setup.modules.items()}
            stack.enter_context(importable(modules))
            for folder in setup.programs:
                await driver.files.fetch_to(folder, programs_cache() / folder.name)
            config = await _with_received_files(config, driver.files)
            await asyncio.to_thread(_check_machine, setup, driver.worker.slots)
        model = await asyncio.to_thread(_build_model, config, setup.model)
        await asyncio.to_thread(check_agent, config, model)  # Its slow imports would stall the first rollouts.
        runner = await AttemptRunner.start(config, store, model)
        stack.push_async_callback(runner.stop)
        yield Workbench(config, store, runner)


def _check_machine(setup: RunSetup, slots: int) -> None:
    missing = [name for name in setup.variables if name not in os.environ]
    if missing:
        raise SetupError(f"sandbox.host_env: {missing[0]} is set for the driver, and not for this worker.")
    if setup.config.sandbox.type != "snowflake":  # The service is the same for all, and the driver has checked it.
        check_sandbox(setup.config.sandbox, min(slots, setup.config.rollout.concurrency))


async def _with_received_files(config: Config, files: FileReceiver) -> Config:
    async def receive(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [await receive(item) for item in value]
        path = Path(value)
        if path.name == "SKILL.md":  # A skill is named after its folder.
            return str(await files.fetch(path.parent) / path.name)
        return str(await files.fetch(path))

    kwargs = dict(config.agent.kwargs)
    for key in _AGENTS_FILES:
        if kwargs.get(key):
            kwargs[key] = await receive(kwargs[key])
    return config.model_copy(update={"agent": config.agent.model_copy(update={"kwargs": kwargs})})


def _build_model(config: Config, spec: _ModelSpec) -> ServedModel:
    chat = Chat(config.model, spec.tokenizer)
    no_sampler = cast(Sampler, None)  # Each attempt brings its own.
    if spec.endpoint is None:
        return ServedModel(chat, ReplyParser(chat), no_sampler, spec.context_tokens)
    for secret in spec.endpoint.address.secrets:
        remember_secret(secret)
    return EndpointModel(chat, ReplyParser(chat), no_sampler, spec.context_tokens, spec.endpoint)
