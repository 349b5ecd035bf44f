"""Fine-tunes on the rewarded trials of a Harbor job, for a model that would never earn a reward unaided."""

import asyncio
import logging
import random
from collections import Counter
from collections.abc import Iterator
from itertools import batched
from pathlib import Path
from typing import Any

from seatrial.errors import SetupError
from seatrial.loop.active import ActiveRun
from seatrial.paths import shown
from seatrial.progress import Progress
from seatrial.rollout.chat import Chat, TemplateError
from seatrial.rollout.outcomes import main_key
from seatrial.rollout.session import Model
from seatrial.rollout.trajectories import Conversation, load_json, read_conversation
from seatrial.trainer.protocols import Batch, Example, Turn

logger = logging.getLogger(__name__)


async def read_examples(run: ActiveRun) -> None:
    """Part of the export, so that a job with nothing to learn from is refused before a GPU starts."""
    if (job := run.config.data.warm_start) and not run.store.warm_start.exists():
        run.demonstrations = await asyncio.to_thread(demonstrations, job, run.runtime.model, run.config.data.reward_key)


def demonstrations(job: Path, model: Model, reward_key: str | None = None) -> list[Example]:
    examples, skipped = [], Counter[str]()
    for trial in _trials(job):
        if isinstance(found := _demonstration(trial, model, reward_key), str):
            skipped[found] += 1
        else:
            examples.append(found)
    summary = ", ".join(f"{count} {reason}" for reason, count in skipped.most_common()) or "none"
    if not examples:
        raise SetupError(
            f"data.warm_start: {shown(job)} has no trial to learn from. Skipped: {summary}. "
            "Give the folder of a Harbor job, whose trials each have a result.json."
        )
    logger.info("Warm start: %d trials to learn from. Skipped: %s.", len(examples), summary)
    return examples


async def warm_start(run: ActiveRun) -> None:
    """Its checkpoint is version 0 of the run. It is whole or absent, so a warm start that is cut short begins anew."""
    settings, weights = run.config.trainer.warm_start, run.weights
    if not run.store.warm_start.exists():
        rng, examples = random.Random(run.config.run.seed), run.demonstrations
        epochs = [rng.sample(examples, len(examples)) for _ in range(settings.epochs)]
        batches = [batch for epoch in epochs for batch in batched(epoch, settings.batch_size)]
        await weights.backend.start()
        losses = []
        with Progress("warm start", len(batches)) as progress:
            for batch in batches:
                metrics = await weights.backend.update(Batch(batch, settings.learning_rate, 1.0, supervised=True))
                losses.append(metrics.get("loss", float("nan")))
                progress.advance()
        await weights.save(run.store.warm_start)
        logger.info("Warm start: the loss went from %.3f to %.3f in %d updates.", losses[0], losses[-1], len(losses))
        run.demonstrations = []
    weights.initial = run.store.warm_start


def _trials(job: Path) -> Iterator[Path]:
    for folder, folders, files in job.walk():
        folders.sort()
        # A job has a result.json too, and the first-task check's trials are the oracle's, not an agent's.
        if "result.json" in files and not any((folder / name / "result.json").exists() for name in folders):
            folders.clear()
            if not folder.name.startswith("check-"):
                yield folder


def _demonstration(trial: Path, model: Model, reward_key: str | None) -> Example | str:
    """The trial as an example, or why it is none."""
    try:
        if not _is_rewarded(load_json(trial / "result.json"), reward_key):
            return "not rewarded"
        conversation = read_conversation(trial)
        if conversation.summarization_count:
            return "with a summary"
        if not conversation.has_prompt:
            return "with no prompt"
        turns = tuple(_turns(conversation, model.chat))
    except (SetupError, TemplateError) as error:
        logger.debug("%s", error)
        return "unreadable"
    if not turns:
        return "with no reply"
    too_long = any(turn.length > model.context_tokens for turn in turns)
    return "past rollout.max_context" if too_long else Example(turns, advantage=1.0)


def _is_rewarded(result: Any, reward_key: str | None) -> bool:
    match result:
        case {"verifier_result": {"rewards": dict(rewards)}}:
            reward = rewards.get(main_key(rewards, reward_key))
            return isinstance(reward, int | float) and reward > 0
    return False


def _turns(conversation: Conversation, chat: Chat) -> Iterator[Turn]:
    """Each reply as the model would have to write it, after the prompt that it would be given."""
    messages = conversation.messages
    for index in range(1, len(messages), 2):
        prompt, whole = chat.render(messages[:index]), chat.render(messages[: index + 1], reply=False)
        reply = (
            whole.removeprefix(prompt) if whole.startswith(prompt) else messages[index]["content"] + chat.end_of_turn
        )
        tokens = chat.encode(reply.rstrip(), at_start=False)
        yield Turn(chat.encode(prompt, at_start=True), tokens, None, "stop", 0)
