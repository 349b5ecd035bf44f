"""Makes advice about settings work on a run that has begun, whose resume refuses a new value for most of them.

A message may name any setting as the remedy. The command that can take the new value is added here, in one place.
"""

import re
import shlex
from contextlib import suppress
from typing import Any

from seatrial.base.paths import display_path
from seatrial.config import Config
from seatrial.config.keys import MISSING, all_keys, may_change_on_resume
from seatrial.config.resuming import StoredSettings, given_keys, has_begun
from seatrial.runs.folder import SIDE_RUNS, RunFolder
from seatrial.runs.resuming.commands import new_run_command, new_run_place, run_command

_DOTTED_KEY = re.compile(r"(?<![\w./-])[a-z]+(?:\.[a-z_]+)+")
_SUBJECT = re.compile(r"^(- )?[\w.]+: ", re.MULTILINE)
"""A message begins with the key that it is about, which is not yet advice to change that key."""


def resume_problems(folder: RunFolder, config: Config) -> list[str]:
    """Returns a line for each setting that keeps `config` from resuming the folder's run.

    The last line ends with the command that does train with those settings.
    """
    if not has_begun(folder.path):
        return []
    stored = StoredSettings(folder.path)
    problems = [
        f"{key}: {display_path(folder.path)} began with {_shown(old)}, and cannot resume with {_shown(new)}."
        for key, (old, new) in stored.conflicts(config).items()
    ]
    if problems:
        given = given_keys(config) - {"run.dir"}
        changes = {key: new for key, (_, new) in stored.changes(config).items() if key in given}
        problems[-1] += f" Put the old value back to resume, or use another run.dir.\n{_command(folder, changes)}"
    return problems


def advice_for_begun_run(folder: RunFolder, message: str) -> str:
    """Returns how to change the settings that `message` names and that a resume would refuse. It may be empty."""
    if folder.path.parent.name == SIDE_RUNS or StoredSettings.of(folder.path) is None:
        return ""  # Each check, preview and evaluation starts afresh.
    named = dict.fromkeys(_DOTTED_KEY.findall(_SUBJECT.sub("", message)))
    keys_by_command: dict[str, list[str]] = {}
    for key in named:
        if _is_refused_on_resume(key, message):
            keys_by_command.setdefault(str(new_run_command(folder, to_change=[key])), []).append(key)
    return "\n".join(
        f"A run that has begun cannot resume with another {' or '.join(keys)}. "
        f"Add KEY=VALUE to the next command instead.\n{command}"
        for command, keys in keys_by_command.items()
    )


def _is_refused_on_resume(key: str, message: str) -> bool:
    if key == "trainer.max_staleness":
        return f"{key}=0" in message  # Any other amount is accepted.
    is_setting = key in all_keys() or key.startswith("agent.kwargs.")
    return is_setting and key != "run.continue_from" and not may_change_on_resume(key)


def _command(folder: RunFolder, changes: dict[str, Any]) -> str:
    """Builds on the run's config.json, unless the changes do not go with the rest of that file."""
    if "agent.name" not in changes:  # The file has the old agent's kwargs.
        with suppress(ValueError):
            return str(run_command(folder, changes))
    place = new_run_place(folder, changes)
    overrides = [f"{key}={value or 'null'}" for key, value in place.items()]
    return f"For a new run with these settings, add this to your command: {shlex.join(overrides)}"


def _shown(setting: Any) -> str:
    if setting is MISSING:
        return "no value"
    return str(setting)[:200]
