"""Chooses the tasks that an evaluation scores, and those that a teacher tries."""

import logging
import threading
from dataclasses import replace
from pathlib import Path
from typing import Literal

from seatrial.base.errors import SetupError
from seatrial.config import Config
from seatrial.config.sections import Source, source_names
from seatrial.runs.records import TaskSplit
from seatrial.runs.store import RunStore
from seatrial.training.export import split_tasks

logger = logging.getLogger(__name__)

type ScoredSplit = Literal["held-out", "train", "all"]


def export_scored_tasks(
    config: Config, store: RunStore, which: ScoredSplit, weights_from: Path | None, stopped: threading.Event
) -> TaskSplit:
    """Records and returns a split whose `eval` has the tasks to score. `weights_from` is a checkpoint's run. Blocks."""
    if which == "train" and not config.data.train:
        raise SetupError("--split train: the config has no data.train.")
    has_history = bool(weights_from or config.run.continue_from)
    exported = _export_settings(config, which, has_history)
    split = split_tasks(exported, store, weights_from=weights_from, only_scores=True, stopped=stopped)
    if which == "held-out":
        _explain_held_out(config, split)
    elif which == "train":
        split = replace(split, train=(), eval=split.train, unscored=[])
    else:
        held_out = {task.name for task in split.eval}
        train = [replace(task, name=f"{task.name}~train") if task.name in held_out else task for task in split.train]
        split = replace(split, train=(), eval=(*split.eval, *train))
    if not split.eval:
        raise SetupError(f"--split {which}: no task is left to score.")
    store.replace_tasks(split)
    return split


def export_teachers_tasks(config: Config, store: RunStore, stopped: threading.Event) -> TaskSplit:
    """Records and returns the split that a training run with this config has. Blocks."""
    split = split_tasks(config, store, stopped=stopped)
    store.replace_tasks(split)
    logger.info("Tasks: %d to train on. The teacher never sees the %d held out.", len(split.train), _held_out(split))
    return split


def _export_settings(config: Config, which: ScoredSplit, has_history: bool) -> Config:
    """Names the sources if there are several, for the table by source. Leaves out training tasks that play no part."""
    data = config.data
    train = data.train
    if which == "held-out" and data.eval and not has_history:
        train = ()
    scored = {"held-out": data.eval or data.train, "train": data.train, "all": data.train + data.eval}[which]
    sources = {"train": train, "eval": data.eval}
    if data.is_mixture or len(scored) > 1:
        sources = {part: _named(each) for part, each in sources.items()}
    trainer = config.trainer
    if which == "all" or (data.eval and trainer.eval_max_tasks == 0):  # That 0 is meant for training.
        trainer = trainer.model_copy(update={"eval_max_tasks": None})
    return config.model_copy(update={"data": data.model_copy(update=sources), "trainer": trainer})


def _named(sources: tuple[Source, ...]) -> tuple[Source, ...]:
    names = source_names(sources)
    return tuple(source.model_copy(update={"name": name}) for source, name in zip(sources, names, strict=True))


def _explain_held_out(config: Config, split: TaskSplit) -> None:
    if not split.eval:
        raise SetupError("data.eval: there is no held-out task. Set data.eval, or score every task with --split all.")
    if not config.data.eval:
        logger.info(
            "Without data.eval, the tasks that a run holds out of data.train are scored: %d of %d. "
            "To score them all, add --split all.",
            len(split.eval),
            len(split.train) + _held_out(split),
        )
    elif split.unscored:
        logger.info("trainer.eval_max_tasks leaves out %d of the %d tasks.", len(split.unscored), _held_out(split))


def _held_out(split: TaskSplit) -> int:
    return len(split.eval) + len(split.unscored)
