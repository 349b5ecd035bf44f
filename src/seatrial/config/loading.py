"""Builds a validated `Config` from a file, KEY=VALUE overrides and the Arctic recipe's environment variables."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from seatrial.base.errors import SetupError
from seatrial.base.paths import describe_missing, display_path
from seatrial.base.text import read_text
from seatrial.config.arctic.variables import RecipeVariables
from seatrial.config.explain import explain
from seatrial.config.files import MAX_CONFIG_BYTES, parse_yaml, read_config_file
from seatrial.config.keys import MISSING, all_keys, assign, is_section, lookup
from seatrial.config.resuming import default_folder, with_stored_settings
from seatrial.config.sections import Config, source_prefix
from seatrial.config.warehouse import SNOWFLAKE, is_query

UNNAMED_MODEL = "served-model"
"""The `model.name` of a config that leaves the choice to an endpoint."""

_PATHS_THAT_MUST_EXIST = (
    "model.chat_template",
    "data.repos",
    "data.warm_start",
    "agent.kwargs.config_file",
    "agent.kwargs.skills",
    "agent.kwargs.system_prompt_file",
)
_OUTPUT_PATHS = ("run.dir", "trainer.vllm.weights_dir")
_READ_AT_FIRST = ("rollout.curriculum_from", "rollout.prefixes_from")
_INTERVALS = ("trainer.eval_interval", "trainer.checkpoint_interval")
"""0 turns these off. SkyRL uses -1 for that, so -1 is accepted too."""
_ROW_SUFFIXES = (".parquet", ".jsonl", ".json", ".csv", ".tsv")
_HUB_ID = re.compile(r"\w[\w.-]*(/[\w.-]+)?")
_TABLE = re.compile(r"[A-Z_][A-Z0-9_$]*(\.[A-Z_][A-Z0-9_$]*){2}")


def load_config(path: str | Path | None, overrides: Sequence[str] = (), **options: bool) -> Config:
    """Load a run's config, as `read_config` does. If the run has begun, it keeps each setting that is not given."""
    return with_stored_settings(read_config(path, overrides, **options))


def read_config(
    path: str | Path | None,
    overrides: Sequence[str] = (),
    *,
    from_env: bool = False,
    only_scores: bool = False,
    is_served: bool = False,
) -> Config:
    """Read and validate a config. Raises a `SetupError` that names every wrong key, value and path.

    Overrides take precedence over the file, and the file over the Arctic recipe's variables. Variables with generic
    names, such as MODEL, count only with `from_env`. With no file, the recipe's defaults are used.
    A relative path in the file is relative to the file. Any other is relative to the working directory.

    With `only_scores`, `data.eval` may stand in for `data.train`. With `is_served`, an endpoint has the model, so
    `model.name` may be any text, or absent.
    """
    if path is None and not from_env:
        raise SetupError("Name a config file (`seatrial init` writes one), or pass --from-env.")
    draft = _Draft()
    config_name = "from-env"
    if path is not None:
        file = Path(path).expanduser().absolute()
        config_name = file.stem
        for key, value in _flatten(read_config_file(file), ""):
            draft.put(key, value, file.parent)
    problems = _put_overrides(draft, overrides)
    variables = RecipeVariables(draft.values, draft.put, has_file=path is not None)
    variables.apply(include_generic=from_env)
    draft.relax(only_scores, is_served)
    problems += variables.problems + draft.path_problems()
    try:
        config = Config.model_validate(draft.values)
    except ValidationError as error:
        problems = explain(error) + problems
    else:
        if not config.data.train and not (only_scores and config.data.eval):
            problems.append("data.train: the list is empty. Name at least one source of tasks.")
    if problems:
        raise SetupError(*map(variables.with_variable_name, problems))
    config = variables.finish(config, keys=draft.written_keys())
    if config.run.dir:
        return config
    config = config.with_origins(replace(config.origins, config_name=config_name))
    return config.in_folder(default_folder(config))


def with_overrides(config: Config, overrides: Sequence[str]) -> Config:
    """Return the config with these KEY=VALUE settings. Only their own paths need to exist."""
    draft = _Draft()
    draft.values = config.model_dump(mode="json")
    problems = _put_overrides(draft, overrides) + draft.path_problems()
    try:
        config = Config.model_validate(draft.values)
    except ValidationError as error:
        problems = explain(error) + problems
    if problems:
        raise SetupError(*problems)
    return config


def _put_overrides(draft: "_Draft", overrides: Sequence[str]) -> list[str]:
    """Set the overrides in the draft, and return the problems of those that cannot be parsed."""
    problems: list[str] = []
    for override in overrides:
        try:
            for key, value in _parse_override(override):
                draft.put(key, value)
        except SetupError as error:
            problems += error.problems
    return problems


class _Draft:
    """The values of a config that has not been validated yet, and the problems with its paths."""

    def __init__(self) -> None:
        self.values: dict[str, Any] = {"model": {}, "data": {}}
        self._problems_by_key: dict[str, list[str]] = {}

    def put(self, key: str, value: Any, base: Path | None = None) -> None:
        """Set a dotted key. Paths in the value are made absolute from `base`, or else from the working directory."""
        if key in _INTERVALS and value == -1:
            value = 0
        paths = _PathResolver(base or Path.cwd())
        assign(self.values, key, paths.resolve(key, value))
        self._problems_by_key[key] = paths.problems  # Overriding a key also drops the problems of its earlier value.

    def relax(self, only_scores: bool, is_served: bool) -> None:
        """Fill in the required settings that an evaluation does without."""
        if (
            only_scores
            and lookup(self.values, "data.eval") is not MISSING
            and lookup(self.values, "data.train") is MISSING
        ):
            assign(self.values, "data.train", [])
        if is_served and lookup(self.values, "model.name") is MISSING:
            assign(self.values, "model.name", UNNAMED_MODEL)
        if is_served and "model.name" in self._problems_by_key:
            self._problems_by_key["model.name"] = []

    def written_keys(self) -> set[str]:
        return set(self._problems_by_key)

    def path_problems(self) -> list[str]:
        lines = []
        for key, problems in self._problems_by_key.items():
            lines += [f"{key}: {problem}" for problem in problems]
        return lines


def _flatten(values: dict[Any, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    """Yield the dotted key and the value of each setting. Each entry of `agent.kwargs` is a setting of its own."""
    for name, value in values.items():
        key = f"{prefix}{name}"
        if (is_section(key) or key == "agent.kwargs") and isinstance(value, dict | None):
            yield from _flatten(value or {}, f"{key}.")
        else:
            yield key, value


def _parse_override(override: str) -> Iterator[tuple[str, Any]]:
    key, equals, text = override.partition("=")
    key = key.strip()
    if not equals or not key:
        raise SetupError(f"{override!r} is not an override. Write KEY=VALUE, such as trainer.max_training_steps=3.")
    return _flatten({key: _override_value(key, text)}, "")


def _override_value(key: str, text: str) -> Any:
    """Parse an override's value as YAML.

    Text that only happens to be valid YAML stays text, such as a prompt with a colon or a folder named 2026.
    """
    try:
        value = parse_yaml(text)
    except ValueError as error:
        if text.startswith(("[", "{")):
            raise SetupError(f"{key}: the value cannot be parsed: {error}") from None
        return text
    if text.startswith(("[", "{", '"', "'")) or text in ("", "null"):
        return value
    if isinstance(value, bool | int | float) and not _takes_text(key):
        return value
    return text


def _takes_text(key: str) -> bool:
    return key in all_keys() and bool(re.search(r"\b(str|Path|Source)\b", str(all_keys()[key].annotation)))


class _PathResolver:
    """Makes the paths in a setting's value absolute, and collects a problem for each one that is missing.

    A value of the wrong type passes through unchanged, so that validation can report it.
    """

    def __init__(self, base: Path) -> None:
        self._base = base
        self.problems: list[str] = []

    def resolve(self, key: str, value: Any) -> Any:
        if key in ("data.train", "data.eval"):
            return self._source(value)
        if key in _PATHS_THAT_MUST_EXIST:
            return self._existing(value)
        if not isinstance(value, str) or not value:
            return value
        if key == "model.name":
            return self._model(value)
        # An earlier run need not exist, because it may be gone once this run has begun.
        is_earlier_run = key in _READ_AT_FIRST or (key == "run.continue_from" and value != "last")
        is_program_path = key == "trainer.vllm.program" and "/" in value
        is_checked_later = key == "rollout.certificates"  # A run folder must open on a machine that lacks them.
        if key in _OUTPUT_PATHS or is_earlier_run or is_program_path or is_checked_later:
            return str(self._absolute(value))
        return value

    def _model(self, name: str) -> str:
        path = self._absolute(name)
        if path.exists():
            return str(path)
        if not _HUB_ID.fullmatch(name):
            self.problems.append(describe_missing(path))
        return name

    def _source(self, value: Any) -> Any:
        if isinstance(value, list):
            return [self._source(item) for item in value]
        if isinstance(value, dict) and "path" in value:
            return self._source_mapping(value)
        if isinstance(value, str):
            return self._source_path(value)
        return value

    def _source_mapping(self, source: dict[str, Any]) -> dict[str, Any]:
        registry = source.get("registry")
        if not registry:
            return {**source, "path": self._source(source["path"])}
        if isinstance(registry, str) and "://" not in registry:
            registry = self._existing(registry)
        dataset = str(source["path"]).removeprefix("harbor:")
        return {**source, "path": f"harbor:{dataset}", "registry": registry}

    def _source_path(self, text: str) -> str:
        """Return an absolute path for a local source, and a name with its prefix, such as `hf:`, for any other."""
        exists = os.path.exists(self._absolute(text))  # Unlike `Path.exists`, this accepts a query of any length.
        if source_prefix(text) and not exists:
            return text
        if (is_query(text) or _TABLE.fullmatch(text)) and not exists:
            return SNOWFLAKE + text
        if text.lower().endswith(".sql"):
            return self._query_file(self._absolute(text))
        first_part = text.partition("/")[0] or "/"
        looks_local = self._absolute(first_part).exists() or Path(text).suffix.lower() in _ROW_SUFFIXES
        name, has_version, _ = text.partition("@")
        if not looks_local and _HUB_ID.fullmatch(name):
            if has_version:
                return f"harbor:{text}"
            if "/" in name:
                return f"hf:{text}"
        return str(self._existing(text))

    def _query_file(self, path: Path) -> str:
        """Return the file's query as a source. The config stores the query itself, so a run notices when it changes."""
        try:
            return SNOWFLAKE + _read_query(path)
        except SetupError as error:
            self.problems += error.problems
            return str(path)

    def _existing(self, value: Any) -> Any:
        if isinstance(value, list):
            return [self._existing(item) for item in value]
        if not isinstance(value, str) or not value:
            return value
        path = self._absolute(value)
        if not path.exists():
            self.problems.append(describe_missing(path))
        return str(path)

    def _absolute(self, text: str) -> Path:
        return Path(os.path.normpath(self._base / os.path.expanduser(text)))


def _read_query(path: Path) -> str:
    if not path.exists():
        raise SetupError(describe_missing(path))
    text = read_text(path, max_bytes=MAX_CONFIG_BYTES)
    if not is_query(text):
        raise SetupError(f"{display_path(path)} must hold one query, which begins with SELECT or WITH.")
    return text.strip()
