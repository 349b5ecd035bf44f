"""Compares the tasks of a resumed run with those that it began with."""

import logging
from collections.abc import Sequence
from dataclasses import replace

from seatrial.base.errors import SetupError
from seatrial.base.paths import display_path
from seatrial.runs.folder import RunFolder
from seatrial.runs.reading import parse_episode_id, read_summary
from seatrial.runs.records import TaskRef, TaskSplit
from seatrial.runs.resuming.commands import new_run_command

logger = logging.getLogger(__name__)


def resumed_split(folder: RunFolder, before: TaskSplit, now: TaskSplit) -> tuple[TaskSplit, list[str]]:
    """The split to go on with, and the unused episodes that repairs have made out of date.

    A task may have been edited if no episode of it was trained on or scored. The same row may have been exported anew,
    as happens once the cache is deleted. Any other change is a `SetupError`.
    """
    now = _without_repaired_leftovers(before, now)
    outdated = []
    repaired = dict(before.repaired)
    for part, old, new in (("train", before.train, now.train), ("eval", before.eval, now.eval)):
        change = _change_of_names(old, new)
        if change:
            raise _refusal(folder, part, change)
        changed = {task: other for task, other in zip(old, new, strict=True) if task.digest != other.digest}
        edited = {task.name for task in changed}
        same_rows = {task.name for task in changed if task.row_export and task.row_export == changed[task].row_export}
        if edited:
            outdated += _unused_episodes(folder, part, edited, same_rows)
        if same_rows:
            logger.warning(
                "data.%s: %d tasks come from the same rows as before, but their files differ, such as those of %s. "
                "The run goes on with the new files.",
                part,
                len(same_rows),
                min(same_rows),
            )
        if part == "train":
            repaired |= dict.fromkeys(edited, _first_step_without_batch(folder))
    return replace(now, left_out=before.left_out, repaired=repaired), outdated


def _without_repaired_leftovers(before: TaskSplit, now: TaskSplit) -> TaskSplit:
    """A task that was left out as broken stays out once it is repaired: one more task would change every draw."""
    train_names = {task.name for task in before.train}
    eval_names = {task.name for task in before.eval}
    new_train = {task for task in now.train if task.name not in train_names}
    new_eval = {task for task in now.eval if task.name not in eval_names}
    no_longer_broken = before.left_out.keys() - now.left_out.keys()
    if len(new_train) + len(new_eval) > len(no_longer_broken):
        return now
    train = tuple(task for task in now.train if task not in new_train)
    held_out = tuple(task for task in now.eval if task not in new_eval)
    return replace(now, train=train, eval=held_out)


def _change_of_names(old: Sequence[TaskRef], new: Sequence[TaskRef]) -> str | None:
    old_names = [task.name for task in old]
    new_names = [task.name for task in new]
    if old_names == new_names:
        return None
    changed = min(set(old_names) ^ set(new_names), default=None)
    if changed is None:
        return "the order differs"
    if changed in old_names:
        return f"{changed} was removed"
    return f"{changed} was added"


def _unused_episodes(folder: RunFolder, part: str, edited: set[str], same_rows: set[str]) -> list[str]:
    """Raises a `SetupError` if a graded episode of an edited task is in a batch or in a finished evaluation.

    The tasks of `same_rows` are exempt, because the user has no way to put their earlier files back.
    """
    taken_groups = {parse_episode_id(group[0]).group for batch in folder.batches() for group in batch.groups}
    evaluated_steps = {each["step"] for each in folder.evals()}
    unused = []
    for episode_id in folder.episode_ids():
        place = parse_episode_id(episode_id)
        episode = read_summary(folder, episode_id)
        if place.kind != part or episode is None or episode.task not in edited:
            continue
        is_used = place.group in taken_groups if part == "train" else place.number in evaluated_steps
        if not is_used:
            unused.append(episode_id)
        elif episode.outcome.shows_working_task and episode.task not in same_rows:
            use = "trained on" if part == "train" else "scored"
            raise _refusal(folder, part, f"{episode.task} was edited, and has been {use}")
    return unused


def _first_step_without_batch(folder: RunFolder) -> int:
    step = folder.steps_done() + 1
    while folder.batch(step):
        step += 1
    return step


def _refusal(folder: RunFolder, part: str, change: str) -> SetupError:
    return SetupError(
        f"data.{part}: the task set has changed since {display_path(folder.path)} began: {change}. "
        f"Put the tasks back to resume, or use another run.dir.\n{new_run_command(folder)}"
    )
