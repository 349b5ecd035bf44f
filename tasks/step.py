"""The stages of one training step, and the evaluation between steps.

A retry of any of them first brings the weights back to a known version, so no update is applied twice.
"""

import asyncio
import logging
from typing import Any

from seatrial.reporting.step_log import log_step
from seatrial.tasks.support import dashboard
from seatrial.tasks.support.context import current_components, current_run
from seatrial.tasks.support.stage import stage
from seatrial.trainer.protocols import Metrics
from seatrial.training.evaluation import evaluate_tasks
from seatrial.training.steps import prune_old_trials, record_step

logger = logging.getLogger(__name__)


@stage("roll out")
async def roll_out(step: int) -> None:
    components = current_components()
    components.clock.restart()
    if current_run().store.batch(step) is None:
        await components.weights.reach(step - 1)
        await components.batches.collect(step)


@stage("update")
async def update(step: int) -> Metrics:
    components = current_components()
    with components.clock.busy("update"):
        metrics = await components.weights.update(step)
    if metrics.get("non_finite_steps"):
        logger.warning("Step %d: the gradient was not finite, so the update was skipped.", step)
    return metrics


@stage("sync")
async def sync(step: int) -> None:
    components = current_components()
    with components.clock.busy("sync"):
        await components.weights.reach(step)


@stage("record")
async def record(step: int, trainer_metrics: Metrics) -> None:
    run = current_run()
    config = run.config
    components = current_components()
    times = components.clock.metrics()
    metrics = await record_step(config, run.store, components.tasks, step, trainer_metrics, times)
    # The checkpoint comes after the record, because a resumed run cannot use one past its last recorded step.
    with run.clock.during("checkpoint"):
        await components.weights.checkpoint_if_due(step)
    log_step(run.store, metrics, config.trainer.max_training_steps)
    if config.run.keep_trials is not None:
        await asyncio.to_thread(prune_old_trials, run.store, step, config.run.keep_trials)
    await run.outputs.refresh()
    dashboard.emit_run_event(run.store, "step.completed", metrics)
    await dashboard.refresh(run.store, config.trainer.max_training_steps)


@stage("evaluate", run_name="evaluate step-{step}")
async def evaluate(step: int, version: int) -> dict[str, Any]:
    """Scores the weights after `version` of this run's updates, and records the result under `step`."""
    run = current_run()
    components = current_components()
    await components.weights.reach(version)
    metrics = await evaluate_tasks(run.config, run.store, components.pool, components.tasks.eval, step)
    await components.weights.checkpoint_if_best(version)
    await run.outputs.refresh()
    dashboard.emit_run_event(run.store, "evaluation.completed", metrics)
    await dashboard.refresh(run.store, run.config.trainer.max_training_steps)
    return metrics
