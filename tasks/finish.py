"""The stages that end a run: publishing its model, and releasing what it or a dead run still holds."""

import asyncio
import logging

from seatrial.base.errors import SeatrialError
from seatrial.driver.cleanup import known_runs, sweep, sweep_cache
from seatrial.reporting.report import diagnose
from seatrial.runs.schedules.series import Series
from seatrial.tasks.support import dashboard
from seatrial.tasks.support.artifacts import write_artifact
from seatrial.tasks.support.context import current_components, current_run
from seatrial.tasks.support.dead_runs import crash_of, sweep_with_secrets
from seatrial.tasks.support.stage import stage
from seatrial.training.lineage.best_model import is_best, mark_if_best
from seatrial.training.publishing import closing_summary, save_final_model

logger = logging.getLogger(__name__)


@stage("publish")
async def publish() -> None:
    run = current_run()
    components = current_components()
    await save_final_model(run.store, components.weights, components.pool.model.chat)
    await run.outputs.refresh()
    for advice in await asyncio.to_thread(diagnose, run.store):
        logger.warning("%s", advice)
    lines = closing_summary(run.store)
    series = Series.of(run.store.path)
    if series:
        lines.append(await asyncio.to_thread(mark_if_best, series, run.store))
        if run.config.run.keep_scheduled:
            await asyncio.to_thread(series.prune, run.config.run.keep_scheduled)
    for line in lines:
        logger.info("%s", line)
    await dashboard.show_summary(run.store, lines)
    dashboard.emit_run_event(run.store, "model.published", {"step": run.store.steps_done(), "best": is_best(run.store)})


@stage("cleanup")
async def cleanup() -> None:
    await current_run().resources.release()


@stage("sweep dead runs")
async def sweep_dead_runs(dry_run: bool) -> list[str]:
    """Releases the leases of this machine's dead runs. Returns a line for each lease and each live run."""
    results = []
    for folder in known_runs():
        if dry_run:
            results.append(await asyncio.to_thread(sweep, folder, dry_run=True))
        else:
            results.append(await sweep_with_secrets(folder, crash_of(folder)))
    if not dry_run:
        await asyncio.to_thread(sweep_cache)
    lines = [line for result in results for line in result.lines(dry_run=dry_run)]
    for line in lines:
        logger.info("%s", line)
    if any(result.released or result.left for result in results):
        await write_artifact("janitor", lines)
    leases_left = sum(len(result.left) for result in results)
    if leases_left:
        raise SeatrialError(f"{leases_left} leases could not be released. The log says why.")
    return lines
