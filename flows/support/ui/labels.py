"""Names and tags flow runs after their run folder, in place of the random names that Prefect gives them.

A name says what is done to what, such as `train job-3f2a91c0` or `eval nightly/20261225-020000@40`.
"""

import socket
from collections.abc import Iterable
from pathlib import Path, PurePath
from typing import Any

from prefect import get_client
from prefect.context import FlowRunContext

from seatrial.base.text import printable
from seatrial.config import Config
from seatrial.flows.support.ui.log import main_flow_run
from seatrial.runs.folder import SIDE_RUNS
from seatrial.runs.schedules.series import Series
from seatrial.tasks.support.artifacts import optional_update

_PART_CHARS = 60
"""A longer folder or model name is cut to this length."""


def current_flow() -> FlowRunContext:
    context = FlowRunContext.get()
    assert context is not None, "only a flow's body calls this"
    return context


def current_action() -> str:
    """What the current flow does: `train`, or else its command, such as `eval` or `check`."""
    flow: Any = current_flow().flow
    action: str = flow.name.removeprefix("seatrial-")
    if action == "run":
        return "train"
    return action


def name_from_parameters() -> str:
    """The name of a flow run until its folder is known. A flow run whose config does not load keeps it."""
    config = (current_flow().parameters or {}).get("config")
    if not config:
        return current_action()
    return f"{current_action()} {_short(PurePath(config).stem)}"


def name_from_machine() -> str:
    """The name of a janitor's flow run, which concerns one machine."""
    return f"{current_action()} {socket.gethostname()}"


async def label_run(config: Config) -> None:
    """Names the current flow run, and gives it the tags that it shares with its steps, checks and evaluations."""
    run_dir = config.run_dir
    if run_dir.parent.name == SIDE_RUNS:
        run_dir = run_dir.parent.parent
    model = _short("/".join(PurePath(config.model.name).parts[-2:]).lstrip("/"))
    subject = _run_name(run_dir)
    if current_action() == "eval" and not (current_flow().parameters or {}).get("checkpoint"):
        subject = model
    await _update(subject, tags=[f"run:{_family_name(run_dir)}", f"model:{model}"])


async def label_checkpoint(checkpoint: Path) -> None:
    """Names the current flow run after the checkpoint that it scores. `latest` would mean another one tomorrow."""
    subject = _short(checkpoint.name)
    if checkpoint.parent.name == "checkpoints":
        step = checkpoint.name.removeprefix("step-")
        if step.isdecimal():
            step = str(int(step))
        subject = f"{_run_name(checkpoint.parent.parent)}@{_short(step)}"
    await _update(subject)


async def label_step() -> None:
    """Gives the current subflow its run's tags. Under `prefect.tags`, each stage would ask the server for a slot."""
    await _update(None, [tag for tag in main_flow_run().tags if tag.startswith(("run:", "model:"))])


def _run_name(run_dir: Path) -> str:
    if Series.of(run_dir) is None:
        return _family_name(run_dir)
    began = run_dir.name.rpartition("-")[0]
    return f"{_family_name(run_dir)}/{_short(began or run_dir.name)}"


def _family_name(run_dir: Path) -> str:
    """The name of the run's folder. All the runs of a schedule share one: its `run.dir`'s, or else the schedule's."""
    series = Series.of(run_dir) or Series(run_dir)
    return _short(series.owner().get("schedule") or series.path.parent.name)


def _short(text: str) -> str:
    return printable(text)[:_PART_CHARS]


async def _update(subject: str | None, tags: Iterable[str] = ()) -> None:
    """Keeps the user's own tags, and a name that they have set with `with_options(flow_run_name=...)`."""
    flow: Any = current_flow().flow
    flow_run: Any = current_flow().flow_run
    if subject and flow.flow_run_name is name_from_parameters:
        flow_run.name = f"{current_action()} {subject}"
    flow_run.tags = list(dict.fromkeys([*flow_run.tags, *tags]))
    async with optional_update("the run's name and tags"), get_client() as client:
        await client.update_flow_run(flow_run.id, name=flow_run.name, tags=flow_run.tags)
