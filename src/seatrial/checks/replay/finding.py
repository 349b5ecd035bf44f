"""Finds the episode to replay, its task, and the settings that it ran with."""

import difflib
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from pydantic import ValidationError

from seatrial.base.errors import SetupError, first_line
from seatrial.base.files import folder_digest
from seatrial.base.paths import describe_missing, display_path
from seatrial.config import Config
from seatrial.config.explain import explain
from seatrial.config.loading import with_overrides
from seatrial.config.resuming import StoredSettings
from seatrial.config.warehouse import WarehouseConfig
from seatrial.runs.episodes import Episode
from seatrial.runs.folder import RunFolder
from seatrial.runs.reading import parse_episode_id
from seatrial.runs.records import TaskRef
from seatrial.trainer.config import TrainerConfig


@dataclass(frozen=True)
class RecordedEpisode:
    """An episode, with all that is needed to run it again."""

    folder: RunFolder
    episode: Episode
    task: TaskRef
    """The task as it is now."""
    task_has_changed: bool
    config: Config


def find_episode(run_dir: Path, name: str, overrides: Sequence[str] = (), task: Path | None = None) -> RecordedEpisode:
    """Raises a `SetupError` if there is no such episode, or if it cannot be replayed. `task` replaces its task."""
    folder, episode_id = _locate(RunFolder(run_dir), name)
    episode = _read_episode(folder, episode_id)
    try:
        stored = StoredSettings(folder.path)
    except ValidationError as error:
        where = display_path(folder.path / "config.json")
        raise SetupError(*(f"{where}: {problem}" for problem in explain(error))) from None
    recorded = _recorded_task(folder, episode)
    path = task or Path(stored.relocated(recorded.path))
    if not (path / "task.toml").is_file():
        raise SetupError(_why_no_task(folder, path, is_given=task is not None))
    current = replace(recorded, path=str(path), digest=folder_digest(path))
    config = with_overrides(_without_training(stored.config(), folder), overrides)
    return RecordedEpisode(folder, episode, current, current.digest != recorded.digest, config)


def _locate(top: RunFolder, name: str) -> tuple[RunFolder, str]:
    """Looks in the run itself, and then in the evaluations, previews and scheduled runs inside it, newest first."""
    inner = [folder for folder in top.with_inner_runs() if folder is not top]
    wanted = _without_padding(Path(name).name.removesuffix(".json"))
    known = []
    for folder in [top, *reversed(inner)]:
        ids = folder.episode_ids()
        # Without an attempt, the name is a rollout's, and means its last attempt.
        matches = [each for each in ids if wanted in map(_without_padding, (each, each.rpartition("-a")[0]))]
        if matches:
            return folder, max(matches, key=lambda each: parse_episode_id(each).attempt)
        known += ids
    if not known:
        raise SetupError(f"{display_path(top.path)} has no episode yet.")
    by_short_name = {_without_padding(each): each for each in known}
    near = [by_short_name[each] for each in difflib.get_close_matches(wanted, by_short_name)]
    advice = f"An episode's id looks like {known[0]}."
    if near:
        advice = f"Did you mean {' or '.join(near)}?"
    raise SetupError(
        f"{display_path(top.path)} has no episode {name[:100]!r}. {advice} The run's episodes/ has them all."
    )


def _without_padding(name: str) -> str:
    """Lets `d12-m3` stand for `d0000012-m03`."""
    return re.sub(r"(?<!\d)0+(?=\d)", "", name)


def _read_episode(folder: RunFolder, episode_id: str) -> Episode:
    try:
        episode = folder.episode(episode_id)
    except (ValueError, KeyError, TypeError) as error:
        file = display_path(folder.path / "episodes" / f"{episode_id}.json")
        raise SetupError(f"{file} is damaged: {first_line(error)}") from None
    if not episode.turns:
        reason = episode.outcome.cause or episode.outcome.ending
        raise SetupError(f"{episode_id} has no reply to serve, because it ended before its first turn ({reason}).")
    return episode


def _recorded_task(folder: RunFolder, episode: Episode) -> TaskRef:
    """A held-out task may have the name of a training task."""
    split = folder.tasks()
    tasks: Sequence[TaskRef] = ()
    if split:
        tasks = (*split.train, *split.eval)
        if parse_episode_id(episode.id).kind == "eval":
            tasks = (*split.eval, *split.train)
    for task in tasks:
        if task.name == episode.task:
            return task
    raise SetupError(f"{display_path(folder.path / 'tasks.json')} does not list {episode.task}, the episode's task.")


def _why_no_task(folder: RunFolder, path: Path, *, is_given: bool) -> str:
    problem = describe_missing(path)
    if path.exists():
        problem = f"{display_path(path)} has no task.toml."
    if is_given:
        return f"--task: {problem}"
    return (
        f"The episode's task is gone: {problem} Name its folder with --task. If it was exported into the cache, "
        f"`seatrial check {display_path(folder.path / 'config.json')}` exports it again."
    )


def _without_training(config: Config, folder: RunFolder) -> Config:
    """Returns a config that takes no GPU, no port of the run's, and reports to no tracker and no warehouse."""
    model = config.model
    if folder.chat_template.exists():
        model = model.model_copy(update={"chat_template": folder.chat_template})
    if (folder.model / "tokenizer_config.json").exists():  # The model that the run began with may be gone.
        model = model.model_copy(update={"name": str(folder.model), "revision": None})
    gateway = config.gateway
    if not gateway.public_url and not config.agent.api_base:
        gateway = gateway.model_copy(update={"port": 0})
    sections = {
        "model": model,
        "run": config.run.model_copy(update={"dir": folder.path, "trackers": (), "max_hours": None}),
        "gateway": gateway,
        "trainer": TrainerConfig(device="cpu"),
        "warehouse": WarehouseConfig(),
    }
    return config.model_copy(update=sections)
