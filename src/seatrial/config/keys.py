"""Addresses the config's settings by dotted keys, such as `trainer.loss.algorithm`."""

import hashlib
import json
from collections.abc import Iterator
from fnmatch import fnmatchcase
from functools import cache
from typing import Any

from pydantic.fields import FieldInfo

from seatrial.base.settings import Settings
from seatrial.config.sections import Config

MISSING: Any = ...
"""Stands for a key that has no value. None cannot do that, because it is a valid value."""

# These keys may change when a run resumes, because they do not affect the steps that it has already taken.
_CHANGEABLE_ON_RESUME = (
    "run.dir",
    "run.keep_*",
    "run.max_hours",
    "run.secrets",
    "run.track*",
    "run.wait_*",
    "agent.allow_in_sandbox",
    "gateway.*",
    "data.repos",
    "sandbox.*",
    "rollout.attempts",
    "rollout.certificates",
    "rollout.concurrency",
    "rollout.driver_port",
    "rollout.max_error_fraction",
    "rollout.workers",
    "trainer.*checkpoint*",
    "trainer.activation*",
    "trainer.compile",
    "trainer.cortex.*",
    "trainer.device",
    "trainer.eval_before_train",
    "trainer.eval_interval",
    "trainer.kv_cache_tokens",
    "trainer.max_logprob_gap",
    "trainer.max_staleness",
    "trainer.max_training_steps",
    "trainer.micro_batch_tokens",
    "trainer.offload_optimizer",
    "trainer.precision",
    "trainer.prefix_tree",
    "trainer.ranks.*",
    "trainer.sampler",
    "trainer.stall_seconds",
    "trainer.vllm.*",
    "warehouse.*",
)
_SHAPE_WEIGHTS = ("model.name", "model.revision", "trainer.backend", "trainer.freeze", "trainer.lora.")


@cache
def all_keys() -> dict[str, FieldInfo]:
    """Return the pydantic field of every setting, by its dotted key."""
    return dict(_fields(Config, ""))


def _fields(section: type[Settings], prefix: str) -> Iterator[tuple[str, FieldInfo]]:
    for name, field in section.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, Settings):
            yield from _fields(field.annotation, f"{prefix}{name}.")
        else:
            yield prefix + name, field


def is_section(key: str) -> bool:
    """Whether the key names a section, such as `trainer.loss`, and not a single setting."""
    return any(known.startswith(f"{key}.") for known in all_keys())


def may_change_on_resume(key: str) -> bool:
    """Whether a resumed run may be given a new value for this key."""
    return any(fnmatchcase(key, pattern) for pattern in _CHANGEABLE_ON_RESUME)


def shapes_weights(key: str) -> bool:
    """Whether a checkpoint fits only runs that have the same value for this key."""
    return key.startswith(_SHAPE_WEIGHTS)


def _defining_settings(config: Config) -> dict[str, Any]:
    """Return the settings that differ from their defaults, and that cannot change when the run resumes."""
    values = config.model_dump(mode="json", exclude_defaults=True)
    defining = {}
    for key in all_keys():
        value = lookup(values, key)
        if value is not MISSING and not may_change_on_resume(key):
            defining[key] = value
    if config.trainer.max_staleness:
        defining["trainer.max_staleness"] = "a value above 0"  # The amount may change, but not from or to 0.
    return defining


def fingerprint(config: Config) -> str:
    """Return a short hash of the defining settings, to name a new run's folder. A begun run is not found by it."""
    return hashlib.sha256(json.dumps(_defining_settings(config), sort_keys=True).encode()).hexdigest()[:8]


def lookup(values: Any, key: str) -> Any:
    """Return the value at a dotted key of nested dicts, or `MISSING` if there is none."""
    for part in key.split("."):
        if not isinstance(values, dict) or part not in values:
            return MISSING
        values = values[part]
    return values


def assign(values: dict[str, Any], key: str, value: Any) -> None:
    """Set the value at a dotted key of nested dicts, and create the dicts that lead to it."""
    *sections, name = key.split(".")
    for section in sections:
        if not isinstance(values.get(section), dict):
            values[section] = {}
        values = values[section]
    values[name] = value
