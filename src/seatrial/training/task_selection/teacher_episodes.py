"""Finds a teacher's successful episode of each training task, in the Harbor trials of `rollout.prefixes_from`.

They are tokenized and copied into the run's folder before its first draw, so a resume does not depend on those trials.
"""

import logging
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from seatrial.base.errors import SetupError
from seatrial.base.paths import describe_missing, display_path
from seatrial.config import Config
from seatrial.gateway.session import ServedModel
from seatrial.rollout.outcomes import main_reward_key
from seatrial.rollout.trajectories.reading import load_json
from seatrial.runs.episodes import Episode
from seatrial.runs.folder import SIDE_RUNS
from seatrial.runs.reading import parse_episode_id
from seatrial.runs.records import Outcome, TaskRef
from seatrial.runs.store import RunStore
from seatrial.training.warm_start import read_demonstration, trials_in

logger = logging.getLogger(__name__)

_KEY = "rollout.prefixes_from"


def copy_teacher_episodes(config: Config, store: RunStore, tasks: Sequence[TaskRef], model: ServedModel) -> None:
    """Blocks. Raises a `SetupError` if no trial can give any training task a prefix."""
    job = config.rollout.prefixes_from
    # Of the side runs, only a check has a reason to read the trials. An evaluation must work once they are gone.
    only_samples = store.path.parent.name == SIDE_RUNS and not store.path.name.endswith("-check")
    if job is None or store.has_begun or only_samples:
        return
    if not config.rollout.prefixes:
        logger.warning("%s has no effect, because rollout.prefixes is false.", _KEY)
        return
    if not job.exists():
        raise SetupError(f"{_KEY}: {describe_missing(job)}")
    index = _TaskIndex(tasks)
    best: dict[str, Episode] = {}
    skipped = Counter[str]()
    for trial in trials_in(job):
        found = _episode_of(trial, index, config, model)
        if isinstance(found, str):
            skipped[found] += 1
        else:
            best[found.task] = max(best.get(found.task, found), found, key=_merit)
    summary = ", ".join(f"{count} {reason}" for reason, count in skipped.most_common()) or "none"
    if not best:
        raise SetupError(
            f"{_KEY}: {display_path(job)} has no rewarded trial of a training task to start from. Skipped: {summary}. "
            "Give the folder of a Harbor job of this agent on these tasks, whose trials each have a result.json."
        )
    for episode in best.values():
        store.record_teacher_episode(episode)
    logger.info("Prefixes: the teacher has solved %d of %d tasks. Skipped trials: %s.", len(best), len(tasks), summary)


class _TaskIndex:
    """Finds the training task that a trial ran."""

    def __init__(self, tasks: Sequence[TaskRef]) -> None:
        self._by_digest = {task.digest: task for task in tasks}
        self._by_name = {task.name: task for task in tasks}
        self._by_folder = defaultdict(list)
        for task in tasks:
            self._by_folder[Path(task.path).name].append(task)

    def find(self, trial: Path, result: dict[str, Any]) -> TaskRef | None:
        """A trial that Seatrial collected has its task's digest. Any other has only a name."""
        if (trial / "demonstration.json").exists():
            match load_json(trial / "demonstration.json"):
                case {"digest": str(digest)}:
                    return self._by_digest.get(digest)
        if parse_episode_id(trial.name).kind == "eval":  # A held-out task may have a training task's name.
            return None
        name = str(result.get("task_name"))
        if name in self._by_name:
            return self._by_name[name]
        alike = self._by_folder.get(name.rpartition("/")[2], [])
        if len(alike) == 1:
            return alike[0]
        return None


def _episode_of(trial: Path, index: _TaskIndex, config: Config, model: ServedModel) -> Episode | str:
    """Returns the trial as an episode in the model's tokens, or the reason to skip it."""
    try:
        result = load_json(trial / "result.json")
        task = index.find(trial, result) if isinstance(result, dict) else None
    except SetupError as error:
        logger.debug("%s", error)
        return "unreadable"
    if task is None:
        return "of no training task"
    example = read_demonstration(trial, model, config.data.reward_key, Counter())
    if isinstance(example, str):
        return example
    if len(example.turns) < 2:
        return "with a single turn"
    if len(example.turns) > config.rollout.max_turns:  # A prefix would leave the policy too few turns to finish.
        return "past rollout.max_turns"
    rewards = result["verifier_result"]["rewards"]
    reward = float(rewards[main_reward_key(rewards, config.data.reward_key)])
    return Episode(trial.name, 1, task.name, 0, Outcome("finished", reward), example.turns, 0.0)


def _merit(episode: Episode) -> tuple[float, int]:
    """The highest reward is best, and then the fewest turns."""
    return episode.outcome.reward or 0.0, -len(episode.turns)
