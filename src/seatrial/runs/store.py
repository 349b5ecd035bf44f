"""Writes a run folder, as its one writer. Each record is durable before the work that depends on it begins."""

import os
import re
import shutil
import uuid
from contextlib import suppress
from dataclasses import asdict
from datetime import UTC, datetime
from fnmatch import fnmatchcase
from typing import Any

from filelock import Timeout

from seatrial.base.errors import SetupError
from seatrial.base.files import remove_folder, write_json, write_text
from seatrial.base.paths import display_path
from seatrial.config import Config
from seatrial.config.resuming import StoredSettings, given_keys, has_begun
from seatrial.runs.episodes import Episode
from seatrial.runs.folder import FORMAT, SCHEDULED_RUNS, SIDE_RUNS, RunFolder
from seatrial.runs.processes import this_process
from seatrial.runs.records import BatchRecord, Origin, Prefix, RewardsByDigest, TaskRef, TaskSplit
from seatrial.runs.resuming.advice import resume_problems
from seatrial.runs.resuming.journal import JOURNALS, prune_journals
from seatrial.runs.resuming.migration import upgrade_to_format_2
from seatrial.runs.resuming.task_changes import resumed_split
from seatrial.runs.routing import write_routing
from seatrial.trainer.tokenizer import TokenizerSpec

_ALLOWED_IN_NEW_FOLDER = (".*", SIDE_RUNS, SCHEDULED_RUNS, "lost+found", "*.pid", "*.log", "nohup.out")
"""What a new run's folder may hold already. A launch script writes the last three."""
_RESERVE_BYTES = 256 << 10
_NEW_FOLDER = "Set run.dir to a new folder."


class RunStore(RunFolder):
    """A run folder that this process has locked, and may write to."""

    def __init__(self, config: Config, flow_run: str | None = None) -> None:
        """Creates the run's folder, or opens it to resume. The lock is held until `unlock` or `close`."""
        super().__init__(config.run_dir)
        self._take_lock()
        try:
            given = given_keys(config) | self._create_or_reopen(config)
            self.previous_flow_run: str | None = self.header().get("flow_run")
            self._clear_leftovers()
            self._update_header(
                format=FORMAT,
                state="running",
                error=None,
                dir=str(self.path.resolve()),
                driver=this_process(),
                flow_run=flow_run,
                given=sorted(given),
            )
            self._write("config.json", config.model_dump(mode="json"))
            log_name = config.origins.log_name
            if log_name and not os.path.lexists(self.path / log_name):
                (self.path / log_name).symlink_to(self.log.name)
            self.reserve.write_bytes(os.urandom(_RESERVE_BYTES))
        except BaseException:
            self._lock.release()
            raise

    def _create_or_reopen(self, config: Config) -> set[str]:
        """Returns the keys of the settings that earlier launches of this run were given."""
        if not self.exists:
            created = datetime.now(UTC).isoformat(timespec="seconds")
            self._write("run.json", {"format": FORMAT, "id": uuid.uuid4().hex, "created": created})
            return set()
        given = self._refuse_other_settings(config)
        if self.header()["format"] == 1:
            upgrade_to_format_2(self.path)
        return given

    def _clear_leftovers(self) -> None:
        """Removes what an earlier launch left behind that does not hold for this one."""
        if self.is_copy_of_live_run():
            for lease in self.leases.still_open():
                self.leases.close(lease)
        self.stop_request.unlink(missing_ok=True)
        self._stage.unlink(missing_ok=True)
        self.remove_partial_writes()
        if not self.has_begun:  # This launch may have other tasks, another seed or another run.continue_from.
            remove_folder(self.path / "draws")
            remove_folder(self.teacher)
            (self.path / "earlier_rewards.json").unlink(missing_ok=True)
            self._update_header(origin=None)

    def record_end(self, state: str, error: str | None = None) -> None:
        """`state` is `completed`, `failed` or `stopped`."""
        self.reserve.unlink(missing_ok=True)
        self._update_header(state=state, error=error)

    def unlock(self) -> None:
        self._lock.release()

    def close(self, state: str, error: str | None = None) -> None:
        try:
            self.record_end(state, error)
        finally:
            self.unlock()

    def record_stage(self, name: str) -> None:
        """The stage is only shown to the user, so a full disk does not make this fail."""
        with suppress(OSError):
            write_text(self._stage, f"{name}\n", sync=False)

    @property
    def has_begun(self) -> bool:
        """Whether the run has an episode or a warm start, and so can no longer change its tasks or settings."""
        return has_begun(self.path)

    def tasks_if_begun(self) -> TaskSplit | None:
        """The tasks that the run must keep to, or None if it may still take others."""
        if not self.has_begun:
            return None
        return self.tasks()

    def record_tasks(self, split: TaskSplit) -> TaskSplit:
        """Returns the split to go on with. Raises a `SetupError` if the tasks have changed since the run began."""
        before = self.tasks_if_begun()
        if before is not None:
            split, outdated = resumed_split(self, before, split)
            for name in reversed(outdated):  # Last attempts first, so that those left are numbered without a gap.
                self._move_episode_aside(name)
        self._write("tasks.json", asdict(split, dict_factory=_without_nulls))
        return split

    def replace_tasks(self, split: TaskSplit) -> None:
        """For a folder that trains nothing, whose tasks may change freely between launches.

        An evaluation's episodes are named after their task's place. Those of a place whose task has changed run again.
        """
        before = self.tasks() or TaskSplit((), ())
        pairs = enumerate(zip(before.eval, split.eval, strict=False))
        kept = {place for place, (old, new) in pairs if (old.name, old.digest) == (new.name, new.digest)}
        for name in reversed(self.episode_ids()):  # Last attempts first, as above.
            match = re.match(r"e\d+-t(\d+)-", name)
            if match and int(match[1]) not in kept:
                self._move_episode_aside(name)
        self._write("tasks.json", asdict(split, dict_factory=_without_nulls))

    def record_working_verifier(self, task: TaskRef) -> None:
        self._write(f"verifiers/{task.digest}.json", {"task": task.name})

    def record_draw(self, number: int, task: TaskRef, prefix: Prefix | None = None) -> None:
        name = f"draws/{number:07}.json"
        values: dict[str, Any] = {"draw": number, "task": task.name, "digest": task.digest}
        if prefix:
            values["prefix"] = asdict(prefix)
        if self._read(name) != values:
            self._write(name, values)

    def record_teacher_episode(self, episode: Episode) -> None:
        write_json(self._teacher_file(episode.task), episode.to_json())

    def record_earlier_rewards(self, rewards: RewardsByDigest) -> None:
        write_json(self.path / "earlier_rewards.json", rewards)

    def record_episode(self, episode: Episode) -> None:
        write_routing(self.path, episode)
        write_json(self.path / "episodes" / f"{episode.id}.json", episode.to_json())

    def record_batch(self, batch: BatchRecord) -> None:
        self._write(f"batches/{batch.step:06}.json", asdict(batch, dict_factory=_without_nulls))
        prune_journals(self.path, first_kept_draw=batch.cursor)

    def record_step(self, metrics: dict[str, Any]) -> None:
        self._write(f"steps/{metrics['step']:06}.json", metrics)

    def record_eval(self, metrics: dict[str, Any]) -> None:
        self._write(f"evals/{metrics['step']:06}.json", metrics)
        prune_journals(self.path, first_kept_draw=0)

    def record_origin(self, origin: Origin) -> None:
        self._update_header(origin=asdict(origin))

    def record_oracle_reward(self, task: TaskRef, reward: float | None) -> None:
        self._update_header(oracle_rewards={task.name: reward})

    def record_tokenizer(self, tokenizer: TokenizerSpec) -> None:
        """The report and `seatrial replay` need the tokenizer, on a machine that may not have the model."""
        values = asdict(tokenizer)
        write_text(self.tokenizer, values.pop("tokenizer_json"))
        write_json(self.chat_format, values | {"end_tokens": sorted(tokenizer.end_tokens)}, indent=1)

    def record_chat_template(self, text: str | None) -> None:
        """Keeps the user's own template, so that a resume can tell whether its file has changed."""
        if text is None:
            self.chat_template.unlink(missing_ok=True)
        else:
            write_text(self.chat_template, text)

    def record_model(self, step: int) -> None:
        self._update_header(model_step=step)

    def prune_trials(self, step: int) -> int:
        """Removes the trial folders of the graded episodes of a step, and of its evaluation. Returns how many."""
        names = []
        batch = self.batch(step)
        if batch:
            names += [name for group in batch.groups for name in group]
        if self._read(f"evals/{step:06}.json"):
            names += [path.name for path in self.trials.glob(f"e{step:06}-*")]
        present = [name for name in names if (self.trials / name).exists()]
        graded = [name for name in present if self.episode(name).outcome.reward is not None]
        for name in graded:
            shutil.rmtree(self.trials / name, ignore_errors=True)
        return len(graded)

    def _move_episode_aside(self, name: str) -> None:
        """Moves an episode to `outdated/`. Its rollout then runs again, as if this attempt had not been made."""
        aside = self.path / "outdated" / f"{name}-{uuid.uuid4().hex[:8]}.json"
        aside.parent.mkdir(exist_ok=True)
        (self.path / "episodes" / f"{name}.json").rename(aside)

    def _take_lock(self) -> None:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            names = [entry.name for entry in self.path.iterdir()]
            other_files = [
                name for name in names if not any(fnmatchcase(name, pattern) for pattern in _ALLOWED_IN_NEW_FOLDER)
            ]
            if other_files and not self.exists:
                raise SetupError(
                    f"run.dir: {display_path(self.path)} holds other files, such as {other_files[0]}. {_NEW_FOLDER}"
                )
            self._lock.acquire(timeout=1)  # `seatrial status` holds it for a moment.
        except Timeout:
            raise SetupError(
                f"run.dir: another run is using {display_path(self.path)}. End it with `seatrial stop`. {_NEW_FOLDER}"
            ) from None
        except OSError as error:
            raise SetupError(f"run.dir: {display_path(self.path)} cannot be written: {error.strerror}.") from error

    def _refuse_other_settings(self, config: Config) -> set[str]:
        """Raises a `SetupError` if a setting would change past steps. Returns the keys given to earlier launches."""
        self.header()
        if not self.has_begun:
            self._drop_turns_of_other_settings(config)
            return set()
        problems = resume_problems(self, config)
        if problems:
            raise SetupError(*problems)
        return StoredSettings(self.path).given

    def _drop_turns_of_other_settings(self, config: Config) -> None:
        """A run without an episode may take any other settings, such as another model. Its turns then do not hold."""
        journals = self.path / JOURNALS
        if journals.exists() and not StoredSettings(self.path).is_run_of(config):
            remove_folder(journals)

    def _update_header(self, **values: Any) -> None:
        self._write("run.json", self.header() | values)

    def _write(self, name: str, values: dict[str, Any]) -> None:
        write_json(self.path / name, values, indent=1)


def _without_nulls(fields: list[tuple[str, Any]]) -> dict[str, Any]:
    """Leaves out the fields of features that the run does not use."""
    return {name: value for name, value in fields if value is not None}
