"""Makes tasks from a repository: builds its environment, tries bugs, and writes those that make sound tasks."""

import asyncio
import logging
import os
from collections import deque
from collections.abc import AsyncGenerator, Iterator
from contextlib import AbstractAsyncContextManager, aclosing, nullcontext
from pathlib import Path

from seatrial.base.errors import SeatrialError, SetupError
from seatrial.base.paths import describe_missing, display_path
from seatrial.base.progress import Progress
from seatrial.cluster.jobs import SchedulerAddress
from seatrial.sandboxes.jail.process import SandboxError
from seatrial.task_making.bugs import Bug, UnusableBugError
from seatrial.task_making.checking.on_workers import WorkersVerifier, verifying_on_workers
from seatrial.task_making.checking.start import RunningSuites, start_suites
from seatrial.task_making.checking.verification import BugVerifier, VerifiedBug
from seatrial.task_making.history.reverts import Reverter, clone_with_history, shallow_clone_advice
from seatrial.task_making.instructions import describe_failures
from seatrial.task_making.journal import Journal, JournalEntry, Recipe, open_journal, refuse_foreign_folder
from seatrial.task_making.mutations.mutants import mutants
from seatrial.task_making.repository.git import Clone, find_clone
from seatrial.task_making.repository.snapshot import Snapshot, take_snapshot
from seatrial.task_making.writing import marks_of, write_task

logger = logging.getLogger(__name__)

_MAX_DEFAULT_WORKERS = 8
_BUGS_AHEAD_PER_WORKER = 8
"""Verdicts are taken in order. While one takes long, the other workers go on with this many bugs each."""
_SAME_BUG = "an earlier task in the folder has the same bug"


async def make_tasks(
    repo: Path,
    out: Path,
    *,
    count: int,
    seed: int = 0,
    source: str = "mutations",
    workers: int | None = None,
    scheduler: SchedulerAddress | None = None,
) -> list[Path]:
    """Bring the number of tasks of `repo` in `out` up to `count`, or as near to it as possible, and return them.

    `source` is `mutations` or `history`. With a `scheduler`, its workers try the bugs. Raises a `SetupError` if not
    even one task can be made.
    """
    repo = repo.resolve()
    out = out.resolve()
    if not repo.exists():
        raise SetupError(f"REPO: {describe_missing(repo)}")
    if not repo.is_dir():
        raise SetupError(f"REPO: {display_path(repo)} is a file. Name the package's folder; unpack an archive first.")
    if repo.is_relative_to(out):
        raise SetupError(f"OUT: {display_path(out)} holds the repository. Name a new folder for the tasks.")
    refuse_foreign_folder(out)
    clone = find_clone(repo)
    if source == "history":
        clone = clone_with_history(repo)
        seed = 0  # The newest commits are taken first, whatever the seed.
    snapshot = take_snapshot(repo, out)
    recipe = Recipe(snapshot.name, snapshot.digest, source, seed)
    with open_journal(out, recipe) as journal:
        made_before = len(journal.task_names)
        if made_before < count:
            try:
                async with (
                    start_suites(repo, snapshot, workers or _default_workers()) as running,
                    _open_verifier(running, scheduler) as verifier,
                ):
                    if clone and source == "history":
                        bugs = Reverter(clone, snapshot, running.baseline).bugs()
                    else:
                        bugs = mutants(snapshot.folder, running.baseline, seed)
                    await _TaskMaker(out, snapshot, running, verifier, recipe, journal).make(bugs, count)
            except SandboxError as error:
                raise SeatrialError(
                    f"A sandbox failed. The finished tasks are kept, and the same command makes the rest.\n{error}"
                ) from error
    _report(out, count, made_before, recipe, journal, clone)
    return [out / name for name in journal.task_names]


def _default_workers() -> int:
    return min(len(os.sched_getaffinity(0)), _MAX_DEFAULT_WORKERS)


def _open_verifier(
    running: RunningSuites, scheduler: SchedulerAddress | None
) -> AbstractAsyncContextManager[BugVerifier | WorkersVerifier]:
    if scheduler:
        return verifying_on_workers(scheduler, running.suites[0].environment, running.baseline)
    return nullcontext(BugVerifier(running.suites, running.baseline))


class _TaskMaker:
    """Tries one repository's bugs in parallel, and takes the verdicts in order, so that timing decides nothing."""

    def __init__(
        self,
        out: Path,
        snapshot: Snapshot,
        running: RunningSuites,
        verifier: BugVerifier | WorkersVerifier,
        recipe: Recipe,
        journal: Journal,
    ) -> None:
        self._out = out
        self._snapshot = snapshot
        self._environment = running.suites[0].environment
        self._verifier = verifier
        self._recipe = recipe
        self._journal = journal
        self._similar_bugs: list[VerifiedBug] = []
        """These resemble earlier tasks, so they wait until no other bug is left. The journal does not have them."""

    async def make(self, bugs: Iterator[Bug], count: int) -> None:
        """Try bugs until the journal has `count` tasks, or no bug is left."""
        with Progress("tasks", count) as progress:
            progress.done = len(self._journal.task_names)
            async with aclosing(self._start_trials(bugs)) as trials:
                async for bug, trial in trials:
                    try:
                        self._conclude(await trial, progress, accept_similar=False)
                    except UnusableBugError as reason:
                        self._reject(bug, str(reason))
                    if progress.done >= count:
                        return
            for verified in self._similar_bugs:
                self._conclude(verified, progress, accept_similar=True)
                if progress.done >= count:
                    return
                await asyncio.sleep(0)  # Lets a stop take effect.

    async def _start_trials(self, bugs: Iterator[Bug]) -> AsyncGenerator[tuple[Bug, asyncio.Task[VerifiedBug]]]:
        """Yield each bug that has not been tried before, with its verification, which has started ahead of time."""
        started: deque[tuple[Bug, asyncio.Task[VerifiedBug]]] = deque()
        seen = set()
        try:
            while bug := await asyncio.to_thread(next, bugs, None):
                if bug.digest in seen or self._journal.has_tried(bug.digest):
                    continue
                seen.add(bug.digest)
                started.append((bug, asyncio.create_task(self._verify(bug))))
                ahead = self._verifier.capacity * _BUGS_AHEAD_PER_WORKER
                while started and (len(started) >= ahead or started[0][1].done()):
                    yield started.popleft()
            while started:
                yield started.popleft()
        finally:
            for _, trial in started:
                trial.cancel()
            await asyncio.gather(*(trial for _, trial in started), return_exceptions=True)

    async def _verify(self, bug: Bug) -> VerifiedBug:
        if self._journal.has_task_from_other_source(bug.digest):
            raise UnusableBugError(_SAME_BUG)
        if self._snapshot.has_copy_of_fix(bug):
            raise UnusableBugError("another file has a copy of the right code")
        return await self._verifier.verify(bug)

    def _conclude(self, verified: VerifiedBug, progress: Progress, *, accept_similar: bool) -> None:
        """Write the bug's task if it is a new one. Raises an `UnusableBugError` if the bug cannot be described."""
        report = describe_failures(verified, self._snapshot)
        marks = marks_of(verified, report, self._snapshot)
        if self._journal.has_any_mark(marks.same):
            self._reject(verified.bug, _SAME_BUG)
        elif self._journal.has_any_mark(marks.similar) and not accept_similar:
            self._similar_bugs.append(verified)
        else:
            entry = JournalEntry(self._recipe, verified.bug.digest, marks=marks.same + marks.similar)
            write_task(self._out / entry.task_name, verified, report, self._snapshot, self._environment, self._recipe)
            self._journal.add(entry)
            progress.advance()

    def _reject(self, bug: Bug, reason: str) -> None:
        self._journal.add(JournalEntry(self._recipe, bug.digest, rejection=reason))


def _report(out: Path, count: int, made_before: int, recipe: Recipe, journal: Journal, clone: Clone | None) -> None:
    made = len(journal.task_names)
    rejections = [f"  {number:,}: {reason}" for reason, number in journal.rejections.most_common()]
    if rejections:
        rejections.insert(0, "Bugs that were tried and not kept, by reason:")
    cause = "No other mutation of the code that its tests run makes a sound task."
    if clone and recipe.source == "history":
        cause = "No other commit that changed both code and tests can be reverted on today's files as a sound task. "
        cause += shallow_clone_advice(clone) or "--from mutations gives many more."
    if not made:
        raise SetupError(
            "\n".join([f"No task can be made from {recipe.project}. {cause.replace(' other', '')}", *rejections])
        )
    summary = f"{made:,} fix tasks of {recipe.project} are in {display_path(out)} ({made - made_before:,} new)."
    logger.info("%s", "\n".join([*rejections, summary]))
    if made < count:
        logger.warning("Only %d of the %d tasks asked for can be made from %s. %s", made, count, recipe.project, cause)
