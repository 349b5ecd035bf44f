"""Helpers with which the report, the DataFrames and the trackers read records, any of whose keys may be missing."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from seatrial.base.files import read_json
from seatrial.runs.folder import RunFolder
from seatrial.runs.records import Outcome

type MetricsRecord = Mapping[str, Any]
"""The metrics of a step or an evaluation. Any key but `step` may be absent or null."""

_EPISODE_ID = re.compile(r"(?P<group>(?P<letter>[dep])(?P<number>\d+).*)-m(?P<member>\d+)-a(?P<attempt>\d+)")
_KINDS = {"d": "train", "e": "eval", "p": "preview"}
_HEAD_BYTES = 16384


def find_run(path: Path) -> RunFolder:
    """The run in `path`, or the latest one inside it. Raises a `SetupError` if there is none."""
    folder = RunFolder(path.expanduser().absolute()).or_latest_inside()
    folder.header()
    return folder


def settings(folder: RunFolder) -> dict[str, Any]:
    """The run's config by dotted key. It is not validated, as another version may have written it."""
    path = folder.path / "config.json"
    if not path.exists():
        return {}
    return dict(flatten(read_json(path)))


def flatten(values: MetricsRecord, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Flattens nested dictionaries into dotted names and their values."""
    for name, value in values.items():
        if isinstance(value, dict):
            yield from flatten(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def without_task_results(record: MetricsRecord) -> dict[str, Any]:
    """An evaluation's record without the parts that have an entry for each task."""
    return {name: value for name, value in record.items() if name not in ("scores", "per_task")}


def numbers(record: MetricsRecord) -> dict[str, float]:
    """A record's numbers by dotted name, without the score of each task. A list gives its length."""
    found: dict[str, float] = {}
    for name, value in flatten(without_task_results(record)):
        if isinstance(value, list):
            found[name] = len(value)
        elif isinstance(value, int | float):
            found[name] = value
    return found


def series(records: Sequence[MetricsRecord], name: str) -> list[tuple[int, float]]:
    """The step and the value of one metric, from each record that has it."""
    return [(record["step"], record[name]) for record in records if record.get(name) is not None]


def total(records: Sequence[MetricsRecord], name: str) -> float:
    return sum(record.get(name) or 0 for record in records)


def tally(records: Sequence[MetricsRecord], name: str) -> Counter[str]:
    """Adds up a metric that holds counts by name, such as `errors`."""
    counts: Counter[str] = Counter()
    for record in records:
        counts.update(record.get(name) or {})
    return counts


@dataclass(frozen=True)
class EpisodeName:
    """The parts of an episode's id, such as `d0000012-m03-a1`."""

    kind: str
    group: str
    number: int
    """The number of the draw, or the step of the evaluation."""
    member: int
    attempt: int


def parse_episode_id(episode_id: str) -> EpisodeName:
    match = _EPISODE_ID.fullmatch(episode_id)
    if match is None:
        return EpisodeName("other", episode_id, 0, 0, 1)
    number, member, attempt = (int(match[name]) for name in ("number", "member", "attempt"))
    return EpisodeName(_KINDS[match["letter"]], match["group"], number, member, attempt)


@dataclass(frozen=True)
class EpisodeSummary:
    """An episode without its turns."""

    id: str
    task: str
    outcome: Outcome


def read_summary(folder: RunFolder, episode_id: str) -> EpisodeSummary | None:
    """Reads only the start of an episode's file, because the turns after it are large. None if the file is gone."""
    try:
        with (folder.path / "episodes" / f"{episode_id}.json").open("rb") as file:
            head, cut, rest = file.read(_HEAD_BYTES).partition(b', "turns": [')
            values = json.loads(head + b"}") if cut else {}
            if not {"task", "outcome"} <= values.keys():
                values = json.loads(head + cut + rest + file.read())
    except FileNotFoundError:
        return None
    return EpisodeSummary(episode_id, values["task"], Outcome(**values["outcome"]))


def was_applied(step: MetricsRecord) -> bool:
    """Whether the step is finished, and its update was not skipped."""
    return bool(step) and step.get("optimizer_steps") != 0
