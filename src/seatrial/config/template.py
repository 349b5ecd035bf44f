"""Generates the configs that `seatrial init` writes, and the reference table of all keys."""

import json
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic.fields import FieldInfo

from seatrial.base.errors import SetupError
from seatrial.config.keys import all_keys, assign
from seatrial.config.schema import SCHEMA_FILE


@dataclass(frozen=True)
class _Entry:
    """One setting in a written config."""

    key: str
    value: Any
    note: str = ""
    """A few words that follow the value on its line."""
    is_set: bool = True
    """If not, the line is commented out."""
    description: str = ""
    """A paragraph that stands above the line."""


_FIRST_RUN = (
    _Entry("model.name", "HuggingFaceTB/SmolLM2-135M-Instruct", "Runs on a CPU, and solves only the simplest tasks."),
    _Entry("data.train", "./tasks", "Harbor tasks, or a file or dataset of SWE-smith rows."),
    _Entry("data.eval", "./held-out", "By default, a part of data.train is held out.", is_set=False),
    _Entry("run.dir", "./runs/first", "By default, other settings get another folder in ./runs.", is_set=False),
    _Entry("agent.name", "shell", "Or mini-swe-agent, openhands, terminus-2, codex, claude-code ..."),
    _Entry("sandbox.type", "local", "Or docker, or snowflake.", is_set=False),
    _Entry("sandbox.network", ["build"], "If the tasks' Dockerfiles download something.", is_set=False),
    _Entry("rollout.tasks_per_step", 2, "On GPUs, 8 or more."),
    _Entry("rollout.group_size", 4, "Rollouts of each task. On GPUs, 8 or more."),
    _Entry("rollout.concurrency", 8, "Rollouts at once. Raise it with the two above."),
    _Entry("rollout.max_turns", 4, "Model calls in a rollout. Fixing a bug takes about 30."),
    _Entry("rollout.max_tokens", 256, "For each turn. A model that reasons needs thousands."),
    _Entry("rollout.max_context", 4096, "Most agents other than shell need 16384 or more."),
    _Entry("trainer.backend", "torch", "Uses a GPU if there is one. Or cortex, on Snowflake's GPUs.", is_set=False),
    _Entry("trainer.max_training_steps", 3, "Raise it later, and the same command goes on."),
    _Entry("trainer.learning_rate", 1e-6, "With a LoRA, about 1e-5."),
    _Entry("trainer.lora.rank", 32, "Train an adapter, in far less memory.", is_set=False),
)
_FIRST_RUN_HEADING = "# Sized for a first run on a CPU. `seatrial init --all FILE` writes every setting."
_ALL_KEYS_HEADING = "# A Seatrial config. Only model.name and data.train are required; the rest shows the defaults."
_COMMENT_WIDTH = 110
_NOTE_COLUMN = 28


def write_config(path: Path, *, all_settings: bool = False) -> None:
    """Write a new config in the format that the suffix of `path` names. An existing file is never overwritten."""
    entries: Sequence[_Entry] = _FIRST_RUN
    heading = _FIRST_RUN_HEADING
    if all_settings:
        entries = _all_entries()
        heading = _ALL_KEYS_HEADING
    match path.suffix.lower():
        case ".json":
            text = _json_config(entries)
        case ".toml":
            text = _toml_config(entries, heading)
        case _:
            text = _yaml_config(entries, heading)
    _write_new(path, text)


def copy_config(source: Path, path: Path) -> None:
    """Write a copy of a YAML config. An existing file is never overwritten."""
    if path.suffix.lower() in (".json", ".toml"):
        raise SetupError(f"This config is written in YAML. Name a file such as {path.with_suffix('.yaml')}.")
    _write_new(path, source.read_text(encoding="utf-8"))


def reference_table() -> str:
    """Return the Markdown table of all keys, for docs/configuration.md."""
    lines = ["| key | default | meaning |", "|---|---|---|"]
    for key, field in all_keys().items():
        default = "required" if field.is_required() else f"`{_default_as_json(field)}`"
        lines.append(f"| `{key}` | {default} | {field.description} |")
    return "\n".join(lines) + "\n"


def _write_new(path: Path, text: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("x", encoding="utf-8") as file:
            file.write(text)
    except FileExistsError:
        raise SetupError(f"{path} exists already, and is left as it is. Name another file.") from None
    except OSError as error:
        raise SetupError(f"{path} cannot be written: {error.strerror}.") from error


def _all_entries() -> list[_Entry]:
    """Return every setting with its description. All but the required ones are commented out, at their defaults."""
    first_values = {entry.key: entry.value for entry in _FIRST_RUN}
    entries = []
    for key, field in all_keys().items():
        value = first_values[key] if field.is_required() else field.get_default(call_default_factory=True)
        entries.append(_Entry(key, value, is_set=field.is_required(), description=field.description or ""))
    return entries


def _json_config(entries: Sequence[_Entry]) -> str:
    """JSON has no comments, so the file holds only the settings that are set."""
    values: dict[str, Any] = {}
    for entry in entries:
        if entry.is_set:
            assign(values, entry.key, entry.value)
    return json.dumps(values, indent=2) + "\n"


def _yaml_config(entries: Sequence[_Entry], heading: str) -> str:
    lines = [f"# yaml-language-server: $schema={SCHEMA_FILE}", heading]
    current_sections: list[str] = []
    for entry in entries:
        *sections, name = entry.key.split(".")
        indent = "  " * len(sections)
        if sections != current_sections:
            lines += _blank_line_before(entry)
            lines.append(f"{indent[2:]}{sections[-1]}:")
            current_sections = sections
        lines += _entry_lines(entry, indent, f"{name}: {json.dumps(entry.value)}")
    return "\n".join(lines) + "\n"


def _toml_config(entries: Sequence[_Entry], heading: str) -> str:
    lines = [f"#:schema {SCHEMA_FILE}", heading]
    current_section = ""
    for entry in entries:
        section, _, name = entry.key.rpartition(".")
        if section != current_section:
            lines += _blank_line_before(entry)
            lines.append(f"[{section}]")
            current_section = section
        if entry.value is None:  # TOML has no null.
            lines += [*_description_lines(entry, indent=""), f"## {name} = ..."]
        else:
            lines += _entry_lines(entry, "", f"{name} = {json.dumps(entry.value)}")
    return "\n".join(lines) + "\n"


def _blank_line_before(first_of_section: _Entry) -> list[str]:
    """Only sections with paragraphs of description need setting apart."""
    return [""] if first_of_section.description else []


def _entry_lines(entry: _Entry, indent: str, assignment: str) -> list[str]:
    line = f"{indent}{assignment}" if entry.is_set else f"{indent}# {assignment}"
    if entry.note:
        line = f"{line:<{_NOTE_COLUMN}}  # {entry.note}"
    return [*_description_lines(entry, indent), line]


def _description_lines(entry: _Entry, indent: str) -> list[str]:
    comment = f"{indent}## "
    return textwrap.wrap(entry.description, _COMMENT_WIDTH, initial_indent=comment, subsequent_indent=comment)


def _default_as_json(field: FieldInfo) -> str:
    return json.dumps(field.get_default(call_default_factory=True))
