"""Builds the objects with which a run samples and trains. They are built once, after preflight and the export."""

import asyncio
from dataclasses import dataclass
from pathlib import Path

from seatrial.config import Config
from seatrial.driver.endpoint_backend import EndpointBackend
from seatrial.gateway.chat import Chat
from seatrial.gateway.endpoints.model import EndpointModel
from seatrial.gateway.replies import ReplyParser
from seatrial.gateway.session import ServedModel
from seatrial.reporting.timing import StepClock, TimedSampler
from seatrial.rollout.pool import RolloutPool
from seatrial.rollout.recovery import at_run_date
from seatrial.runs.records import TaskSplit
from seatrial.runs.store import RunStore
from seatrial.trainer.protocols import Backend, Example
from seatrial.trainer.tokenizer import TokenizerSpec
from seatrial.training.batches import BatchCollector
from seatrial.training.task_selection.selector import TaskSelector
from seatrial.training.task_selection.teacher_episodes import copy_teacher_episodes
from seatrial.training.warm_start import demonstrations
from seatrial.training.weights import WeightManager


@dataclass(frozen=True)
class Components:
    """The Prefect tasks take from here what each function needs. No other code is handed the whole."""

    tasks: TaskSplit
    pool: RolloutPool
    batches: BatchCollector
    weights: WeightManager
    clock: StepClock
    demonstrations: list[Example]
    """What the warm start imitates. Empty if there is no warm start, or if it is done."""


async def build_components(
    config: Config,
    store: RunStore,
    backend: Backend,
    tokenizer: TokenizerSpec,
    tasks: TaskSplit,
    checkpoint: Path | None = None,
) -> Components:
    """Starts the gateway and nothing else, so the caller must stop the pool. `checkpoint` is one to evaluate."""
    store.record_tokenizer(tokenizer)
    clock = StepClock()
    chat = Chat(config.model, at_run_date(tokenizer, store))
    store.record_chat_template(chat.users_template)
    sampler = TimedSampler(backend.sampler, clock)
    model = ServedModel(chat, ReplyParser(chat), sampler, chat.context_tokens(config.rollout.max_context))
    if isinstance(backend, EndpointBackend):
        model = EndpointModel(chat, model.parser, sampler, model.context_tokens, backend.endpoint)

    examples = []
    if config.data.warm_start and not store.warm_start.exists():
        # Read now, so that a job with nothing to learn from is refused before a GPU starts.
        examples = await asyncio.to_thread(demonstrations, config.data.warm_start, model, config.data.reward_key, tasks)

    await asyncio.to_thread(copy_teacher_episodes, config, store, tasks.train, model)

    estimator = config.trainer.loss.advantage_estimator()
    selector = TaskSelector(
        store,
        tasks,
        config.run.seed,
        config.trainer.max_staleness,
        weights=config.data.weights,
        curriculum=config.rollout.curriculum,
        prefixes=config.rollout.prefixes,
    )
    pool = await RolloutPool.start(config, store, model, backend)
    batches = BatchCollector(config, store, pool, selector, estimator)
    weights = WeightManager(config, store, backend, before_restart=pool.halt, checkpoint=checkpoint)
    return Components(tasks, pool, batches, weights, clock, examples)
