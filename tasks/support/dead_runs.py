"""Cleans up after a run whose driver died, on behalf of the janitor or of a Prefect worker's hook."""

import asyncio
import os
import shlex
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from prefect.client.schemas.objects import State
from prefect.states import Crashed

from seatrial.base.errors import SetupError
from seatrial.base.files import read_json
from seatrial.driver.cleanup import SweepResult, sweep
from seatrial.runs.folder import SIDE_RUNS, RunFolder
from seatrial.tasks.support.secrets import load_secrets
from seatrial.tasks.support.states import finish_flow_run


def crash_of(folder: RunFolder) -> State[Any]:
    """The final state for the flow run of a dead run."""
    if folder.path.parent.name == SIDE_RUNS:
        return Crashed(message="Its process died.")
    command = shlex.join(["seatrial", "run", str(folder.path / "config.json")])
    advice = f"press Retry if a deployment started it, or run this on {socket.gethostname()}: {command}"
    return Crashed(message=f"Its process died. To resume the run, {advice}")


async def sweep_with_secrets(folder: RunFolder, state: State[Any]) -> SweepResult:
    """Releases the run's leases with its own secrets, and gives its flow run the final `state` in Prefect."""
    flow_run = folder.header().get("flow_run")
    with _restoring_environment():  # One run's secrets must not be used for the next run's leases.
        if folder.leases.still_open() and not folder.has_writer():
            with suppress(SetupError):  # The release then says which secret it lacks.
                await load_secrets(read_json(folder.path / "config.json")["run"].get("secrets", {}))
        result = await asyncio.to_thread(sweep, folder)
    if flow_run and folder.state() == "interrupted":
        await finish_flow_run(flow_run, state)
    return result


@contextmanager
def _restoring_environment() -> Iterator[None]:
    before = dict(os.environ)
    try:
        yield
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)
