"""Finds the preview that stands for a run's rollouts, and measures it."""

import statistics
from dataclasses import dataclass
from pathlib import Path

from seatrial.base.files import read_json
from seatrial.config import Config
from seatrial.config.resuming import StoredSettings
from seatrial.runs.folder import SIDE_RUNS, RunFolder
from seatrial.runs.records import TaskSplit
from seatrial.trainer.packing.branches import TurnTree
from seatrial.trainer.turns import TextTurn, count_sampled

_SHAPE_ROLLOUTS = (
    "model.",
    "agent.name",
    "agent.kwargs.",
    "agent.summarize",
    "data.train",
    "rollout.max_context",
    "rollout.max_tokens",
    "rollout.max_turns",
    "rollout.stop",
    "rollout.temperature",
    "sandbox.type",
    "trainer.backend",
    "trainer.device",
    "trainer.sampler",
)
"""The keys that decide how long a rollout is and takes. A preview counts only if it has the run's values for them."""


@dataclass(frozen=True)
class PreviewMeasurements:
    """The means of a preview's rollouts."""

    folder: Path
    rollouts: int
    tasks: int
    sampled_tokens: float
    sampled_tokens_error: float
    """The standard error of `sampled_tokens`, over tasks. It is 0 for a single task."""
    first_prompt_tokens: float
    distinct_tokens: float
    seconds: float
    at_once: int
    """How many of the rollouts ran at the same time."""
    episode_bytes: float
    trial_bytes: float


@dataclass(frozen=True)
class NoPreview:
    """Says that no preview stands for the run."""

    other_settings: tuple[str, ...] = ()
    """The keys in which the newest preview of this run's folder differs, if there is one."""


def find_preview(config: Config, run_dir: Path, tasks: TaskSplit) -> PreviewMeasurements | NoPreview:
    """Measures the newest preview that has the run's model, agent, limits and tasks.

    The folders beside `run_dir` are searched too, because a new learning rate alone gives a run another default folder.
    """
    headers = [*run_dir.parent.glob(f"*/{SIDE_RUNS}/*-preview/run.json")]
    headers += Path.cwd().glob(f"runs/*/{SIDE_RUNS}/*-preview/run.json")
    folders = sorted({header.parent for header in headers}, key=lambda path: path.name, reverse=True)
    nearest = NoPreview()
    for path in folders:
        stored = StoredSettings.of(path)
        if stored is None or read_json(path / "run.json").get("state") != "completed":
            continue
        differing = tuple(key for key in stored.changes(config) if key.startswith(_SHAPE_ROLLOUTS))
        if differing:
            if path.parent.parent == run_dir and not nearest.other_settings:
                nearest = NoPreview(differing)
            continue
        measurements = _measure(RunFolder(path), stored.as_of_now()["rollout.concurrency"], tasks)
        if measurements:
            return measurements
    return nearest


def _measure(preview: RunFolder, concurrency: int, tasks: TaskSplit) -> PreviewMeasurements | None:
    """Uses only the graded rollouts with sampled tokens, on tasks that the run has in just that form."""
    previewed = preview.tasks()
    if previewed is None:
        return None
    digests = {task.digest for task in tasks.train + tasks.eval}
    names = {task.name for task in previewed.train if task.digest in digests}
    all_episodes = [preview.episode(name) for name in preview.episode_ids()]
    graded = [episode for episode in all_episodes if episode.task in names and episode.outcome.reward is not None]
    episodes = [episode for episode in graded if count_sampled(episode.turns)]
    if not episodes or isinstance(episodes[0].turns[0], TextTurn):  # An endpoint's model is not the run's.
        return None

    sampled_by_task: dict[str, list[int]] = {}
    for episode in episodes:
        sampled_by_task.setdefault(episode.task, []).append(count_sampled(episode.turns))
    task_means = [statistics.fmean(counts) for counts in sampled_by_task.values()]
    error = 0.0
    if len(task_means) > 1:
        error = statistics.stdev(task_means) / len(task_means) ** 0.5
    return PreviewMeasurements(
        folder=preview.path,
        rollouts=len(episodes),
        tasks=len(task_means),
        sampled_tokens=statistics.fmean(task_means),
        sampled_tokens_error=error,
        first_prompt_tokens=statistics.fmean(episode.turns[0].prompt_length for episode in episodes),
        distinct_tokens=statistics.fmean(TurnTree(episode.turns).distinct_tokens for episode in episodes),
        seconds=statistics.fmean(episode.seconds for episode in episodes),
        at_once=min(concurrency, len({episode.rollout for episode in all_episodes})),
        episode_bytes=_disk_bytes(preview.path / "episodes") / len(all_episodes),
        trial_bytes=statistics.fmean(_disk_bytes(preview.trials / episode.id) for episode in episodes),
    )


def _disk_bytes(folder: Path) -> int:
    """Counts whole blocks, as `du` does, because a trial is mostly small files and folders."""
    return sum(512 * path.lstat().st_blocks for path in folder.glob("**/*"))
