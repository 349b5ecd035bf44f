"""The stages that only `seatrial eval` and `seatrial teach` have."""

import asyncio
import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from seatrial.runs.records import TaskSplit
from seatrial.tasks.support.context import current_components, current_run
from seatrial.tasks.support.stage import stage
from seatrial.training.standalone.tasks import ScoredSplit, export_scored_tasks, export_teachers_tasks
from seatrial.training.standalone.teaching import collect_demonstrations


@stage("export")
async def export_for_scoring(split: ScoredSplit, weights_from: Path | None) -> TaskSplit:
    run = current_run()
    return await _in_thread(partial(export_scored_tasks, run.config, run.store, split, weights_from))


@stage("export")
async def export_for_teacher() -> TaskSplit:
    run = current_run()
    return await _in_thread(partial(export_teachers_tasks, run.config, run.store))


@stage("teach")
async def ask_teacher(tasks: int, tries: int) -> dict[str, Any]:
    run = current_run()
    components = current_components()
    await components.weights.reach(0)  # After an outage, this asks whether the endpoint is back.
    return await collect_demonstrations(run.config, run.store, components.pool, components.tasks.train, tasks, tries)


async def _in_thread(export: Callable[[threading.Event], TaskSplit]) -> TaskSplit:
    stopped = threading.Event()
    try:
        return await asyncio.to_thread(export, stopped)
    finally:
        stopped.set()  # Cancelling a stage does not end its thread, which may be running a repository's tests.
