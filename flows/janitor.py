"""Releases the sandboxes and GPU jobs that dead runs on this machine have left."""

from seatrial.base.telemetry import telemetry_disabled
from seatrial.flows.support.defining import flow
from seatrial.flows.support.ui.labels import name_from_machine
from seatrial.flows.support.ui.log import log_to_prefect
from seatrial.tasks.finish import sweep_dead_runs


@flow("seatrial-janitor", flow_run_name=name_from_machine)
async def janitor(dry_run: bool = False) -> list[str]:
    """Fails if a lease could not be released, so that an automation can tell someone."""
    log_to_prefect()
    with telemetry_disabled():
        return await sweep_dead_runs(dry_run)
