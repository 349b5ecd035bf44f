"""The stages that check a set-up: preflight, the first task, all tasks, the live check, the outlook and the preview."""

import asyncio
from pathlib import Path

from seatrial.checks.all_tasks import check_all_tasks
from seatrial.checks.first_task import check_first_task
from seatrial.checks.live_check import live_check
from seatrial.checks.outlook.summary import report_outlook
from seatrial.checks.preflight import PreflightFindings, preflight
from seatrial.checks.preview import preview
from seatrial.checks.verdicts.cache import report_known_verdicts
from seatrial.driver.cleanup import release_dead_runs
from seatrial.tasks.support.artifacts import write_artifact
from seatrial.tasks.support.context import current_components, current_run
from seatrial.tasks.support.stage import stage
from seatrial.trainer.protocols import Readiness


@stage("preflight")
async def check_setup(trains: bool = True, keep_broken: bool = False) -> PreflightFindings:
    run = current_run()
    await asyncio.to_thread(release_dead_runs)  # They may still hold the GPUs or the quota that this run needs.
    findings = await preflight(run.config, run.store, run.backend, trains=trains, keep_broken=keep_broken)
    await write_artifact("preflight", findings.lines)
    return findings


@stage("first-task check")
async def try_first_task(held_out: bool = False, tries_cheats: bool = False, json_file: str | None = None) -> None:
    run = current_run()
    components = current_components()
    tasks = components.tasks.eval if held_out else components.tasks.train
    if not held_out and not run.store.has_begun:
        await asyncio.to_thread(report_known_verdicts, run.config, run.store, components.tasks)
    summary = await check_first_task(
        run.config, run.store, components.pool, tasks, tries_cheats=tries_cheats, json_file=_path(json_file)
    )
    await write_artifact("first-task", [summary])


@stage("check all tasks")
async def try_all_tasks(repeats: int, json_file: str | None = None) -> None:
    run = current_run()
    components = current_components()
    tasks = components.tasks.train + components.tasks.eval
    summary = await check_all_tasks(run.config, run.store, components.pool, tasks, repeats, _path(json_file))
    await write_artifact("tasks", summary)


@stage("live check", retries=0)
async def try_backend() -> None:
    run = current_run()
    await run.backend.close()  # The check starts a smaller one.
    lines = await live_check(run.config, run.store, current_components().pool.model.chat)
    await write_artifact("live-check", lines)


@stage("outlook")
async def show_outlook(trainer: Readiness, json_file: str | None = None) -> None:
    run = current_run()
    tasks = current_components().tasks
    lines = await asyncio.to_thread(report_outlook, run.config, run.store, tasks, trainer, _path(json_file))
    await write_artifact("outlook", lines)


@stage("preview")
async def show_rollouts(tasks: int, samples: int) -> None:
    components = current_components()
    await components.weights.reach(0)
    estimate = await preview(current_run().config, components.pool, components.tasks.train, tasks, samples)
    await write_artifact("preview", estimate)


def _path(name: str | None) -> Path | None:
    return Path(name) if name else None
