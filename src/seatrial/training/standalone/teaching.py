"""`seatrial teach`: collects a served model's rewarded episodes on the training tasks, for `data.warm_start`."""

import asyncio
import shlex
import shutil
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import count
from pathlib import Path
from typing import Any

from seatrial.base.errors import SeatrialError
from seatrial.base.files import link_or_copy, new_folder, write_json
from seatrial.base.paths import display_path
from seatrial.config import Config
from seatrial.config.resuming import has_begun
from seatrial.data.split import drawn_task
from seatrial.reporting.metrics import has_passed
from seatrial.rollout.attempts import Rollout
from seatrial.rollout.pool import RolloutPool, seed_for
from seatrial.runs.episodes import Episode
from seatrial.runs.records import TaskRef
from seatrial.runs.store import RunStore
from seatrial.training.full_rewards import full_rewards
from seatrial.training.warm_start import DEMONSTRATION_RECORD, DEMONSTRATIONS

type Tries = Mapping[TaskRef, Sequence[Episode]]


async def collect_demonstrations(
    config: Config, store: RunStore, pool: RolloutPool, tasks: Sequence[TaskRef], most_tasks: int, most_tries: int
) -> dict[str, Any]:
    """Tries each task until the teacher passes it, and keeps the task's best episode. Returns what was found.

    It takes the tasks in the order in which a run draws them. Raises a `SeatrialError` if it has no episode to keep.
    """
    drawn = (drawn_task(tasks, config.run.seed, draw) for draw in range(min(most_tasks, len(tasks))))
    rollouts: dict[TaskRef, list[Rollout]] = {task: [] for task in {task.digest: task for task in drawn}.values()}
    unsolved = list(rollouts)
    tries: Tries = {}
    for number in range(most_tries):
        for task in unsolved:
            rollouts[task].append(_rollout(config, task, number))
        # The earlier tries are only read back. They are here so that the share of errors is that of the whole job.
        groups = await pool.collect(list(rollouts.values()), f"teacher, try {number + 1}", excused_tasks=1)
        tries = dict(zip(rollouts, groups, strict=True))
        unsolved = await asyncio.to_thread(_worth_another_try, config, store, tries, unsolved)
        if not unsolved:
            break

    best = {task: episode for task, episodes in tries.items() if (episode := _best(episodes))}
    episodes = [episode for group in tries.values() for episode in group]
    skipped = Counter(filter(None, map(_why_not_kept, episodes)))
    if not best:
        raise SeatrialError(
            f"The teacher has no episode to learn from. Of its {len(episodes)} episodes: {_counts(skipped)}. "
            f"They are in {display_path(store.trials)}. Raise the limits that it hit, raise --tries, or serve a "
            "stronger model. `seatrial check --all` shows whether the tasks can be solved."
        )
    folder = store.path / DEMONSTRATIONS
    await asyncio.to_thread(_write_demonstrations, folder, store.trials, best)
    return {
        "dir": str(store.path),
        "warm_start": str(folder),
        "tasks": len(tries),
        "episodes": len(episodes),
        "demonstrations": len(best),
        "skipped": dict(skipped),
        "unsolved": sorted(task.name for task in tries if task not in best),
    }


def training_command(student: Config, arguments: Sequence[str], warm_start: str) -> str:
    """The command that trains with these demonstrations. `arguments` are those that chose the student's config."""
    added = {"data.warm_start": warm_start}
    names_its_folder = not student.origins.config_name
    if names_its_folder and has_begun(student.run_dir):  # A run that has begun cannot take a warm start.
        folders = (student.run_dir.with_name(f"{student.run_dir.name}-{number}") for number in count(2))
        added["run.dir"] = str(next(folder for folder in folders if not folder.exists()))
    kept = [argument for argument in arguments if argument.partition("=")[0] not in added]
    return shlex.join(["seatrial", "run", *kept, *(f"{key}={value}" for key, value in added.items())])


def describe_teaching(result: Mapping[str, Any]) -> list[str]:
    return [
        f"The teacher has a demonstration for {result['demonstrations']} of {result['tasks']} tasks, "
        f"from {result['episodes']} episodes. Left out: {_counts(result['skipped'])}.",
        f"data.warm_start={result['warm_start']}",
        f"To train with them: {result['command']}",
    ]


def _rollout(config: Config, task: TaskRef, number: int) -> Rollout:
    """It is named after the task's content, so it is still found when other tasks come or go."""
    seed = seed_for(config.run.seed, task.digest, number)
    return Rollout(f"p0-{task.digest[:16]}-m{number:02}", task, config.rollout.temperature, seed, is_evaluation=True)


def _worth_another_try(config: Config, store: RunStore, tries: Tries, tasks: Sequence[TaskRef]) -> list[TaskRef]:
    episodes = [episode for group in tries.values() for episode in group]
    passing = full_rewards(episodes, list(tries), store.oracle_rewards(), config.data.reward_key)
    unsolved = []
    for task in tasks:
        best = _best(tries[task])
        last = tries[task][-1].outcome
        is_solved = best is not None and has_passed(best.outcome, passing[best.task])
        is_broken = last.reward is None and not last.retryable
        if not is_solved and not is_broken:
            unsolved.append(task)
    return unsolved


def _best(episodes: Sequence[Episode]) -> Episode | None:
    usable = [episode for episode in episodes if _why_not_kept(episode) is None]
    return max(usable, key=lambda episode: episode.outcome.reward or 0.0, default=None)


def _why_not_kept(episode: Episode) -> str | None:
    outcome = episode.outcome
    if outcome.reward is None:
        return f"errored ({outcome.cause})"
    if outcome.is_flagged:
        return "flagged for changing the tests"
    if outcome.reward > 0:
        return "with a summary" if episode.counts.get("summarizations") else None
    if any(turn.finish_reason == "length" for turn in episode.turns):
        return "not rewarded (cut off at rollout.max_tokens)"
    if outcome.ending != "finished":
        return f"not rewarded ({outcome.ending})"
    return "not rewarded"


def _counts(reasons: Mapping[str, int]) -> str:
    return ", ".join(f"{number} {reason}" for reason, number in Counter(reasons).most_common()) or "none"


def _write_demonstrations(folder: Path, trials: Path, best: Mapping[TaskRef, Episode]) -> None:
    with new_folder(folder) as partial:
        for task, episode in best.items():
            shutil.copytree(
                trials / episode.id, partial / episode.id, ignore=_special_files, copy_function=link_or_copy
            )
            record = {"task": task.name, "digest": task.digest, "reward": episode.outcome.reward}
            write_json(partial / episode.id / DEMONSTRATION_RECORD, record, sync=False)


def _special_files(folder: str, names: list[str]) -> list[str]:
    """The teacher's commands may have left links or pipes among the trial's logs."""
    paths = [Path(folder, name) for name in names]
    return [path.name for path in paths if path.is_symlink() or not (path.is_file() or path.is_dir())]
