"""Turns rows into fix tasks. A task that is up to date is kept, and so is the verdict on a row that shows no bug."""

import hashlib
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from seatrial.base.files import new_folder, write_text
from seatrial.config.sections import SandboxConfig
from seatrial.data.batch_export import ExportJob, RowPlanner, UnusableRowError, folder_name
from seatrial.data.localization.repositories import Repositories
from seatrial.data.sources import FixExporter
from seatrial.data.tables import Row
from seatrial.fix_tasks.environments import NoFailingTestsError, file_of
from seatrial.fix_tasks.prepared import refuse_host_sandbox
from seatrial.fix_tasks.rows.checking import listed_files
from seatrial.fix_tasks.rows.parsing import FixRow, parse_fix_row, row_files
from seatrial.fix_tasks.rows.suites import SuitePool, open_suite_pool
from seatrial.fix_tasks.task_folder import (
    TASK_FORMAT,
    Environment,
    ImageEnvironment,
    instruction_for,
    is_fix_task,
    write_fix_task,
)

_VERDICTS = ".unusable"
"""The folder in the output that remembers, by each row's digest, why its tests show no bug."""


def fix_exporter(sandbox: SandboxConfig | None = None, stopped: threading.Event | None = None) -> FixExporter:
    """Return the exporter of tasks that are to run in this sandbox, which by default is the local one.

    Setting `stopped` from another thread ends an export that is running tests, with a `CancelledError`.
    """
    sandbox = sandbox or SandboxConfig()
    open_planner = partial(_open_planner, sandbox, stopped or threading.Event())
    return FixExporter(open_planner, prefers_images=sandbox.type not in ("local", "host"))


@contextmanager
def _open_planner(
    sandbox: SandboxConfig, stopped: threading.Event, repositories: Repositories, use_images: bool
) -> Iterator[RowPlanner]:
    refuse_host_sandbox(sandbox)
    with open_suite_pool(sandbox, stopped) as suites:
        yield _FixTaskWriter(repositories, suites, use_images).plan


@dataclass(frozen=True)
class _FixTaskWriter:
    repositories: Repositories
    suites: SuitePool
    use_images: bool

    def plan(self, row: Row) -> ExportJob:
        name = folder_name(row.values.get("instance_id"), "instance_id")
        return ExportJob(name, partial(self._export, parse_fix_row(row.values, use_images=self.use_images)))

    def _export(self, row: FixRow, target: Path) -> bool:
        """Write the task at `target`. Return False if it was already up to date."""
        row_digest = hashlib.sha256(f"{row!r}{TASK_FORMAT}".encode()).hexdigest()[:16]
        if _is_up_to_date(target, row_digest):
            return False
        verdict = target.parent / _VERDICTS / row_digest
        if not verdict.exists():
            try:
                self._write(row, target, row_digest)
                return True
            except NoFailingTestsError as reason:
                write_text(verdict, str(reason).encode(errors="replace").decode(), sync=False)
        raise UnusableRowError(verdict.read_text(encoding="utf-8"))

    def _write(self, row: FixRow, target: Path, row_digest: str) -> None:
        commit = self.repositories.archive(row.instance.repo, row.instance.commit)
        files = row_files(row, commit.read)
        environment: Environment
        if row.image:
            environment = ImageEnvironment(row.image)
            graded_files = set(listed_files(row, files))
            fail_to_pass = row.fail_to_pass
            pass_to_pass = [test for test in row.pass_to_pass if file_of(test) in graded_files]
            seconds = None
        else:
            environment, tests = self.suites.measure(row, commit, files)
            fail_to_pass = tests.fail_to_pass
            pass_to_pass = tests.pass_to_pass
            seconds = tests.seconds

        def read_buggy(path: str) -> bytes | None:
            if path in files.bug:
                return files.bug[path]
            return commit.read(path)

        trimmed = {}
        if not row.test_patch:  # The failing tests are in the tree already.
            # Imported here, because every run imports this module, and few need the slow import of libcst.
            from seatrial.fix_tasks.hidden_tests import without_tests

            trimmed = without_tests(read_buggy, [test for test in fail_to_pass if file_of(test) not in files.fix])
        with new_folder(target, sync=False) as folder:
            write_fix_task(
                folder,
                instruction=instruction_for(row.instance.statement, environment),
                environment=environment,
                bug={**files.bug, **trimmed},
                fix=files.fix,
                hidden_tests={**{path: read_buggy(path) for path in trimmed}, **files.tests},
                fail_to_pass=fail_to_pass,
                pass_to_pass=pass_to_pass,
                metadata={
                    "family": row.instance.repo,
                    "changed_functions": files.changed_functions,
                    "row_digest": row_digest,
                },
                test_seconds=seconds,
            )


def _is_up_to_date(target: Path, row_digest: str) -> bool:
    """Whether `target` was exported from the same row. Refuses a folder that no export wrote, to keep it intact."""
    if not target.exists():
        return False
    settings = ""
    if is_fix_task(target) and (target / "task.toml").is_file():
        settings = (target / "task.toml").read_text(errors="replace")
    if "row_digest" not in settings:
        raise UnusableRowError("a folder of its name exists already, and was not written by an export")
    return row_digest in settings
