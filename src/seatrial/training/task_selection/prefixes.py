"""The rules of `rollout.prefixes`: which groups start from the first turns of a successful episode, and from how many.

A group in which every rollout fails alike teaches nothing. The next group of that task starts half-way through an
episode that passed. The prefix then grows while the task's groups stay stuck, and shrinks while most rollouts pass.
"""

import math
from collections.abc import Callable, Sequence

from seatrial.reporting.metrics import has_passed
from seatrial.runs.episodes import Episode
from seatrial.runs.records import TEACHER, GroupResult, Prefix
from seatrial.training.task_selection.curriculum import baseline_rewards, disagreement

_SHRINK_STEPS = 8
"""While most rollouts pass, each group takes this fraction of the successful episode off the prefix."""


def group_result(group: Sequence[Episode], prefix: Prefix | None, full_reward: float) -> GroupResult:
    """Returns what the batch record keeps of a group, for the choice of later prefixes."""
    graded = [episode for episode in group if episode.outcome.in_baseline]
    passed = [episode for episode in graded if has_passed(episode.outcome, full_reward)]
    solution = None
    # An episode of one turn has no prefix, and one that touched the tests would teach others to.
    usable = [episode for episode in passed if len(episode.turns) > 1 and not episode.outcome.is_flagged]
    if usable and prefix is None:
        shortest = min(usable, key=lambda episode: len(episode.turns))
        solution = Prefix(shortest.id, len(shortest.turns))
    differs = disagreement(baseline_rewards(group)) > 0
    return GroupResult(group[0].task, len(graded), len(passed), differs, prefix, solution)


class PrefixSchedule:
    """Chooses the prefix of each task's next group. A choice depends only on the groups observed so far.

    `teacher_turns` gives the length of the teacher's episode of a task, or None if there is none.
    """

    def __init__(self, teacher_turns: Callable[[str], int | None]) -> None:
        self._teacher_turns = teacher_turns
        self._own: dict[str, Prefix] = {}
        """The whole of each task's latest unaided episode that passed."""
        self._source: dict[str, Prefix] = {}
        """The whole of the episode that each task's prefixes are cut from."""
        self._turns: dict[str, int] = {}
        """The length of each task's next prefix. It is 0 or absent for a task that starts unaided."""
        self._last_helpful: dict[str, int] = {}
        """The length of the latest prefix from which the task's rollouts passed or differed."""

    def choose(self, task: str) -> Prefix | None:
        turns = self._turns.get(task)
        if not turns:
            return None
        return Prefix(self._source[task].episode, turns)

    def observe(self, result: GroupResult) -> None:
        if result.graded < 2:  # Errors show nothing about the task.
            return
        if result.prefix is None:
            self._observe_unaided(result)
        elif result.prefix.episode == self._source_id(result.task):  # Else it began before the source was replaced.
            self._observe_aided(result, result.prefix.turns)

    def _source_id(self, task: str) -> str | None:
        if task not in self._source:
            return None
        return self._source[task].episode

    def _observe_unaided(self, result: GroupResult) -> None:
        task = result.task
        if result.solution:
            self._own[task] = result.solution
        if not result.is_stuck:
            self._turns[task] = 0
            return
        if self._turns.get(task):  # This group began before the task was known to be stuck.
            return
        source = self._own.get(task) or self._teacher_episode(task)
        if source is None:
            return
        if source != self._source.get(task):
            self._source[task] = source
            self._last_helpful.pop(task, None)
        self._turns[task] = self._last_helpful.get(task, source.turns // 2)

    def _observe_aided(self, result: GroupResult, turns: int) -> None:
        task = result.task
        source = self._source[task]
        longest = source.turns - 1
        if not result.is_stuck:
            self._last_helpful[task] = turns
            self._turns[task] = _shrunk(turns, result, source.turns)
        elif turns < longest:
            self._turns[task] = math.ceil((turns + longest) / 2)
        else:  # Even all but its last turn do not help. The episode may have passed by luck.
            self._turns[task] = 0
            self._last_helpful.pop(task, None)
            if self._own.get(task) == source:
                del self._own[task]

    def _teacher_episode(self, task: str) -> Prefix | None:
        turns = self._teacher_turns(task)
        if turns is None:
            return None
        return Prefix(TEACHER, turns)


def _shrunk(turns: int, result: GroupResult, source_turns: int) -> int:
    """A prefix from which up to half of the rollouts pass is kept, because such a group teaches most."""
    if result.passed == result.graded:
        return turns // 2
    if 2 * result.passed > result.graded:
        return max(0, turns - math.ceil(source_turns / _SHRINK_STEPS))
    return turns
