"""The verdicts of `seatrial check --all`, kept in the cache for later runs."""

import hashlib
from pathlib import Path

from filelock import FileLock

from seatrial.config import Config
from seatrial.durable import read_json, write_json
from seatrial.loop.active import ActiveRun
from seatrial.loop.vetting import Verdict
from seatrial.paths import cache_dir


def known_bad(run: ActiveRun) -> dict[str, str]:
    """A run that has begun keeps to what was known then, so that a later check does not change its tasks."""
    before = run.store.tasks() if run.store.has_begun else None
    return before.left_out if before else _bad_tasks(run.config)


def _bad_tasks(config: Config) -> dict[str, str]:
    """The verdicts other than `fine`, by digest, that checks in this same kind of sandbox have recorded."""
    path = _verdicts_path(config)
    return {
        digest: verdict for digest, verdict in (read_json(path) if path.exists() else {}).items() if verdict != "fine"
    }


def record_verdicts(config: Config, verdicts: dict[str, Verdict]) -> None:
    (path := _verdicts_path(config)).parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{path}.lock"):
        write_json(path, _bad_tasks(config) | verdicts)


def _verdicts_path(config: Config) -> Path:
    setting = f"{config.sandbox.model_dump_json(exclude_defaults=True)}{config.data.reward_key}"
    return cache_dir() / "verdicts" / f"{hashlib.sha256(setting.encode()).hexdigest()[:16]}.json"
