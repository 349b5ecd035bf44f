"""Fine-tunes on the rewarded trials of a Harbor job, for a model that would never earn a reward unaided."""

import logging
import random
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import batched
from pathlib import Path
from typing import Any

from seatrial.base.errors import SetupError
from seatrial.base.paths import display_path
from seatrial.base.progress import Progress
from seatrial.gateway.chat import TemplateError
from seatrial.gateway.session import ServedModel
from seatrial.rollout.outcomes import main_reward_key
from seatrial.rollout.trajectories.imitation import imitated_turns
from seatrial.rollout.trajectories.model_calls import ModelCall, calls_in_chat, implied_tools, model_calls
from seatrial.rollout.trajectories.reading import Conversation, load_json, plain_chat, read_trajectory_file
from seatrial.runs.folder import RunFolder
from seatrial.runs.reading import EpisodeSummary, parse_episode_id, read_summary
from seatrial.runs.records import TaskSplit
from seatrial.trainer.config import WarmStartConfig
from seatrial.trainer.protocols import Backend, Batch, Example
from seatrial.trainer.turns import Turn

logger = logging.getLogger(__name__)

DEMONSTRATIONS = "demonstrations"
"""The folder in which `seatrial teach` puts the trials that it keeps."""
DEMONSTRATION_RECORD = "demonstration.json"
"""The file in each of those trials that has its task's name and digest, and its reward."""

_ROLES_REFUSED = "have roles that the chat template refuses, so they are taught as alternating user and assistant turns"
_NO_CALLS_IN_TEMPLATE = (
    "use tools, and the chat template has no tool calls that the gateway can read, so their calls are taught as text"
)
_NO_DEFINITIONS = (
    "call tools that they do not define, so their prompts list only the tools' names and arguments. "
    "For the prompts that the agent will send, add `agent.tool_definitions` to each trajectory"
)


def demonstrations(
    job: Path, model: ServedModel, reward_key: str | None = None, tasks: TaskSplit | None = None
) -> list[Example]:
    """Returns an example for each rewarded trial of a Harbor job. Raises a `SetupError` if there is none.

    A trial is skipped if Seatrial recorded it on a task that `tasks` holds out or leaves out.
    """
    examples = []
    skipped = Counter[str]()
    caveats = Counter[str]()
    barred = _BarredTasks(tasks or TaskSplit((), ()))
    for trial in trials_in(job):
        found = barred.reason(trial) or read_demonstration(trial, model, reward_key, caveats)
        if isinstance(found, str):
            skipped[found] += 1
        else:
            examples.append(found)
    summary = ", ".join(f"{count} {reason}" for reason, count in skipped.most_common()) or "none"
    if not examples:
        raise SetupError(
            f"data.warm_start: {display_path(job)} has no trial to learn from. Skipped: {summary}. "
            "Give the folder of a Harbor job, whose trials each have a result.json."
        )
    logger.info("Warm start: %d trials to learn from. Skipped: %s.", len(examples), summary)
    for caveat, count in caveats.items():
        logger.warning("Warm start: %d of the trials %s.", count, caveat)
    return examples


async def train_on_demonstrations(
    backend: Backend, examples: Sequence[Example], settings: WarmStartConfig, seed: int
) -> None:
    """Starts the backend, and fine-tunes its model on the examples. The result is version 0 of the run's weights."""
    rng = random.Random(seed)
    batches: list[tuple[Example, ...]] = []
    for _ in range(settings.epochs):
        batches += batched(rng.sample(examples, len(examples)), settings.batch_size)
    await backend.start()
    losses = []
    with Progress("warm start", len(batches)) as progress:
        for batch in batches:
            metrics = await backend.update(Batch(batch, settings.learning_rate, 1.0, supervised=True))
            losses.append(metrics.get("loss", float("nan")))
            progress.advance()
    logger.info("Warm start: the loss went from %.3f to %.3f in %d updates.", losses[0], losses[-1], len(losses))


def trials_in(job: Path) -> Iterator[Path]:
    """Yields the folder of each trial. Of a teacher's folder, it takes only the trials that were kept."""
    if any(job.glob(f"{DEMONSTRATIONS}/*/{DEMONSTRATION_RECORD}")):
        job = job / DEMONSTRATIONS
    for folder, folders, files in job.walk():
        folders.sort()
        # A job has a result.json too, and the first-task check's trials are the oracle's, not an agent's.
        if "result.json" in files and not any((folder / name / "result.json").exists() for name in folders):
            folders.clear()
            if not folder.name.startswith("check-"):
                yield folder


class _BarredTasks:
    """The tasks of a split that must not be imitated."""

    def __init__(self, tasks: TaskSplit) -> None:
        self._held_out_digests = {task.digest for task in tasks.eval}
        self._unscored_names = set(tasks.unscored) - {task.name for task in tasks.train}
        self._left_out = tasks.left_out
        self._digests_by_run: dict[Path, dict[tuple[bool, str], str]] = {}

    def reason(self, trial: Path) -> str | None:
        name, digest = self._task_of(trial)
        if digest in self._held_out_digests or name in self._unscored_names:
            return "of a held-out task"
        if self._left_out.get(digest) == "hackable":
            return "of a hackable task"
        return None

    def _task_of(self, trial: Path) -> tuple[str, str]:
        """Returns the task's name and digest. Both are empty for a trial that another program made."""
        if (trial / DEMONSTRATION_RECORD).exists():
            record = load_json(trial / DEMONSTRATION_RECORD)
            return record["task"], record["digest"]
        episode = _episode_of(trial)
        if episode is None:
            return "", ""
        run = trial.parent.parent
        if run not in self._digests_by_run:
            split = RunFolder(run).tasks() or TaskSplit((), ())
            digests = {(False, task.name): task.digest for task in split.train}
            self._digests_by_run[run] = digests | {(True, task.name): task.digest for task in split.eval}
        is_evaluation = parse_episode_id(episode.id).kind == "eval"
        return episode.task, self._digests_by_run[run].get((is_evaluation, episode.task), "")


def _episode_of(trial: Path) -> EpisodeSummary | None:
    """Returns the trial's episode, if the trial lies in a run folder."""
    return read_summary(RunFolder(trial.parent.parent), trial.name)


def read_demonstration(trial: Path, model: ServedModel, reward_key: str | None, caveats: Counter[str]) -> Example | str:
    """Returns the trial as an example, or the reason to skip it. Counts in `caveats` how it differs from a rollout."""
    try:
        if not _is_rewarded(load_json(trial / "result.json"), reward_key):
            return "not rewarded"
        episode = _episode_of(trial)
        if episode and episode.outcome.is_flagged:
            return "flagged for changing the tests"
        source = read_trajectory_file(trial)
        conversation = plain_chat(source)
        if conversation.summarization_count:
            return "with a summary"
        if not conversation.has_prompt:
            return "with no prompt"
        turns, caveat = _turns(model_calls(source), conversation, model)
    except SetupError as error:
        logger.debug("%s", error)
        return "unreadable"
    except TemplateError as error:
        logger.debug("%s: %s", display_path(trial), error)
        return "whose messages or calls the chat template cannot write"
    if not turns:
        return "with no reply"
    if any(turn.length > model.context_tokens for turn in turns):
        return "past rollout.max_context"
    if caveat:
        caveats[caveat] += 1
    return Example(turns, advantage=1.0)


def _turns(
    calls: list[ModelCall], conversation: Conversation, model: ServedModel
) -> tuple[tuple[Turn, ...], str | None]:
    """The turns to train on, and a caveat if their prompts are not those that the gateway would give."""
    uses_tools = any(call.tools or "tool_calls" in call.reply for call in calls)
    if not uses_tools:
        try:
            return imitated_turns(calls, model), None
        except TemplateError:
            return imitated_turns(calls_in_chat(conversation.messages), model), _ROLES_REFUSED
    if not model.parser.can_call_tools:
        return imitated_turns(calls_in_chat(conversation.messages), model), _NO_CALLS_IN_TEMPLATE
    if any(call.tools for call in calls):
        return imitated_turns(calls, model), None
    tools = implied_tools(calls)
    return imitated_turns([replace(call, tools=tools) for call in calls], model), _NO_DEFINITIONS


def _is_rewarded(result: Any, reward_key: str | None) -> bool:
    match result:
        case {"verifier_result": {"rewards": dict(rewards)}}:
            reward = rewards.get(main_reward_key(rewards, reward_key))
            return isinstance(reward, int | float) and reward > 0
    return False
