"""Finds the run that a command resumes, and takes from that run each setting that the user did not give.

A run therefore keeps the defaults that it began with, and is still found after its project folder has been moved.
"""

import os
import re
from collections.abc import Callable
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from seatrial.base.errors import SetupError
from seatrial.base.files import read_json
from seatrial.config.explain import explain
from seatrial.config.keys import MISSING, all_keys, assign, fingerprint, lookup, may_change_on_resume
from seatrial.config.sections import Config

_NEVER_INHERITED = (
    "run.dir",
    "run.max_hours",
    "agent.allow_in_sandbox",
    "gateway.host",
    "sandbox.allow_*",
    "sandbox.host_env",
    "sandbox.network",
    "sandbox.private_hosts",
)
"""These apply to one command only, or grant a permission. Removing a permission from the config must revoke it."""
_FIRST_DEFAULTS = {
    "data.eval_fraction": 0.1,
    "rollout.curriculum": False,
    "rollout.on_verifier_error": "error",
    "trainer.keep_best_checkpoint": False,
    "trainer.loss.algorithm": "grpo",
    "trainer.loss.stale_correction": "truncate",
}
"""What the oldest runs did by default. A key must be listed here before its default may differ from that.

Those runs' folders do not record which settings were given, and lack the keys that were added later.
"""
_DEFAULT_FOLDER = re.compile(r"(?P<config>.+)-[0-9a-f]{8}(-\d+)?")


def has_begun(run_dir: Path) -> bool:
    """Whether the run has an episode or a warm start. Before that, any of its settings and tasks may change."""
    return (run_dir / "checkpoints/warm-start").exists() or any(run_dir.glob("episodes/*.json"))


class StoredSettings:
    """The settings in the folder of a run that has begun. Compares them with a new config, and merges the two."""

    def __init__(self, run_dir: Path) -> None:
        self.run_dir = run_dir
        stored = _stored_config(run_dir)
        self._values = _by_dotted_key(stored)
        self._original_dir = stored.run.dir or run_dir
        given = read_json(run_dir / "run.json").get("given")
        if given is None:
            given = _non_default_keys(self._values) - {"run.dir"}
        self.given: set[str] = set(given)
        """The keys that the user set for this run."""

    @classmethod
    def of(cls, run_dir: Path) -> "StoredSettings | None":
        """Return the folder's settings, or None unless it holds a run that has begun and that this version can read."""
        if not has_begun(run_dir):
            return None
        try:
            return cls(run_dir)
        except (OSError, ValueError, TypeError):
            return None

    def as_of_now(self) -> dict[str, Any]:
        """Return the settings by dotted key, with the new location of each path that moved with the run folder."""
        return {key: self.relocated(value) for key, value in self._values.items()}

    def config(self) -> Config:
        """Return the config of the run's last launch, with the paths that have moved together with the run folder."""
        values: dict[str, Any] = {}
        for key, value in self._values.items():
            assign(values, key, self.relocated(value))
        return Config.model_validate(values)

    def conflicts(self, config: Config) -> dict[str, tuple[Any, Any]]:
        """Return the old and the new value of each setting that the user gave and that would change past steps."""
        given = given_keys(config)
        conflicts = {}
        for key, (old, new) in self.changes(config).items():
            if key in given and _changes_past_steps(key, old, new):
                conflicts[key] = (old, new)
        return conflicts

    def changes(self, config: Config) -> dict[str, tuple[Any, Any]]:
        """Return the old and the new value of each setting that differs. A path that was only moved does not differ."""
        values = _by_dotted_key(config)
        moves = [(str(self._original_dir), str(self.run_dir))]
        # The config of an evaluation may have no training source.
        for old_source, new_source in zip(self._values["data.train"][:1], values["data.train"], strict=False):
            if _is_same(old_source["path"], new_source["path"], moves, tail_parts=1):
                moves.append((old_source["path"], new_source["path"]))
        changes = {}
        for key, new in values.items():
            old = self._values.get(key, MISSING)
            # A moved task folder needs only the same name, because its content is compared too. Any other path needs
            # the same parent's name as well, because every saved model is in a folder of the same name.
            tail_parts = 1 if key in ("data.train", "data.eval") else 2
            if not _is_same(old, new, moves, tail_parts):
                changes[key] = (old, new)
        return changes

    def is_run_of(self, config: Config) -> bool:
        """Whether `config` describes this run.

        It does not if it conflicts with the run, or omits a defining setting that the run was given, as in a sweep.
        """
        if self.conflicts(config):
            return False
        values = _by_dotted_key(config)
        omitted = self.given - given_keys(config)
        return all(self._values.get(key, MISSING) == values.get(key, MISSING) for key in filter(_defines_run, omitted))

    def fill(self, config: Config) -> Config:
        """Return the config with this run's own value for each setting that the user did not give."""
        try:
            return self._merge(config, inherits=lambda key: True)
        except ValidationError:
            pass  # A given setting excludes a stored one, as trainer.vllm.urls excludes trainer.vllm.gpus.
        try:
            return self._merge(config, inherits=_defines_run)
        except ValidationError as error:
            problems = [f"With the settings of {self.run_dir}: {problem}" for problem in explain(error)]
            raise SetupError(*problems) from None

    def _merge(self, config: Config, inherits: Callable[[str], bool]) -> Config:
        given = given_keys(config)
        current = _by_dotted_key(config)
        merged: dict[str, Any] = {}
        notes = []
        for key in current | self._values:
            value = current.get(key, MISSING)
            if key not in given and inherits(key) and not _is_never_inherited(key):
                value = self.relocated(self._values.get(key, MISSING))
            if value is not MISSING:
                assign(merged, key, value)
            if value != current.get(key, MISSING):
                shown = "unset" if value is MISSING else str(value)[:100]
                notes.append(f"{key} is {shown}, as the run's config.json has it.")
        origins = replace(config.origins, given=frozenset(given), inherited=tuple(notes))
        return Config.model_validate(merged).with_origins(origins)

    def relocated(self, value: Any) -> Any:
        """Return a stored value, with the new location of each path that has moved together with the run folder."""
        if isinstance(value, dict):
            return {name: self.relocated(inner) for name, inner in value.items()}
        if isinstance(value, list):
            return [self.relocated(inner) for inner in value]
        if _is_path(value) and not os.path.exists(value):
            moved = _moved_with(value, str(self._original_dir), str(self.run_dir))
            if os.path.exists(moved):
                return moved
        return value


def with_stored_settings(config: Config) -> Config:
    """Return the config, completed with the stored settings of the run that it resumes.

    A config that conflicts with the stored run is returned unchanged. Opening the run then refuses it.
    """
    stored = StoredSettings.of(config.run_dir)
    if stored is None:
        return _with_split_of_schedule(config)
    if stored.conflicts(config):
        return config
    return stored.fill(config)


def _with_split_of_schedule(config: Config) -> Config:
    """Return the config with the default `data.eval_fraction` that its schedule's latest run had, if it has one.

    The runs of a schedule are compared on their held-out tasks, so a new default must not move those.
    """
    key = "data.eval_fraction"
    series = config.run_dir.parent if config.run_dir.parent.name == "scheduled" else config.run_dir / "scheduled"
    headers = sorted(series.glob("*/run.json"), reverse=True)
    latest = next(filter(None, (StoredSettings.of(header.parent) for header in headers)), None)
    if latest is None or key in latest.given | given_keys(config):
        return config
    data = config.data.model_copy(update={"eval_fraction": latest.as_of_now()[key]})
    return config.model_copy(update={"data": data})


def default_folder(config: Config) -> Path:
    """Return the folder in ./runs of the newest run that has these settings, or else the folder for a new run."""
    runs = Path.cwd() / "runs"
    headers = sorted(runs.glob("*/run.json"), key=lambda header: header.stat().st_mtime, reverse=True)
    for header in headers:
        if _is_default_folder_of(header.parent, config):
            return header.parent
    name = f"{config.origins.config_name}-{fingerprint(config)}"
    folder = runs / name
    number = 1
    while StoredSettings.of(folder):
        number += 1
        folder = runs / f"{name}-{number}"
    return folder


def config_name_of(folder: Path) -> str | None:
    """Return the name of the config that a folder in ./runs was named after, or None if the user named the folder."""
    match = _DEFAULT_FOLDER.fullmatch(folder.name)
    if match is None:
        return None
    return match["config"]


def given_keys(config: Config) -> set[str]:
    """Return the keys that the user set. In a config that was built in code, every key counts as set."""
    keys = set(_by_dotted_key(config))
    written = config.origins.given
    if written is None:
        return keys
    # Setting `sandbox.kwargs.role` also counts as setting `sandbox.kwargs`.
    return {key for key in keys if any(f"{written_key}.".startswith(f"{key}.") for written_key in written)}


def values_to_launch(config: Config) -> dict[str, Any]:
    """Return the values of a config object, less each default that has changed, so that a begun run keeps its own."""
    values = config.model_dump(mode="json")
    written = config.model_dump(mode="json", exclude_unset=True)
    for key in _FIRST_DEFAULTS:
        if lookup(written, key) is MISSING:
            section, _, name = key.rpartition(".")
            del lookup(values, section)[name]
    return values


def _stored_config(run_dir: Path) -> Config:
    """Return a run's config. A key that is newer than the run gets the value that describes what the run did."""
    values = read_json(run_dir / "config.json")
    for key, first_default in _FIRST_DEFAULTS.items():
        if lookup(values, key) is MISSING:
            assign(values, key, first_default)
    return Config(**values)


def _is_default_folder_of(folder: Path, config: Config) -> bool:
    named_after = config_name_of(folder)
    if named_after not in (config.origins.config_name, None):
        return False
    stored = StoredSettings.of(folder)
    if stored is None:
        return False
    # A default folder that the user has renamed still counts. One that was chosen with `run.dir` does not.
    if named_after is None and "run.dir" in stored.given:
        return False
    return stored.is_run_of(config)


def _is_never_inherited(key: str) -> bool:
    return any(fnmatchcase(key, pattern) for pattern in _NEVER_INHERITED)


def _defines_run(key: str) -> bool:
    return key == "trainer.max_staleness" or not may_change_on_resume(key)


def _changes_past_steps(key: str, old: Any, new: Any) -> bool:
    if key == "trainer.max_staleness":
        # The amount may change, but not from or to 0: that decides how a replayed update weights its tokens.
        return bool(old) != bool(new)
    return _defines_run(key)


def _is_same(old: Any, new: Any, moves: list[tuple[str, str]], tail_parts: int) -> bool:
    """Whether two values of a setting are equal, apart from paths that have been moved.

    A path may have moved together with a folder in `moves`, which holds pairs of an old and a new location. It may
    also have moved alone: then the old path is gone, and the last `tail_parts` parts of the two paths are equal.
    """
    if isinstance(old, dict) and isinstance(new, dict):
        return old.keys() == new.keys() and all(_is_same(old[key], new[key], moves, tail_parts) for key in old)
    if isinstance(old, list) and isinstance(new, list):
        return len(old) == len(new) and all(_is_same(*pair, moves, tail_parts) for pair in zip(old, new, strict=True))
    if old == new:
        return True
    if not _is_path(old) or not _is_path(new):
        return False
    for old_folder, new_folder in moves:
        if _is_path(old_folder) and _is_path(new_folder) and _moved_with(old, old_folder, new_folder) == new:
            return True
    return not os.path.exists(old) and Path(old).parts[-tail_parts:] == Path(new).parts[-tail_parts:]


def _moved_with(path: str, old_folder: str, new_folder: str) -> str:
    """Return where a path is now, if it has kept its position relative to a folder that was moved."""
    return os.path.normpath(os.path.join(new_folder, os.path.relpath(path, old_folder)))


def _by_dotted_key(config: Config) -> dict[str, Any]:
    """Return the config's values by dotted key. Each entry of `agent.kwargs` is a key of its own."""
    values = config.model_dump(mode="json")
    flat = {key: lookup(values, key) for key in all_keys() if key != "agent.kwargs"}
    for name, value in values["agent"]["kwargs"].items():
        flat[f"agent.kwargs.{name}"] = value
    return flat


def _non_default_keys(values: dict[str, Any]) -> set[str]:
    return {key for key, value in values.items() if value != _FIRST_DEFAULTS.get(key, _default(key))}


def _default(key: str) -> Any:
    """Return a key's default as JSON would hold it, or `MISSING` if it has none."""
    field = all_keys().get(key)
    if field is None or field.is_required():
        return MISSING
    default = field.get_default(call_default_factory=True)
    if isinstance(default, tuple):
        return list(default)
    return default


def _is_path(value: Any) -> bool:
    return isinstance(value, str) and value.startswith("/")
