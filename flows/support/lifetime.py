"""What surrounds every flow: its secrets, its run folder, its log in the Prefect UI, stopping, and cleanup."""

import os
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from typing import Any

import httpx
from prefect.runtime import flow_run
from prefect.settings import get_current_settings, temporary_settings
from prefect.states import Crashed

from seatrial.base.environment import restore_later
from seatrial.base.resuming import resumed_by
from seatrial.base.telemetry import SWITCHES, telemetry_disabled
from seatrial.config import Config
from seatrial.driver.open_run import OpenRun, opened
from seatrial.flows.support.cancellation import listening_for_stops
from seatrial.flows.support.server import CLIENT_SETTINGS, explain_lost_server, hide_password
from seatrial.flows.support.ui.labels import current_action, label_checkpoint, label_run
from seatrial.flows.support.ui.log import collecting_step_logs, log_to_prefect
from seatrial.flows.support.ui.resuming import advice_on_resuming, resume_command
from seatrial.rollout.harbor_patches import isolate_trial_logs
from seatrial.runs.records import TaskSplit
from seatrial.tasks.finish import cleanup
from seatrial.tasks.support import dashboard
from seatrial.tasks.support.context import as_current_components, as_current_run
from seatrial.tasks.support.secrets import load_secrets
from seatrial.tasks.support.states import finish_flow_run
from seatrial.trainer.protocols import Backend
from seatrial.trainer.tokenizer import TokenizerSpec
from seatrial.training.components import Components, build_components

_RUN_SETTINGS = CLIENT_SETTINGS | {name: value for name, value in SWITCHES.items() if name.startswith("PREFECT_")}
"""Prefect has read the environment by the time that a flow starts, so it gets these as settings."""


@asynccontextmanager
async def running(config: Config, *, completion_message: str, backend: Backend | None = None) -> AsyncIterator[OpenRun]:
    """Opens the run for the stages of the current flow, and ends with the cleanup stage whatever happens."""
    log_to_prefect()
    isolate_trial_logs()
    hide_password()
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # For the user's own `module:name`. It comes last, so that it shadows nothing.
    with (
        telemetry_disabled(),
        temporary_settings(_settings_left_unset()),
        collecting_step_logs(),
        resumed_by(advice_on_resuming(config.run_dir)),
    ):
        await label_run(config)
        restore_later(config.run.secrets)
        await load_secrets(config.run.secrets)  # Before the watchdog starts, so that it has them too.
        flow_run_id = str(flow_run.id)
        listen = partial(listening_for_stops, flow_run=flow_run_id)
        async with opened(config, completion_message, flow_run_id, listen, backend) as run:
            with as_current_run(run):
                try:
                    await _mark_earlier_try_crashed(run.store.previous_flow_run, flow_run_id)
                    await _show_folder(run)
                    yield run
                except httpx.TransportError as error:
                    raise explain_lost_server(error) or error from None
                finally:
                    run.stopper.disarm()
                    await cleanup()


@asynccontextmanager
async def with_components(
    run: OpenRun, tokenizer: TokenizerSpec, tasks: TaskSplit, checkpoint: Path | None = None
) -> AsyncIterator[Components]:
    """Builds the objects that the stages after the export use. The cleanup stage stops them."""
    if checkpoint:
        await label_checkpoint(checkpoint)
    with run.clock.during("agent set-up"):
        components = await build_components(run.config, run.store, run.backend, tokenizer, tasks, checkpoint)
    run.resources.add(components.pool.stop)
    run.resources.add(components.weights.close)
    with as_current_components(components):
        yield components


async def _show_folder(run: OpenRun) -> None:
    command = None
    if current_action() == "train":
        command = resume_command(run.store.path)
    await dashboard.show_folder(run.store, command)


def _settings_left_unset() -> dict[Any, str]:
    """Our values for the Prefect settings that the user has not chosen."""
    chosen = get_current_settings().to_environment_variables(exclude_unset=True)
    return {name: value for name, value in _RUN_SETTINGS.items() if name not in chosen}


async def _mark_earlier_try_crashed(earlier: str | None, current: str) -> None:
    """Prefect shows a flow run whose process died as Running for ever. On a retry, only its steps are affected."""
    if earlier:
        crashed: Any = Crashed(message="Its process died. The run was resumed.")
        await finish_flow_run(earlier, crashed, only_steps=earlier == current)
