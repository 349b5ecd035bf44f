"""Says how to resume the current flow's run, which depends on how the flow was started."""

import os
import shlex
import socket
from pathlib import Path
from typing import Any

from seatrial.base.resuming import how_to_resume
from seatrial.flows.support.cancellation import SERVED_BY
from seatrial.flows.support.ui.labels import current_action, current_flow

_NEVER_RESUMED = ("check", "preview", "save")


def resume_command(run_dir: Path) -> str:
    """The command that resumes a training run, from any shell on this machine.

    It names the run's own config.json, because a schedule's config may be edited at any time. It goes to the working
    directory first, where the user's own modules are.
    """
    return f"cd {shlex.quote(os.getcwd())} && seatrial run {shlex.quote(str(run_dir / 'config.json'))}"


def advice_on_resuming(run_dir: Path) -> str:
    """The sentence that ends each message about a stop of the current flow."""
    flow_run: Any = current_flow().flow_run
    retry = "press Retry on its page in Prefect's UI"
    if os.environ.get(SERVED_BY):
        retry += " while `seatrial serve` is running"
    command = f"run this on {socket.gethostname()}: {resume_command(run_dir)}"

    if flow_run.deployment_id and current_action() == "train":
        return f"To resume the run, {retry}, or {command}"
    if flow_run.deployment_id:
        return f"To run it again, {retry}."
    if (current_flow().parameters or {}).get("scheduled"):
        return f"To resume the run, {command}"
    if flow_run.parent_task_run_id and current_action() == "train":
        return f"To resume the run, run the flow that called it again, or {command}"
    if current_action() in _NEVER_RESUMED:
        return "The same command starts it again."
    return how_to_resume()
