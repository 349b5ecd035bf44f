"""Exports a run's sources as Harbor tasks, splits them, and records the split."""

import logging
import threading
from functools import partial
from pathlib import Path

from seatrial.checks.task_problems import find_unusable
from seatrial.checks.verdicts import known_bad
from seatrial.config import Config
from seatrial.data.harbor_tasks.canaries import warn_of_canaries
from seatrial.data.snapshots import QuerySnapshots
from seatrial.data.split import export_split
from seatrial.fix_tasks.rows.exporter import fix_exporter
from seatrial.runs.records import TaskSplit
from seatrial.runs.store import RunStore
from seatrial.training.lineage.task_history import task_history
from seatrial.training.task_selection.earlier_rewards import copy_named_rewards

logger = logging.getLogger(__name__)


def export_tasks(
    config: Config,
    store: RunStore,
    *,
    keep_broken: bool = False,
    trains: bool = True,
    stopped: threading.Event | None = None,
) -> TaskSplit:
    """Returns the tasks to train on and to evaluate on. Blocks.

    With `keep_broken`, only the tasks of `data.exclude` are left out, because an audit of all tasks follows.
    Without `trains`, the training set is not searched for benchmark canaries.
    Setting `stopped` ends an export of fix tasks early.
    """
    split = split_tasks(config, store, begun=store.tasks_if_begun(), keep_broken=keep_broken, stopped=stopped)
    split = store.record_tasks(split)
    logger.info("Tasks: %d to train on, %d held out.", len(split.train), len(split.eval))
    if trains:
        warn_of_canaries(split.train)
        copy_named_rewards(config.rollout, store, split)
    return split


def split_tasks(
    config: Config,
    store: RunStore,
    *,
    begun: TaskSplit | None = None,
    keep_broken: bool = False,
    weights_from: Path | None = None,
    only_scores: bool = False,
    stopped: threading.Event | None = None,
) -> TaskSplit:
    """Exports and splits the tasks, and records nothing. `begun` is the split of a training run that is resumed.

    `weights_from` is the folder of the run whose checkpoint is to be evaluated.
    With `only_scores`, the training set may be empty.
    """
    snapshots = QuerySnapshots(config)
    fix = fix_exporter(config.sandbox, stopped)
    earlier = task_history(store, weights_from or config.run.continue_from)
    if keep_broken:
        return export_split(config.data, eval_max_tasks=None, bad=None, snapshots=snapshots, earlier=earlier, fix=fix)
    return export_split(
        config.data,
        eval_max_tasks=config.trainer.eval_max_tasks,
        bad=known_bad(config, store),
        snapshots=snapshots,
        earlier=earlier,
        fix=fix,
        find_unusable=partial(find_unusable, config, begun),
        begun=begun,
        only_scores=only_scores,
    )
