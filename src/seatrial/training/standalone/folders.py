"""Finds the folder that an evaluation or a teacher resumes. Episodes are reused only for the very same job."""

import hashlib
import json
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Literal

from seatrial.base.files import file_digest, folder_digest, read_json, write_json
from seatrial.config import Config
from seatrial.config.keys import all_keys, lookup, may_change_on_resume
from seatrial.gateway.endpoints.client import Endpoint
from seatrial.runs.folder import SIDE_RUNS, RunFolder
from seatrial.runs.manifests import MANIFEST

_RECORDS = {"eval": "evaluation.json", "teach": "teacher.json"}
_ALSO_DEFINING = ("sandbox.*", "trainer.max_staleness", "trainer.precision", "trainer.sampler", "trainer.vllm.urls")
"""A training run may resume with other values of these. One score should not be a mixture of two."""
_AGENT_FILES = ("config_file", "skills", "system_prompt_file")
_STABLE_IN_LISTING = ("root", "parent", "meta")
"""What vLLM and llama.cpp say of the weights behind a name."""


@dataclass(frozen=True)
class SamplingJob:
    """What is sampled, and how."""

    kind: Literal["eval", "teach"]
    config: Config
    split: str
    checkpoint: Path | None = None
    endpoint: Endpoint | None = None

    def describe(self) -> dict[str, Any]:
        """What the folder records of the job. It holds no secret."""
        return {
            "identity": self._identity(),
            "model": self.config.model.name,
            "checkpoint": self.checkpoint and str(self.checkpoint),
            "endpoint": self.endpoint and self.endpoint.address.shown,
            "split": self.split,
        }

    def record(self, folder: RunFolder) -> None:
        write_json(folder.path / _RECORDS[self.kind], self.describe(), indent=1)

    def folder_to_resume(self) -> Path | None:
        """A finished evaluation is not resumed, because a server may have other weights behind the name by now."""
        identity = self._identity()
        for record in sorted(self.config.run_dir.glob(f"{SIDE_RUNS}/*/{_RECORDS[self.kind]}"), reverse=True):
            if read_json(record)["identity"] != identity:
                continue
            if self.kind == "eval" and RunFolder(record.parent).state() in ("completed", "running"):
                return None
            return record.parent
        return None

    def _identity(self) -> str:
        parts: list[Any] = [self.split, _defining_settings(self.config), _file_digests(self.config)]
        if self.checkpoint:
            parts += [str(self.checkpoint.resolve()), file_digest(self.checkpoint / MANIFEST).hex()]
        if self.endpoint:
            listing = {name: self.endpoint.listing.get(name) for name in _STABLE_IN_LISTING}
            parts += [self.endpoint.address.url(), self.endpoint.extra_body, listing]
        else:
            parts.append(_model_files(Path(self.config.model.name)))
        return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]


def _defining_settings(config: Config) -> dict[str, Any]:
    values = config.model_dump(mode="json")
    return {key: lookup(values, key) for key in all_keys() if _is_defining(key)}


def _is_defining(key: str) -> bool:
    return not may_change_on_resume(key) or any(fnmatchcase(key, pattern) for pattern in _ALSO_DEFINING)


def _file_digests(config: Config) -> list[str]:
    """Of the files that settings name. The tasks are compared one by one, after the export."""
    named: list[Any] = [config.model.chat_template]
    for key in _AGENT_FILES:
        value = config.agent.kwargs.get(key)
        named += value if isinstance(value, list) else [value]
    paths = [Path(name) for name in named if name and isinstance(name, str | Path)]
    files = [file_digest(path).hex() for path in paths if path.is_file()]
    return files + [folder_digest(path) for path in paths if path.is_dir()]


def _model_files(folder: Path) -> list[tuple[str, int, int]]:
    """Weights are too large to hash for this, so they are told by their size and their time. A hub's id has none."""
    if not folder.is_absolute():
        return []
    files = sorted(path for path in folder.glob("*") if path.is_file())
    return [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in files]
