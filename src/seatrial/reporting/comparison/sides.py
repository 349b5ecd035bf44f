"""Reads one side of a comparison: the evaluation that a folder, or `FOLDER@STEP`, means."""

import os
import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from seatrial.base.errors import SetupError, first_line
from seatrial.base.files import read_json
from seatrial.base.paths import display_path
from seatrial.reporting.summaries import DAMAGE, schedule_dir
from seatrial.runs.best_checkpoint import OPTIMISTIC, best_checkpoint, best_evaluation
from seatrial.runs.folder import SIDE_RUNS, RunFolder
from seatrial.runs.reading import MetricsRecord, parse_episode_id, read_summary, settings
from seatrial.runs.schedules.folders import resolve_folder
from seatrial.runs.schedules.series import Series


@dataclass(frozen=True)
class ScoredTask:
    """One task of an evaluation."""

    name: str
    rewards: list[float]
    errors: int
    """How many of its samples errored, and so have no reward."""
    max_reward: float | None


@dataclass(frozen=True)
class Side:
    """One evaluation, with what is needed to tell whether it can be compared with another."""

    folder: Path
    step: int
    model: str
    tasks: dict[str, ScoredTask]
    """By the digest of the task's content."""
    settings: dict[str, Any]
    warnings: tuple[str, ...]


def read_side(name: str | Path) -> Side:
    """Raises a `SetupError` if `name` means no evaluation."""
    path, which = _split(str(name))
    path = schedule_dir(resolve_folder(path))
    try:
        return _read(path, which)
    except SetupError:
        raise
    except DAMAGE as error:
        raise SetupError(f"A record in {display_path(path)} is damaged: {first_line(error)}") from error


def _split(name: str) -> tuple[Path, str | None]:
    """Separates the folder from what follows its `@`, unless the whole name is that of a folder."""
    before, at, which = name.rpartition("@")
    if not at or os.path.exists(os.path.expanduser(name)):
        return Path(name), None
    if re.fullmatch(r"[0-9]{1,18}|best|latest", which):
        return Path(before), which
    if before and os.path.exists(os.path.expanduser(before)):
        raise SetupError(f"{name}: `@` must be followed by a step, `best` or `latest`.")
    return Path(name), None


def _read(path: Path, which: str | None) -> Side:
    warnings = []
    series = Series(path)
    marked = series.best()
    if marked and (which == "best" or (which is None and not RunFolder(path).exists)):
        run = RunFolder(series.path / marked["run"])
        which = str(marked["step"])
        if len(series.runs()) > 1:
            warnings.append(f"This is the best model of a schedule. {OPTIMISTIC}")
    else:
        run = _evaluated_run(path)
    evaluations = run.evals()
    if which == "best" and len(evaluations) > 1:
        warnings.append(f"This is the best step of its run. {OPTIMISTIC}")
    record = _choose_record(run, evaluations, which)
    if which is None and record["step"] < run.steps_done():
        warnings.append(f"The run is at step {run.steps_done()}, but was last evaluated at step {record['step']}.")
    scored = _what_was_scored(run)
    if scored.get("checkpoint") and scored.get("split") != "held-out":
        warnings.append("This checkpoint was scored on training tasks, which says little about new ones.")
    values = settings(run)
    model = str(scored.get("model") or values.get("model.name"))
    return Side(run.path, record["step"], model, _tasks(run, record), values, tuple(warnings))


def _evaluated_run(path: Path) -> RunFolder:
    """The run in `path`. Failing that, its newest scheduled run with a score, or its only evaluation."""
    own = RunFolder(path)
    if own.exists:
        own.header()
        return own
    scheduled = [run for run in Series(path).runs() if any(run.path.glob("evals/*.json"))]
    if scheduled:
        return scheduled[-1]
    evaluations = _side_evaluations(path)
    if len(evaluations) > 1:
        raise SetupError(f"{display_path(path)} holds several evaluations. Name one of them:{_listed(evaluations)}")
    if evaluations:
        return RunFolder(evaluations[0])
    return own.or_latest_inside()


def _side_evaluations(path: Path) -> list[Path]:
    return sorted({record.parents[1] for record in path.glob(f"{SIDE_RUNS}/*/evals/*.json")})


def _listed(folders: list[Path]) -> str:
    return "".join(f"\n  {display_path(folder)}" for folder in folders[-10:])


def _choose_record(run: RunFolder, evaluations: list[dict[str, Any]], which: str | None) -> MetricsRecord:
    if not evaluations:
        problem = f"{display_path(run.path)} has no finished evaluation."
        inside = _side_evaluations(run.path)
        if inside:
            raise SetupError(f"{problem} These evaluations lie inside it:{_listed(inside)}")
        raise SetupError(f"{problem} `seatrial eval` scores a model or a checkpoint.")
    if which is None or which == "latest":
        return evaluations[-1]
    if which == "best":
        kept = best_checkpoint(run)
        if kept is None:
            return best_evaluation(evaluations) or evaluations[-1]
        which = str(kept.step)
    by_step = {each["step"]: each for each in evaluations}
    if int(which) not in by_step:
        raise SetupError(f"{display_path(run.path)} was not evaluated at step {which}, only at {list(by_step)}.")
    return by_step[int(which)]


def _what_was_scored(run: RunFolder) -> dict[str, Any]:
    """An evaluation on its own records its model, checkpoint and split. A training run has no such record."""
    file = run.path / "evaluation.json"
    if not file.exists():
        return {}
    return dict(read_json(file))


def _tasks(run: RunFolder, record: MetricsRecord) -> dict[str, ScoredTask]:
    """Tasks with the same content are one task, whatever their names, so their rewards are pooled."""
    split = run.tasks()
    if split is None:
        raise SetupError(f"{display_path(run.path)} has no tasks.json, so its tasks cannot be matched with others.")
    samples = _samples(run, record)
    tasks: dict[str, ScoredTask] = {}
    for task in split.eval:
        own = samples.get(task.name, [])
        twin = tasks.get(task.digest, ScoredTask(task.name, [], 0, task.max_reward))
        rewards = [float(reward) for reward in own if reward is not None]
        tasks[task.digest] = ScoredTask(
            twin.name, twin.rewards + rewards, twin.errors + own.count(None), twin.max_reward
        )
    return tasks


def _samples(run: RunFolder, record: MetricsRecord) -> dict[str, list[float | None]]:
    """The reward of each sample, by the task's name. None stands for an error."""
    if "per_task" in record:
        return {each["name"]: each["rewards"] + [None] * len(each["errors"]) for each in record["per_task"]}
    # An older record has only each task's mean. That has to do where the episodes have been removed.
    means: dict[str, list[float | None]] = {name: [score] for name, score in record["scores"].items()}
    return means | _samples_of_episodes(run, record["step"])


def _samples_of_episodes(run: RunFolder, step: int) -> dict[str, list[float | None]]:
    ids = [path.stem for path in run.path.glob(f"episodes/e{step:06}-*.json")]
    last_attempts = {}
    for episode in sorted(ids, key=lambda each: parse_episode_id(each).attempt):
        name = parse_episode_id(episode)
        last_attempts[name.group, name.member] = episode
    samples = defaultdict(list)
    for episode in last_attempts.values():
        summary = read_summary(run, episode)
        if summary:
            samples[summary.task].append(summary.outcome.reward)
    return samples
