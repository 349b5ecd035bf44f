"""The steps of a run: which are left, loading the model for them, and recording each once it has trained."""

import asyncio
import logging
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

from seatrial.config import Config
from seatrial.driver.backends import gpu_wait_seconds
from seatrial.reporting.metrics import (
    group_metrics,
    groups_by_source,
    has_passed,
    probe_metrics,
    staleness_metrics,
    step_metrics,
)
from seatrial.runs.episodes import Episode, episode_id
from seatrial.runs.folder import RunFolder
from seatrial.runs.records import TaskSplit
from seatrial.runs.resuming.journal import describe_journals
from seatrial.runs.store import RunStore
from seatrial.trainer.protocols import Metrics
from seatrial.trainer.turns import count_sampled
from seatrial.training.batches import load_batch
from seatrial.training.full_rewards import full_rewards
from seatrial.training.weights import WeightManager

logger = logging.getLogger(__name__)

_CHECKPOINT_MARGIN = 1.25


def steps_to_go(folder: RunFolder, max_training_steps: int) -> range:
    return range(folder.steps_done() + 1, max_training_steps + 1)


def fits_another_step(last_step: dict[str, Any], seconds_left: float) -> bool:
    """Whether a step as long as the last one, and a checkpoint after it, would end in time."""
    return bool(last_step["seconds"] * _CHECKPOINT_MARGIN < seconds_left)


async def load_model(config: Config, folder: RunFolder, weights: WeightManager) -> None:
    """Waits for GPUs and loads the weights of the last recorded step, unless the run has nothing left to do."""
    steps_done = folder.steps_done()
    is_published = folder.header().get("model_step") == steps_done
    if is_published and not steps_to_go(folder, config.trainer.max_training_steps):
        return
    wait_seconds = gpu_wait_seconds(config, folder)
    if wait_seconds:
        await weights.backend.wait_for_device(wait_seconds)
    await weights.reach(steps_done)
    if steps_done:
        logger.info("The model is loaded, and the run resumes after step %d.", steps_done)
    else:
        logger.info("The model is loaded.")
    unfinished = await asyncio.to_thread(describe_journals, folder.path)
    if unfinished:
        logger.info("%s", unfinished)


async def record_step(
    config: Config, store: RunStore, tasks: TaskSplit, step: int, trainer_metrics: Metrics, times: Metrics
) -> dict[str, Any]:
    """Gathers the metrics of a step that has trained, and writes its record. The step then counts as done."""
    batch, groups = await load_batch(store, step)
    episodes = [episode for group in groups for episode in group]
    passing_rewards = full_rewards(episodes, tasks.train, store.oracle_rewards(), config.data.reward_key)

    async def metrics_of(some_groups: Sequence[Sequence[Episode]]) -> dict[str, Any]:
        found = {
            **step_metrics(some_groups),
            **group_metrics(some_groups, batch.advantages, passing_rewards),
            **staleness_metrics(some_groups, version=store.first_version() + step - 1),
        }
        if config.rollout.curriculum:
            found |= probe_metrics(some_groups, config.rollout.group_size)
            found["tokens_discarded"] = await asyncio.to_thread(_discarded_tokens, store, some_groups)
        return found

    metrics = {
        "step": step,
        **await metrics_of(groups),
        **trainer_metrics,
        "passed": [episode.id for episode in episodes if _passed_unaided(episode, passing_rewards)],
        "set_aside": batch.set_aside,
        "learning_rate": batch.learning_rate,
        "rollout_seconds": batch.rollout_seconds,
        **times,
        "seconds": round(batch.rollout_seconds + times["update_seconds"] + times["sync_seconds"], 3),
    }
    if config.data.is_mixture:
        by_source = groups_by_source(groups, tasks.train)
        metrics["sources"] = {name: {"groups": len(own), **await metrics_of(own)} for name, own in by_source.items()}
    store.record_step(metrics)
    return metrics


def _passed_unaided(episode: Episode, passing_rewards: Mapping[str, float]) -> bool:
    return has_passed(episode.outcome, passing_rewards[episode.task]) and not episode.outcome.prefix_turns


def _discarded_tokens(folder: RunFolder, groups: Sequence[Sequence[Episode]]) -> int:
    """The sampled tokens that `tokens_sampled` leaves out: those of errored episodes, and of earlier attempts.

    The tokens that an attempt has recovered from the one before it were sampled once, and count with the later attempt.
    """
    discarded = 0
    for group in groups:
        for last in group:
            attempts = [*(folder.episode(episode_id(last.rollout, each)) for each in range(1, last.attempt)), last]
            for earlier, later in pairwise(attempts):
                discarded += max(0, count_sampled(earlier.turns) - later.counts.get("tokens_recovered", 0))
            if last.outcome.reward is None:
                discarded += count_sampled(last.turns)
    return discarded


def prune_old_trials(store: RunStore, step: int, keep_steps: int) -> None:
    """Removes the trial folders of all but the last `keep_steps` steps.

    It goes back until it meets a step that is pruned already, because the setting may be new.
    """
    for old_step in range(step - keep_steps, -1, -1):
        if not store.prune_trials(old_step):
            break
    store.prune_trials(max(0, step - keep_steps - 1))  # That step's evaluation came after it was first pruned.
