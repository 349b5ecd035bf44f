"""The stages before the first step: the export, the starting weights, and loading the model."""

import asyncio
import threading

from seatrial.runs.records import TaskSplit
from seatrial.tasks.support.context import current_components, current_run
from seatrial.tasks.support.stage import stage
from seatrial.training.export import export_tasks
from seatrial.training.lineage.inheritance import inherit_checkpoint
from seatrial.training.steps import load_model
from seatrial.training.warm_start import train_on_demonstrations


@stage("export")
async def export(keep_broken: bool = False, trains: bool = True) -> TaskSplit:
    run = current_run()
    stopped = threading.Event()
    try:
        return await asyncio.to_thread(
            export_tasks, run.config, run.store, keep_broken=keep_broken, trains=trains, stopped=stopped
        )
    finally:
        stopped.set()  # Cancelling this stage does not end its thread, which may be running a repository's tests.


@stage("inherit")
async def inherit() -> None:
    run = current_run()
    await inherit_checkpoint(run.config, run.store)


@stage("warm start")
async def warm_start() -> None:
    """Its checkpoint is written whole or not at all, so a warm start that was cut short starts again."""
    run = current_run()
    components = current_components()
    if not run.store.warm_start.exists():
        settings = run.config.trainer.warm_start
        await train_on_demonstrations(run.backend, components.demonstrations, settings, run.config.run.seed)
        await components.weights.save(run.store.warm_start)
        components.demonstrations.clear()  # They can be large, and the run goes on for hours.


@stage("provision")
async def provision() -> None:
    run = current_run()
    run.outputs.begin()
    await load_model(run.config, run.store, current_components().weights)
