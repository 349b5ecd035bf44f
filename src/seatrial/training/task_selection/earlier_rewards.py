"""Starts the curriculum from the rewards of an earlier run, evaluation or preview.

They are copied into the run's own folder before its first draw, so a resume does not depend on the earlier folder.
"""

import logging
from collections import defaultdict
from pathlib import Path

from seatrial.base.errors import SetupError
from seatrial.base.paths import display_path
from seatrial.config.sections import RolloutConfig
from seatrial.runs.folder import RunFolder
from seatrial.runs.reading import find_run, parse_episode_id, read_summary, settings
from seatrial.runs.records import RewardsByDigest, TaskSplit
from seatrial.runs.store import RunStore

logger = logging.getLogger(__name__)

_KEY = "rollout.curriculum_from"
_GROUPS_KEPT = 4
"""Of each task. Older groups hardly count in the curriculum's estimate."""


def copy_named_rewards(rollout: RolloutConfig, store: RunStore, tasks: TaskSplit) -> None:
    """For `rollout.curriculum_from`. Raises a `SetupError` if that folder says nothing about the training tasks."""
    if rollout.curriculum_from is None or store.has_begun:
        return
    if not rollout.curriculum:
        logger.warning("%s has no effect, because rollout.curriculum is false.", _KEY)
        return
    try:
        earlier = find_run(rollout.curriculum_from)
    except SetupError as error:
        raise SetupError(f"{_KEY}: {error}") from None
    if not _copy_rewards(earlier, store, tasks):
        raise SetupError(
            f"{_KEY}: {display_path(earlier.path)} has no training task with two or more graded rollouts at a "
            "temperature above 0. Name a run or a preview of these tasks, or an evaluation that has them in "
            "data.eval, with trainer.eval_samples=4 and trainer.eval_temperature=1."
        )


def copy_inherited_rewards(rollout: RolloutConfig, store: RunStore) -> None:
    """A run that continues another goes on with that run's curriculum, unless the user names another folder."""
    origin = store.origin()
    tasks = store.tasks()
    if rollout.curriculum and rollout.curriculum_from is None and origin and tasks:
        _copy_rewards(RunFolder(Path(origin.dir)), store, tasks)


def _copy_rewards(earlier: RunFolder, store: RunStore, tasks: TaskSplit) -> bool:
    """Returns whether there were any. Tasks are matched by content, since two sets may use one name."""
    found = _rewards_in(earlier)
    kept = {task.digest: found[task.digest][-_GROUPS_KEPT:] for task in tasks.train if task.digest in found}
    if kept:
        store.record_earlier_rewards(kept)
        logger.info("The curriculum starts with the rewards of %d tasks in %s.", len(kept), display_path(earlier.path))
    return bool(kept)


def _rewards_in(folder: RunFolder) -> RewardsByDigest:
    """Those that the folder itself started with, and then those of its own groups."""
    split = folder.tasks() or TaskSplit((), ())
    train_digests = {task.name: task.digest for task in split.train}
    digests = {"train": train_digests, "preview": train_digests}
    if settings(folder).get("trainer.eval_temperature"):  # Greedy rollouts agree, whatever the task.
        digests["eval"] = {task.name: task.digest for task in split.eval}

    groups: dict[tuple[str, str], dict[int, float]] = defaultdict(dict)
    for episode_id in folder.episode_ids():
        place = parse_episode_id(episode_id)
        episode = read_summary(folder, episode_id)
        if episode is None or episode.outcome.prefix_turns:
            continue
        if episode.outcome.in_baseline and episode.task in digests.get(place.kind, {}):
            digest = digests[place.kind][episode.task]
            groups[digest, place.group][place.member] = episode.outcome.reward or 0.0

    found = folder.earlier_rewards()
    for (digest, _), rewards in groups.items():
        if len(rewards) > 1:
            found.setdefault(digest, []).append(list(rewards.values()))
    return found
