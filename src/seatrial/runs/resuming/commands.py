"""Builds the whole command that goes on from a run with other settings, so that advice can be pasted into a shell.

The commands name the run's own config.json. That file has every setting, so they work without the config file, the
overrides and the variables that the run was started with. Paths are absolute, so they work in any folder.
"""

import json
import re
import shlex
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import count, islice
from pathlib import Path
from typing import Any, Literal

from seatrial.base.files import read_json
from seatrial.config import Config
from seatrial.config.keys import MISSING, assign, lookup, shapes_weights
from seatrial.config.resuming import StoredSettings
from seatrial.runs.folder import SCHEDULED_RUNS, SIDE_RUNS, RunFolder

type CommandKind = Literal["resumes", "continues", "starts"]

_EFFECTS = {
    "resumes": "This resumes the run",
    "continues": "This starts a new run from this one's last checkpoint",
    "starts": "This starts a new run",
}
_PLAIN_TEXT = re.compile(r"(?!(?i:null|true|false)$)[A-Za-z/][\w./:-]*")
"""Text that an override reads as it stands. Any other value is written as JSON."""


@dataclass(frozen=True)
class RunCommand:
    """A `seatrial run` command, and what it does with the run that it was made from."""

    text: str
    kind: CommandKind

    @property
    def effect(self) -> str:
        """The start of a sentence, such as "This resumes the run"."""
        return _EFFECTS[self.kind]

    def __str__(self) -> str:
        return f"{self.effect}: {self.text}"


def run_command(
    folder: RunFolder, changes: Mapping[str, Any] | None = None, *, keep_weights: bool = True, skip_folders: int = 0
) -> RunCommand:
    """Returns the command that trains on with `changes`, which are new values by dotted key.

    It resumes the run if the changes leave its past steps as they are, and extends a run that has finished.
    Otherwise it starts a new run beside this one. That run continues from this one's checkpoint, if the checkpoint has
    learned something and fits the changes. With `keep_weights=False` it never builds on this run's updates.
    A new run passes over `skip_folders` unused folders, which other commands of the same message may take.

    The folder of a check, a preview or an evaluation stands for the run that holds it.
    Raises a `ValueError` if the changes make the config invalid.
    """
    changes = dict(changes or {})
    settings = StoredSettings(folder.path).as_of_now()
    run = _training_run(folder)
    must_forget_updates = not keep_weights and _has_learned(run)
    if not must_forget_updates and _may_resume(run, settings | changes):
        if _is_finished(run, settings["trainer.max_training_steps"]):
            changes.setdefault("trainer.max_training_steps", 2 * run.steps_done())
        return RunCommand(_command(folder, "run", {"run.dir": str(run.path), **changes}), "resumes")
    return new_run_command(folder, changes, keep_weights=keep_weights, skip_folders=skip_folders)


def new_run_command(
    folder: RunFolder,
    changes: Mapping[str, Any] | None = None,
    *,
    to_change: Iterable[str] = (),
    keep_weights: bool = True,
    skip_folders: int = 0,
) -> RunCommand:
    """Returns the command of a new run beside this one, with `changes`. The user will add the keys of `to_change`."""
    changes = dict(changes or {})
    run = _training_run(folder)
    place = new_run_place(run, [*changes, *to_change], keep_weights=keep_weights, skip_folders=skip_folders)
    kind: CommandKind = "continues" if place["run.continue_from"] == str(run.path) else "starts"
    return RunCommand(_command(folder, "run", place | changes), kind)


def new_run_place(
    run: RunFolder, changed_keys: Iterable[str], *, keep_weights: bool = True, skip_folders: int = 0
) -> dict[str, str | None]:
    """Returns the `run.dir` and the `run.continue_from` of a new run that differs from this one in these keys."""
    folder = str(_unused_folder_beside(run.path, skip_folders))
    if any(shapes_weights(key) or key == "data.warm_start" for key in changed_keys):
        return {"run.dir": folder, "run.continue_from": None}
    if keep_weights and run.checkpoints() and _has_learned(run):
        return {"run.dir": folder, "run.continue_from": str(run.path)}
    # The new run begins with the same weights as this one did, if those are still there.
    origin = run.origin()
    if origin and RunFolder(Path(origin.dir)).checkpoints():
        return {"run.dir": folder, "run.continue_from": origin.dir}
    return {"run.dir": folder, "run.continue_from": None}


def side_command(folder: RunFolder, verb: str, *options: str, changes: Mapping[str, Any] | None = None) -> str:
    """Returns a command that trains nothing, such as `seatrial check --all`, with the settings of this folder.

    If the changes conflict with the run, the command takes a new folder.
    """
    changes = dict(changes or {})
    run = _training_run(folder)
    run_dir = run.path
    if not _may_resume(run, StoredSettings(folder.path).as_of_now() | changes):
        run_dir = _unused_folder_beside(run.path)
    return " ".join([_command(folder, verb, {"run.dir": str(run_dir), **changes}), *map(shlex.quote, options)])


def _command(folder: RunFolder, verb: str, changes: Mapping[str, Any]) -> str:
    """Writes an override for each setting whose value differs from that in the folder's config.json."""
    file = folder.path.absolute() / "config.json"
    stored = read_json(file)
    # A path may have moved since the file was written. A key that the file lacks keeps its default.
    moved = {
        key: value
        for key, value in StoredSettings(folder.path).as_of_now().items()
        if lookup(stored, key) not in (MISSING, value)
    }
    overrides = [
        f"{key}={_override_text(value)}"
        for key, value in (moved | dict(changes)).items()
        if lookup(stored, key) != value
    ]
    return shlex.join(["seatrial", verb, str(file), *overrides])


def _override_text(value: Any) -> str:
    if isinstance(value, str) and _PLAIN_TEXT.fullmatch(value):
        return value
    return json.dumps(value, ensure_ascii=False)


def _may_resume(run: RunFolder, settings: Mapping[str, Any]) -> bool:
    values: dict[str, Any] = {}
    for key, value in settings.items():
        assign(values, key, value)
    config = Config.model_validate(values)
    stored = StoredSettings.of(run.path)
    return stored is None or not stored.conflicts(config)


def _is_finished(run: RunFolder, max_training_steps: int) -> bool:
    steps_done = run.steps_done()
    return steps_done >= max_training_steps and run.header().get("model_step") == steps_done


def _has_learned(run: RunFolder) -> bool:
    return any(step.get("groups_with_signal") != 0 and step.get("optimizer_steps") != 0 for step in run.steps())


def _training_run(folder: RunFolder) -> RunFolder:
    path = folder.path.absolute()
    if path.parent.name == SIDE_RUNS:
        return RunFolder(path.parent.parent)
    return RunFolder(path)


def _unused_folder_beside(run_dir: Path, skip: int = 0) -> Path:
    """A run of a schedule gets a folder beside the schedule's, so that it does not count as one of the series."""
    if run_dir.parent.name == SCHEDULED_RUNS:
        run_dir = run_dir.parent.parent
    candidates = (run_dir.with_name(f"{run_dir.name}-{number}") for number in count(2))
    unused = (candidate for candidate in candidates if not candidate.exists())
    return next(islice(unused, skip, None))
