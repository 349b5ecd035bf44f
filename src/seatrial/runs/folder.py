"""Reads a run folder. Needs no lock, so it works while the run goes on."""

import fcntl
import hashlib
import os
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from filelock import FileLock

from seatrial.base.errors import SetupError
from seatrial.base.files import PARTIAL, read_json
from seatrial.base.leases import Leases
from seatrial.base.paths import describe_missing, display_path
from seatrial.runs.episodes import Episode, episode_id
from seatrial.runs.records import (
    BatchRecord,
    GroupResult,
    Origin,
    Prefix,
    RewardsByDigest,
    TaskHistory,
    TaskRef,
    TaskSplit,
)
from seatrial.runs.resuming.migration import with_advantages
from seatrial.trainer.tokenizer import TokenizerSpec

FORMAT = 2
SIDE_RUNS = "side"
"""Holds the folders of checks and evaluations, which must not wait for the run's lock or change its records."""
SCHEDULED_RUNS = "scheduled"

_RECORDS = ("batches", "checkpoints", "draws", "episodes", "evals", "leases", "routing", "steps", "verifiers")
_REPORT_WRITE_SECONDS = 2


class RunFolder:
    """The paths and the records of one run. `RunStore` adds the methods that write."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.log = path / "run.log"
        self.trainer_log = path / "trainer.log"
        self.trials = path / "trials"
        self.model = path / "model"
        self.warm_start = path / "checkpoints" / "warm-start"
        self.inherited = path / "checkpoints" / "inherited"
        self.graph = path / "reward_graph.svg"
        self.report = path / "report.html"
        self.tokenizer = path / "tokenizer.json"
        self.chat_format = path / "chat_format.json"
        """The model's own chat template, and the rest that the gateway needs beside the tokenizer."""
        self.teacher = path / "teacher"
        """The teacher's episodes that prefixes are cut from."""
        self.chat_template = path / "chat_template.jinja"
        """A copy of `model.chat_template`, if that is set."""
        self.left_out = path / "left_out.json"
        """Why a check's verdicts keep tasks out of this run. The file exists only if some do."""
        self.leases = Leases(path / "leases")
        self.stop_request = path / ".stop"
        self.reserve = path / ".reserve"
        """A file that is deleted at the end, so that a run on a full disk has room to record its failure."""
        self.releasing = FileLock(path / ".releasing.lock", thread_local=False)
        """The lock that a process holds while it releases this folder's leases."""
        self._stage = path / ".stage"
        self._lock = FileLock(path / ".lock", thread_local=False)

    @property
    def exists(self) -> bool:
        return (self.path / "run.json").is_file()

    def header(self) -> dict[str, Any]:
        """The content of run.json. Raises a `SetupError` if this is no run folder, or one of a later format."""
        if not self.path.exists():
            raise SetupError(f"The run folder {describe_missing(self.path)}")
        try:
            header: dict[str, Any] = read_json(self.path / "run.json")
            version = int(header["format"])
        except (OSError, ValueError, KeyError, TypeError):
            problem = f"{display_path(self.path)} is not a run folder: it has no readable run.json."
            raise SetupError(problem + self._runs_below()) from None
        if version > FORMAT:
            raise SetupError(
                f"{display_path(self.path)} has format {version}; this Seatrial reads up to {FORMAT}. Upgrade it."
            )
        return header

    @property
    def id(self) -> str:
        """32 hexadecimal digits, which stay the same when the run resumes."""
        return str(self.header()["id"])

    def state(self) -> str:
        """`running`, `completed`, `failed`, `stopped`, or `interrupted` if the driver died."""
        state = str(self.header()["state"])
        if state != "running" or self.has_writer():
            return state
        state = str(self.header()["state"])  # The writer may have finished since the first look.
        if state == "running":
            return "interrupted"
        return state

    def stage(self) -> str | None:
        """The stage that the run is in, or was in last."""
        if not self._stage.exists():
            return None
        return self._stage.read_text().strip()

    def has_writer(self) -> bool:
        """Whether a driver holds the folder's lock.

        The lock is tried in shared mode, so that two processes that ask at once do not take each other for the driver.
        """
        try:
            with open(self._lock.lock_file) as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            return True
        except FileNotFoundError:
            pass
        return False

    def is_copy_of_live_run(self) -> bool:
        """Whether this folder was copied from a run that is still going on. Its leases then belong to that run."""
        original = RunFolder(Path(self.header().get("dir", self.path)))
        is_elsewhere = original.exists and not original.path.samefile(self.path)
        return is_elsewhere and original.id == self.id and original.has_writer()

    def with_inner_runs(self) -> list["RunFolder"]:
        """This run, then the checks and evaluations inside it, then its scheduled runs. Each kind is oldest first."""
        inner = []
        for kind in (SIDE_RUNS, SCHEDULED_RUNS):
            inner += [RunFolder(header.parent) for header in sorted(self.path.glob(f"{kind}/*/run.json"))]
        if not inner:
            self.header()  # Raises a clear error if this is no run folder.
        if self.exists:
            return [self, *inner]
        return inner

    def or_latest_inside(self) -> "RunFolder":
        """Returns this run if it exists, else its newest scheduled run, else its last check, preview or evaluation."""
        if self.exists:
            return self
        return self.with_inner_runs()[-1]

    def remove_partial_writes(self) -> None:
        """Removes what a killed process had half written. Only the writer may call this, or anyone if there is none."""
        leftovers = list(self.path.glob(f".*{PARTIAL}"))
        for kind in _RECORDS:
            leftovers += self.path.glob(f"{kind}/.*{PARTIAL}")
        for leftover in leftovers:
            if leftover.is_dir():
                shutil.rmtree(leftover, ignore_errors=True)
            elif not self._may_be_report_in_progress(leftover):
                leftover.unlink(missing_ok=True)

    def _may_be_report_in_progress(self, partial: Path) -> bool:
        """`seatrial report` takes no lock, so a very young partial file of the report may be its work."""
        if not partial.name.startswith((f".{self.report.name}", f".{self.graph.name}")):
            return False
        try:
            return time.time() - partial.stat().st_mtime < _REPORT_WRITE_SECONDS
        except FileNotFoundError:
            return False

    def origin(self) -> Origin | None:
        """The checkpoint of an earlier run that this one began with, if it continues one."""
        values = self.header().get("origin")
        if not values:
            return None
        return Origin(**values)

    def first_version(self) -> int:
        """How many updates the weights had had when the run began."""
        origin = self.origin()
        if origin is None:
            return 0
        return origin.version

    def tasks(self) -> TaskSplit | None:
        values = self._read("tasks.json")
        if values is None:
            return None
        values["train"] = tuple(TaskRef(**task) for task in values["train"])
        values["eval"] = tuple(TaskRef(**task) for task in values["eval"])
        values["earlier"] = TaskHistory(**values.get("earlier", {}))
        return TaskSplit(**values)

    def oracle_rewards(self) -> dict[str, float | None]:
        """What the oracle solution scored in the first-task check, by the task's name. None if the task has none."""
        return dict(self.header().get("oracle_rewards", {}))

    def drawn_task_name(self, number: int) -> str | None:
        """The task that a draw was recorded with, or None if it has not been drawn yet."""
        values = self._read(f"draws/{number:07}.json")
        if values is None:
            return None
        return str(values["task"])

    def drawn_prefix(self, number: int) -> Prefix | None:
        """The prefix that a draw was recorded with, if any."""
        values = self._read(f"draws/{number:07}.json") or {}
        if "prefix" not in values:
            return None
        return Prefix(**values["prefix"])

    def teacher_episode(self, task: str) -> Episode | None:
        """The teacher's successful episode of the training task with this name, if there is one."""
        file = self._teacher_file(task)
        if not file.exists():
            return None
        return Episode.from_json(read_json(file))

    def tokenizer_spec(self) -> TokenizerSpec | None:
        """The tokenizer and the chat template of the run's model. None in a folder that did not record both."""
        if not self.chat_format.exists() or not self.tokenizer.exists():
            return None
        values = read_json(self.chat_format)
        values["end_tokens"] = frozenset(values["end_tokens"])
        return TokenizerSpec(self.tokenizer.read_text(encoding="utf-8"), **values)

    def earlier_rewards(self) -> RewardsByDigest:
        """The rewards from an earlier run or evaluation that the curriculum started with."""
        return dict(self._read("earlier_rewards.json") or {})

    def has_working_verifier(self, task: TaskRef) -> bool:
        """Whether a trial without the policy has shown that the task's verifier gives a reward."""
        return (self.path / "verifiers" / f"{task.digest}.json").exists()

    def episode_ids(self) -> list[str]:
        return sorted(path.stem for path in (self.path / "episodes").glob("*.json"))

    def episode(self, name: str) -> Episode:
        return Episode.from_json(read_json(self.path / "episodes" / f"{name}.json"))

    def last_attempt(self, rollout: str) -> Episode | None:
        attempt = 0
        while (self.path / "episodes" / f"{episode_id(rollout, attempt + 1)}.json").exists():
            attempt += 1
        if attempt == 0:
            return None
        return self.episode(episode_id(rollout, attempt))

    def batch(self, step: int) -> BatchRecord | None:
        values = self._read(f"batches/{step:06}.json")
        if values is None:
            return None
        return self._batch_record(values)

    def batches(self) -> Iterator[BatchRecord]:
        """All the batch records in order, including that of a step whose update has not finished."""
        for path in sorted((self.path / "batches").glob("*.json")):
            yield self._batch_record(read_json(path))

    def step(self, step: int) -> dict[str, Any]:
        return self._read(f"steps/{step:06}.json") or {}

    def steps(self) -> list[dict[str, Any]]:
        """The metrics of each finished step."""
        return self._read_all("steps")

    def steps_done(self) -> int:
        return max((int(path.stem) for path in (self.path / "steps").glob("*.json")), default=0)

    def evals(self) -> list[dict[str, Any]]:
        return self._read_all("evals")

    def checkpoint_path(self, step: int) -> Path:
        return self.path / "checkpoints" / f"step-{step:06}"

    def checkpoints(self) -> list[int]:
        """The steps that have a checkpoint, oldest first."""
        return sorted(int(path.name.removeprefix("step-")) for path in (self.path / "checkpoints").glob("step-*"))

    def _batch_record(self, values: dict[str, Any]) -> BatchRecord:
        values = with_advantages(self.path, values)
        if "results" in values:
            values["results"] = [GroupResult.from_json(result) for result in values["results"]]
        return BatchRecord(**values)

    def _teacher_file(self, task: str) -> Path:
        """A task's name may hold any character, so the file is named by a hash of it."""
        return self.teacher / f"{hashlib.sha256(os.fsencode(task)).hexdigest()[:32]}.json"

    def _runs_below(self) -> str:
        headers = [*self.path.glob("*/run.json"), *self.path.glob("runs/*/run.json")]
        newest = max(headers, key=lambda header: header.stat().st_mtime, default=None)
        if newest is None:
            return ""
        return f" Did you mean {display_path(newest.parent)}, the latest run in it?"

    def _read(self, name: str) -> Any:
        path = self.path / name
        if not path.exists():
            return None
        return read_json(path)

    def _read_all(self, kind: str) -> list[dict[str, Any]]:
        return [read_json(path) for path in sorted((self.path / kind).glob("*.json"))]
