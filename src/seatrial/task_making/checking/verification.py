"""Decides whether a bug makes a sound task, by running the tests with it and without it."""

import asyncio
import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from seatrial.fix_tasks.environments import PytestOutcome, Suite, SuiteRun, file_of
from seatrial.task_making.bugs import Bug, Changes, UnusableBugError
from seatrial.task_making.checking.baseline import Baseline

MAX_TEST_FILES = 3
_MAX_TESTS = 300
"""A task's second or third test file is left out if it would bring the task to more tests than this."""
_RUNAWAY_ERRORS = ("CpuLimitExceeded", "MemoryError")


@dataclass(frozen=True)
class VerifiedBug:
    """A bug that the tests notice every time."""

    bug: Bug
    failures: dict[str, tuple[PytestOutcome, PytestOutcome]]
    """The tests that pass without the bug and fail with it, each with its outcome in the two runs with the bug."""
    pass_to_pass: list[str]
    seconds: float
    """How long the tests take without the bug."""


class BugVerifier:
    """Verifies bugs, as many at once as it has suites. A verdict depends on no other bug."""

    def __init__(self, suites: Sequence[Suite], baseline: Baseline) -> None:
        self.capacity = len(suites)
        """How many bugs it verifies at once."""
        self._baseline = baseline
        self._idle_suites: asyncio.Queue[Suite] = asyncio.Queue()
        for suite in suites:
            self._idle_suites.put_nowait(suite)
        self._seconds_by_file: dict[str, list[float]] = defaultdict(list)
        for test, seconds in baseline.tests.items():
            self._seconds_by_file[file_of(test)].append(seconds)
        self._passing_without_bug: dict[object, set[str]] = {}
        self._locks: dict[object, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def verify(self, bug: Bug) -> VerifiedBug:
        """Raises an `UnusableBugError` unless some tests fail with the bug, twice, and pass without it, twice."""
        suite = await self._idle_suites.get()
        try:
            return await self._verify(suite, bug)
        finally:
            self._idle_suites.put_nowait(suite)

    async def _verify(self, suite: Suite, bug: Bug) -> VerifiedBug:
        files = self._files_for(bug)
        changes = {**bug.code, **bug.documents}
        covering = [test for test in bug.tests if file_of(test) in files]
        if not covering or not (await self._run(suite, covering, changes, stop_at_first_failure=True)).failed:
            raise UnusableBugError("no test notices it")

        # From here on whole files are run, as the grader runs them.
        first = await self._run(suite, files, changes)
        passing = await self._passing(suite, files, bug.documents)
        failing = [test for test in first.failed if test in passing]
        if not failing:
            raise UnusableBugError("no test notices it")
        if any(first.outcomes[test].exception == "NameError" for test in failing):
            raise UnusableBugError("it leaves a name undefined, which any linter finds")
        second = await self._run(suite, files, changes)
        still_passing = passing.intersection(first.passed)
        if passing.intersection(second.failed) != set(failing) or passing.intersection(second.passed) != still_passing:
            raise UnusableBugError("its tests fail only sometimes")
        failures = {test: (first.outcomes[test], second.outcomes[test]) for test in failing}
        seconds = sum(sum(self._seconds_by_file[file]) for file in files)
        return VerifiedBug(bug, failures, [test for test in first.passed if test in passing], seconds)

    def _files_for(self, bug: Bug) -> list[str]:
        """Choose the test files that grade a bug: those with the most tests that run its code."""
        counts = Counter(file_of(test) for test in bug.tests)
        files: list[str] = []
        total = 0
        for file in sorted(counts, key=lambda file: (-counts[file], file))[:MAX_TEST_FILES]:
            size = len(self._seconds_by_file[file])
            if not files or total + size <= _MAX_TESTS:
                files.append(file)
                total += size
        return sorted(files)

    async def _passing(self, suite: Suite, files: list[str], documents: Changes) -> set[str]:
        """Return the tests that pass twice when just these files are run without a bug. Many bugs share the answer."""
        key = (tuple(files), frozenset(documents.items()))
        async with self._locks[key]:
            if key not in self._passing_without_bug:
                first = await self._run(suite, files, documents)
                second = await self._run(suite, files, documents)
                self._passing_without_bug[key] = self._baseline.tests.keys() & first.passed & set(second.passed)
        return self._passing_without_bug[key]

    async def _run(
        self, suite: Suite, tests: list[str], changes: Changes, *, stop_at_first_failure: bool = False
    ) -> SuiteRun:
        """A hang is recognised by its CPU time, so that a busy machine gives the same verdicts as an idle one."""
        seconds = [seconds for file in set(map(file_of, tests)) for seconds in self._seconds_by_file[file]]
        cpu_seconds = math.ceil(3 + 2 * self._baseline.start_seconds + 10 * sum(seconds))
        run = await suite.run(
            tests,
            changes,
            timeout=60 + 10 * cpu_seconds,
            cpu_seconds=cpu_seconds,
            test_cpu_seconds=math.ceil(1 + 10 * max(seconds)),
            stop_at_first_failure=stop_at_first_failure,
            stop_at_cpu_limit=True,
        )
        if run.ending != "finished" or any(run.outcomes[test].exception in _RUNAWAY_ERRORS for test in run.failed):
            raise UnusableBugError("it makes the tests hang or crash")
        if run.collection_errors:
            raise UnusableBugError("it breaks an import")
        return run
