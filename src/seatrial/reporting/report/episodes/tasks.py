"""Sums up each task over the whole run: before and after, its pass rate, and what stands out about it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from seatrial.base.files import read_json
from seatrial.reporting.report.episodes.groups import TaskGroup
from seatrial.reporting.report.history import History
from seatrial.runs.reading import EpisodeSummary
from seatrial.runs.records import TaskSplit

HELD_OUT = "held-out"
TRAINING = "training"

FILTERS = {
    "newly-passing": "Failed before, passes now",
    "newly-failing": "Passed before, fails now",
    "gained": "Reward rose",
    "lost": "Reward fell",
    "never-rewarded": "Never rewarded",
    "always-passed": "Always passed",
    "set-aside": "Set aside",
    "flagged": "Flagged",
    "errors": "Errors or retries",
    "aided": "Given a prefix",
}
"""The title of each filter of the table of tasks, by the tag that a task needs to pass it."""

_ROUNDING = 1e-9

type ShownEpisode = tuple[TaskGroup, EpisodeSummary]


@dataclass(eq=False)
class TaskResult:
    """One task's groups, oldest first. A name may be both a training task and a held-out one."""

    name: str
    part: str
    """`HELD_OUT` or `TRAINING`."""
    source: str | None = None
    groups: list[TaskGroup] = field(default_factory=list)
    before: TaskGroup | None = None
    after: TaskGroup | None = None
    set_aside: str = ""
    """Why the task is no longer drawn, or was left out from the start."""
    paid_command: str | None = None
    """The cheat for which a hackable task pays."""

    @cached_property
    def unaided(self) -> list[TaskGroup]:
        """The groups that have a reward, and whose rewards are the model's own."""
        return [group for group in self.groups if group.graded and not group.is_aided]

    @cached_property
    def rewards(self) -> list[float]:
        return [reward for group in self.unaided for reward in group.rewards]

    @cached_property
    def passes(self) -> int:
        return sum(len(group.passed) for group in self.unaided)

    @cached_property
    def flagged(self) -> list[ShownEpisode]:
        return [(group, each) for group in self.groups for each in group.graded if each.outcome.is_flagged]

    @cached_property
    def failed_attempts(self) -> int:
        return sum(len(group.failed_attempts) for group in self.groups)

    @cached_property
    def change(self) -> float | None:
        if self.before is None or self.after is None:
            return None
        change = self.after.mean_reward - self.before.mean_reward
        return change if abs(change) > _ROUNDING else 0.0

    @cached_property
    def tags(self) -> list[str]:
        """The keys of the `FILTERS` that the task passes."""
        before = self.before
        after = self.after
        is_rewarded = any((each.outcome.verifier_reward or 0) > 0 for group in self.unaided for each in group.graded)
        applies = {
            "newly-passing": before and after and not before.passed and after.passed,
            "newly-failing": before and after and before.passed and not after.passed,
            "gained": (self.change or 0) > 0,
            "lost": (self.change or 0) < 0,
            "never-rewarded": self.rewards and not is_rewarded,
            "always-passed": self.rewards and self.passes == len(self.rewards),
            "set-aside": self.set_aside,
            "flagged": self.flagged,
            "errors": self.failed_attempts,
            "aided": any(group.is_aided for group in self.groups),
        }
        return [tag for tag in FILTERS if applies[tag]]

    @cached_property
    def pair(self) -> list[ShownEpisode]:
        """The episodes that the task's view opens with: one before and one after, which show the change if any."""
        before = self.before
        after = self.after
        if before and after:
            if "newly-passing" in self.tags:
                return [(before, before.graded[-1]), (after, _first_pass(after))]
            if "newly-failing" in self.tags:
                return [(before, _first_pass(before)), (after, after.graded[-1])]
            first = before.graded[-1] if "gained" in self.tags else before.graded[0]
            last = after.graded[-1] if "lost" in self.tags else after.graded[0]
            return [(before, first), (after, last)]
        if not self.groups:
            return []
        latest = (self.unaided or self.groups)[-1]
        return [(latest, episode) for episode in latest.extremes()]


def task_results(history: History, groups: Sequence[TaskGroup], split: TaskSplit) -> list[TaskResult]:
    """Returns the tasks that have an episode or were set aside. Held-out ones come first, and the largest change."""
    sources = {(TRAINING, task.name): task.source for task in split.train}
    sources |= {(HELD_OUT, task.name): task.source for task in split.eval}
    tasks: dict[tuple[str, str], TaskResult] = {}

    def task_of(part: str, name: str) -> TaskResult:
        if (part, name) not in tasks:
            tasks[part, name] = TaskResult(name, part, sources.get((part, name)))
        return tasks[part, name]

    for group in groups:
        task_of(part_of(group), group.task).groups.append(group)
    for name, reason in _set_aside(history, groups).items():
        task_of(TRAINING, name).set_aside = reason
    for finding in _left_out(history):
        name = finding["name"] or finding["digest"]
        task = task_of(HELD_OUT if (HELD_OUT, name) in sources else TRAINING, name)
        task.set_aside = f"Left out before the run began, because a check found it {finding['verdict']}."
        task.set_aside += f" {finding['detail']}"
        task.paid_command = finding.get("command")

    scored = [record for _, record in history.scored_evals()]
    for task in tasks.values():
        if task.part == TRAINING:
            _compare_draws(task)
        elif len(scored) > 1:
            task.before = next((group for group in task.unaided if group.round.record is scored[0]), None)
            task.after = next((group for group in task.unaided if group.round.record is scored[-1]), None)
    return sorted(tasks.values(), key=lambda task: (task.part != HELD_OUT, -abs(task.change or 0), task.name))


def part_of(group: TaskGroup) -> str:
    return HELD_OUT if group.round.kind == "evaluation" else TRAINING


def _compare_draws(task: TaskResult) -> None:
    """A training task's before and after are its first and its last group, if those are of different steps."""
    trained = [group for group in task.unaided if group.round.kind == "step"]
    if trained and trained[0].round is not trained[-1].round:
        task.before = trained[0]
        task.after = trained[-1]


def _first_pass(group: TaskGroup) -> EpisodeSummary:
    return next(each for each in group.graded if each.id in group.passed)


def _set_aside(history: History, groups: Sequence[TaskGroup]) -> dict[str, str]:
    """Says why each task is set aside in the newest run that has a step."""
    run = history.latest_trained
    if not run.steps:
        return {}
    names = set(run.steps[-1].get("set_aside") or ())
    reasons = dict.fromkeys(sorted(names), "Set aside, because its rollouts errored.")
    for group in groups:
        if group.task in names and group.round.kind == "step" and not group.graded:
            where = group.round.run.step_name(group.round.step)
            cause = group.members[0].outcome.cause
            reasons[group.task] = f"Set aside after {where}, because its rollouts errored: {cause}."
    return reasons


def _left_out(history: History) -> list[Mapping[str, str]]:
    file = history.latest_trained.folder.left_out
    if not file.exists():
        return []
    return list(read_json(file)["tasks"])
