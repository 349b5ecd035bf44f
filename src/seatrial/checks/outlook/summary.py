"""Logs the outlook at the end of `seatrial check`, and adds it to the check's JSON."""

import logging
import shutil
from dataclasses import asdict, replace
from pathlib import Path

from seatrial.base.files import read_json, write_json
from seatrial.checks.outlook.cost import describe_cost, estimate_cost
from seatrial.checks.outlook.held_out import describe_held_out, detectable_gain
from seatrial.checks.outlook.previews import NoPreview, find_preview
from seatrial.checks.verdicts import known_bad
from seatrial.config import Config
from seatrial.runs.folder import RunFolder
from seatrial.runs.records import TaskSplit
from seatrial.runs.resuming.advice import resume_problems
from seatrial.runs.store import RunStore
from seatrial.trainer.protocols import Readiness

logger = logging.getLogger(__name__)


def report_outlook(
    config: Config, check: RunStore, tasks: TaskSplit, trainer: Readiness, json_file: Path | None
) -> list[str]:
    """Returns the lines that it logged. `check` is the check's own folder, which lies inside the run's."""
    run_dir = check.path.parent.parent
    tasks = _as_trained(config, check, tasks)
    lines = describe_held_out(config, tasks)
    preview = find_preview(config, run_dir, tasks)
    cost = None
    if isinstance(preview, NoPreview):
        lines.append(_how_to_get_an_estimate(preview))
    else:
        cost = estimate_cost(config, trainer, preview, len(tasks.eval))
        lines += describe_cost(config, cost, preview)
    for line in lines:
        logger.info("%s", line)

    run = RunFolder(run_dir)
    if cost and not run.exists and cost.disk_bytes > shutil.disk_usage(run_dir).free:
        logger.warning("The disk has less room than that. run.keep_trials and trainer.keep_checkpoints save space.")
    problems = resume_problems(run, config.in_folder(run_dir))
    if problems:
        logger.warning("`seatrial run` would refuse these settings. %s", "\n".join(problems))
    if json_file:
        held_out = {"tasks": len(tasks.eval), "detectable_difference": detectable_gain(config, tasks)}
        estimate = asdict(cost) if cost else None
        write_json(json_file, read_json(json_file) | {"held_out": held_out, "estimate": estimate})
    return lines


def _as_trained(config: Config, check: RunStore, tasks: TaskSplit) -> TaskSplit:
    """Returns the tasks that a run would take. An audit has them all, and may just have found some of them unsound."""
    unsound = known_bad(config, check)
    train = tuple(task for task in tasks.train if task.digest not in unsound)
    held_out = tuple(task for task in tasks.eval if task.digest not in unsound)
    scored = held_out[: config.trainer.eval_max_tasks]
    unscored = [*tasks.unscored, *(task.name for task in held_out[len(scored) :])]
    return replace(tasks, train=train, eval=scored, unscored=unscored)


def _how_to_get_an_estimate(missing: NoPreview) -> str:
    line = "For an estimate of tokens, disk and GPU hours, run `seatrial preview` with these settings, and check again."
    if missing.other_settings:
        line += f" The last preview had another {', '.join(missing.other_settings)}."
    return line
