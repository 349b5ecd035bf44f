"""Scores one version of the weights on the held-out tasks."""

import asyncio
import logging
import time
from collections.abc import Sequence
from typing import Any

from seatrial.config import Config
from seatrial.reporting.metrics import eval_metrics, groups_by_source, pass_metrics, task_results
from seatrial.rollout.attempts import Rollout
from seatrial.rollout.error_budget import failing_tasks
from seatrial.rollout.pool import RolloutPool, seed_for
from seatrial.runs.folder import SIDE_RUNS, RunFolder
from seatrial.runs.reading import without_task_results
from seatrial.runs.records import TaskRef
from seatrial.runs.store import RunStore
from seatrial.trainer.config import TrainerConfig
from seatrial.training.full_rewards import full_rewards

logger = logging.getLogger(__name__)


def is_evaluation_due(trainer: TrainerConfig, folder: RunFolder) -> bool:
    """Whether the config asks for an evaluation after the last recorded step, and the run has none yet."""
    step = folder.steps_done()
    if any(each["step"] == step for each in folder.evals()):
        return False
    if step == 0:
        return trainer.eval_before_train
    if step >= trainer.max_training_steps:
        return True
    return trainer.eval_interval > 0 and step % trainer.eval_interval == 0


async def evaluate_tasks(
    config: Config, store: RunStore, pool: RolloutPool, tasks: Sequence[TaskRef], step: int
) -> dict[str, Any]:
    """Rolls out the held-out tasks on the sampler's current weights, and records the scores under `step`.

    Returns the metrics, without the score of each task.
    """
    began = time.monotonic()
    groups = [_rollouts_of(config, task, f"e{step:06}-t{index:05}") for index, task in enumerate(tasks)]
    # One broken task does not end an evaluation, unless it is the only task of `seatrial eval`.
    is_whole_job = store.path.parent.name == SIDE_RUNS and len(tasks) == 1
    excused_tasks = 0 if is_whole_job else 1
    episodes = await pool.collect(groups, f"evaluation at step {step}", excused_tasks=excused_tasks)
    every_episode = [episode for group in episodes for episode in group]
    for episode in failing_tasks(every_episode):
        logger.warning("%s has no score (%s; see trials/%s).", episode.task, episode.outcome.cause, episode.id)
    passing_rewards = await asyncio.to_thread(
        full_rewards, every_episode, tasks, store.oracle_rewards(), config.data.reward_key
    )
    results = task_results(episodes, tasks, passing_rewards)
    metrics = {"step": step, **eval_metrics(episodes), **pass_metrics(results), "per_task": results}
    metrics["seconds"] = round(time.monotonic() - began, 3)
    if any(task.source for task in tasks):
        metrics["sources"] = {}
        for source, own_groups in groups_by_source(episodes, tasks).items():
            own_results = [result for result in results if result["source"] == source]
            metrics["sources"][source] = without_task_results(eval_metrics(own_groups)) | pass_metrics(own_results)
    store.record_eval(metrics)
    logger.info("%s", describe_evaluation(metrics))
    return without_task_results(metrics)


def _rollouts_of(config: Config, task: TaskRef, group: str) -> list[Rollout]:
    """The seeds do not depend on the step, so two evaluations differ by the weights alone."""
    rollouts = []
    for member in range(config.trainer.eval_samples):
        seed = seed_for(config.run.seed, task.name, member)
        name = f"{group}-m{member:02}"
        rollouts.append(Rollout(name, task, config.trainer.eval_temperature, seed, is_evaluation=True))
    return rollouts


def describe_evaluation(metrics: dict[str, Any]) -> str:
    """The line that the log shows for an evaluation."""
    score = "none"
    if metrics["avg_score"] is not None:
        score = f"{metrics['avg_score']:.3f}"
    if metrics["standard_error"] is not None:
        score += f" (standard error {metrics['standard_error']:.3f})"
    parts = [f"eval/all/avg_score {score} on {metrics['tasks']} tasks at step {metrics['step']}"]
    for name, own in metrics.get("sources", {}).items():
        if own["avg_score"] is not None:
            parts.append(f"{name} {own['avg_score']:.3f}")
    return "; ".join(parts)
