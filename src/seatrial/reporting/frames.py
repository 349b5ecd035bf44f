"""A run's records as pandas DataFrames."""

import re
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd

from seatrial.base.text import well_formed
from seatrial.runs.episodes import Episode, episode_id
from seatrial.runs.folder import RunFolder
from seatrial.runs.reading import MetricsRecord, find_run, numbers, parse_episode_id, was_applied
from seatrial.runs.records import TaskSplit
from seatrial.trainer.turns import count_sampled

_STEP_TYPES = {"step": "int64", "mean_reward": "float64", "graded": "Int64", "errored": "Int64", "seconds": "float64"}
_EVAL_TYPES = {"step": "int64", "avg_score": "float64", "standard_error": "float64", "tasks": "Int64"}
_EPISODE_TYPES = {
    "id": "string",
    "kind": "category",
    "step": "Int64",
    "group": "string",
    "member": "int64",
    "attempt": "int64",
    "last_attempt": "bool",
    "task": "string",
    "source": "string",
    "reward": "float64",
    "advantage": "float64",
    "trained": "bool",
    "masked": "bool",
    "broke_verifier": "bool",
    "flagged": "bool",
    "touched_tests": "string",
    "ending": "category",
    "cause": "category",
    "detail": "string",
    "turns": "int64",
    "prefix_turns": "int64",
    "tokens_sampled": "int64",
    "longest_context": "int64",
    "version": "Int64",
    "seconds": "float64",
}
_COUNTS = ("endings.", "errors.", "retries.", "counts.")
"""The columns that count events. A record leaves out a count that is 0."""


class Run:
    """A run's steps, evaluations and episodes as DataFrames.

    Each table is read when it is first used. To see what a live run has added since, open the run again.
    """

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self.path = folder.path
        self.state = folder.state()

    def __repr__(self) -> str:
        return f"<Run {self.path}: {self.state}>"

    @cached_property
    def steps(self) -> pd.DataFrame:
        return _frame([numbers(step) for step in self._folder.steps()], _STEP_TYPES)

    @cached_property
    def evals(self) -> pd.DataFrame:
        return _frame([numbers(each) for each in self._folder.evals()], _EVAL_TYPES)

    @cached_property
    def episodes(self) -> pd.DataFrame:
        """A row for each attempt. Reads every episode's file, one at a time."""
        rows = {name: _episode_row(self._folder.episode(name)) for name in self._folder.episode_ids()}
        step_of_group: dict[str, int] = {}
        for batch in self._folder.batches():
            step_of_group |= {parse_episode_id(group[0]).group: batch.step for group in batch.groups}
            applied = was_applied(self._folder.step(batch.step))
            for name, advantage in batch.advantages.items():
                if name in rows:
                    rows[name].update(advantage=advantage, trained=applied and advantage != 0)
        split = self._folder.tasks() or TaskSplit((), ())
        train_sources = {well_formed(task.name): task.source for task in split.train}
        eval_sources = {well_formed(task.name): task.source for task in split.eval}
        for name, row in rows.items():
            sources = eval_sources if row["kind"] == "eval" else train_sources
            row["source"] = sources.get(row["task"])
            row["step"] = step_of_group.get(row["group"], row["step"])
            rollout = name.rpartition("-a")[0]
            row["last_attempt"] = episode_id(rollout, row["attempt"] + 1) not in rows
        return _frame(list(rows.values()), _EPISODE_TYPES)


def open_run(path: str | Path) -> Run:
    """Takes no lock, so it works while the run goes on. Raises a `SetupError` if `path` is no run folder."""
    return Run(find_run(Path(path)))


def _episode_row(episode: Episode) -> dict[str, Any]:
    place = parse_episode_id(episode.id)
    outcome = episode.outcome
    turns = episode.turns
    return {
        "id": episode.id,
        "kind": place.kind,
        "step": place.number if place.kind == "eval" else None,
        "group": place.group,
        "member": place.member,
        "attempt": episode.attempt,
        "task": well_formed(episode.task),
        "reward": outcome.reward,
        "trained": False,
        "masked": outcome.masked,
        "broke_verifier": outcome.broke_verifier,
        "flagged": outcome.is_flagged,
        "touched_tests": well_formed("\n".join(outcome.touched_tests)),
        "ending": outcome.ending,
        "cause": outcome.cause,
        "detail": well_formed(outcome.detail),
        "turns": len(turns),
        "prefix_turns": outcome.prefix_turns,
        "tokens_sampled": count_sampled(turns),
        "longest_context": max((turn.length for turn in turns), default=0),
        "version": min((turn.version for turn in turns if turn.was_sampled), default=None),
        "seconds": episode.seconds,
        **numbers({"rewards": outcome.rewards, "counts": episode.counts}),
    }


def _frame(rows: Sequence[MetricsRecord], types: dict[str, str]) -> pd.DataFrame:
    """The columns in `types` are always there. Any other holds integers if all its values are."""
    columns = {}
    for name in dict.fromkeys([*types, *(name for row in rows for name in row)]):
        metric = re.sub(r"^sources\.[^.]+\.", "", name)
        default = 0 if metric.startswith(_COUNTS) else None
        values = [row.get(name, default) for row in rows]
        columns[well_formed(name)] = pd.Series(values, dtype=types.get(name) or _number_type(name, values))
    return pd.DataFrame(columns)


def _number_type(column: str, values: Sequence[Any]) -> str:
    if column.startswith("rewards.") or any(isinstance(value, float) for value in values):
        return "float64"
    return "Int64"
