"""Sorts a run's episodes into their groups, and places each group in its step or evaluation."""

import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from seatrial.reporting.metrics import has_passed
from seatrial.reporting.report.history import RunRecords
from seatrial.runs.reading import EpisodeName, EpisodeSummary, MetricsRecord, parse_episode_id, was_applied
from seatrial.runs.records import BatchRecord, TaskSplit


@dataclass(frozen=True, eq=False)
class Round:
    """The step or the evaluation that groups belong to. The groups of neither have a round too."""

    run: RunRecords
    kind: str
    """`step`, `evaluation` or `unfinished`."""
    step: int = 0
    record: MetricsRecord | None = None
    """The metrics of the step or the evaluation, once it is finished."""
    batch: BatchRecord | None = None

    @property
    def key(self) -> str:
        if self.kind == "unfinished":
            return self.run.key("unfinished")
        return self.run.key(f"{self.kind}-{self.step}")

    @property
    def label(self) -> str:
        name = self.run.step_name(self.step)
        if self.kind == "step":
            return name.capitalize()
        if self.kind == "evaluation":
            return f"Evaluation at {name}" if self.record else f"Unfinished evaluation at {name}"
        return f"In no finished step of run {self.run.number}" if self.run.number else "In no finished step"

    @property
    def order(self) -> tuple[int, bool, int, bool]:
        """Sorts rounds by time. A step's evaluation comes after it."""
        return self.run.number or 0, self.kind == "unfinished", self.step, self.kind == "evaluation"


@dataclass(eq=False)
class TaskGroup:
    """The episodes of one draw, or of one task in one evaluation."""

    name: str
    task: str
    round: Round
    members: list[EpisodeSummary]
    """The last attempt of each rollout."""
    retried: list[EpisodeSummary]
    """The attempts that another has followed."""
    passed: set[str] = field(default_factory=set)
    """The ids of the members that got the task's full reward."""

    @property
    def key(self) -> str:
        return self.round.run.key(self.name)

    @cached_property
    def is_aided(self) -> bool:
        """Whether the rollouts started from a prefix of a solution, so that their rewards are not the model's own."""
        return any(each.outcome.prefix_turns for each in self.members)

    @cached_property
    def graded(self) -> list[EpisodeSummary]:
        """From the highest reward to the lowest."""
        graded = [each for each in self.members if each.outcome.reward is not None]
        return sorted(graded, key=lambda each: -(each.outcome.reward or 0))

    @cached_property
    def rewards(self) -> list[float]:
        return [each.outcome.reward or 0.0 for each in self.graded]

    @property
    def mean_reward(self) -> float:
        return statistics.fmean(self.rewards)

    @property
    def failed_attempts(self) -> list[EpisodeSummary]:
        """The attempts that were retried, and the members that errored."""
        return self.retried + [each for each in self.members if each.outcome.reward is None]

    def extremes(self) -> list[EpisodeSummary]:
        """The best and the worst member. Errored members stand in if fewer than two were graded."""
        ranked = self.graded
        if len(ranked) < 2:
            ranked = ranked + [each for each in self.members if each.outcome.reward is None]
        if len(ranked) == 1:
            return ranked
        return [ranked[0], ranked[-1]]

    def advantage(self, episode: EpisodeSummary) -> float | None:
        if self.round.batch is None:
            return None
        return self.round.batch.advantages.get(episode.id)

    def idle_reason(self, episode: EpisodeSummary) -> str:
        """Why the episode's reward moved no weight. Empty if it did."""
        if episode in self.retried:
            return "tried again"
        if episode.outcome.reward is None:
            return "errored"
        if self.round.kind == "evaluation":
            return "an evaluation"
        if self.round.record is None:
            return "in no finished step"
        if episode.outcome.masked:
            return "masked"
        if not self.advantage(episode) and self.round.run.config.get("trainer.loss.kl_coefficient"):
            return "no advantage, only the KL penalty"
        if not self.advantage(episode):
            return "no advantage"
        if not was_applied(self.round.record):
            return "the update was skipped"
        return ""


def groups_of(run: RunRecords, episodes: Sequence[EpisodeSummary], split: TaskSplit) -> list[TaskGroup]:
    """Returns the run's groups, oldest first."""
    attempts: dict[str, list[tuple[EpisodeName, EpisodeSummary]]] = defaultdict(list)
    for episode in episodes:
        place = parse_episode_id(episode.id)
        attempts[place.group].append((place, episode))

    step_rounds = _step_rounds(run)
    evaluations = {record["step"]: Round(run, "evaluation", record["step"], record) for record in run.evals}
    unfinished = Round(run, "unfinished")
    groups = []
    for name, own in attempts.items():
        place, first = own[0]
        own_round = step_rounds.get(name, unfinished)
        if place.kind == "eval":
            own_round = evaluations.setdefault(place.number, Round(run, "evaluation", place.number))
        own.sort(key=lambda attempt: (attempt[0].member, attempt[0].attempt))
        last = {place.member: episode for place, episode in own}
        retried = [episode for place, episode in own if last[place.member] is not episode]
        groups.append(TaskGroup(name, first.task, own_round, list(last.values()), retried))
    _mark_passes(groups, run, split)
    return sorted(groups, key=lambda group: group.round.order)


def _step_rounds(run: RunRecords) -> dict[str, Round]:
    """The finished step of each group that has one, by the group's name."""
    rounds: dict[str, Round] = {}
    for record in run.steps:
        batch = run.folder.batch(record["step"])
        if batch:
            own = Round(run, "step", batch.step, record, batch)
            rounds |= {parse_episode_id(group[0]).group: own for group in batch.groups}
    return rounds


def _mark_passes(groups: Sequence[TaskGroup], run: RunRecords, split: TaskSplit) -> None:
    """A step records which episodes passed, and an evaluation each task's full reward. Older records have neither."""
    passed_in_steps = {name for step in run.steps for name in step.get("passed") or ()}
    recorded = {task["name"]: task["pass_reward"] for each in run.evals for task in each.get("per_task") or ()}
    declared = {task.name: task.max_reward for task in (*split.train, *split.eval) if task.max_reward}
    top = _top_reward(groups, run, declared)
    for group in groups:
        if "passed" in (group.round.record or {}) and group.round.kind == "step":
            group.passed = {each.id for each in group.members if each.id in passed_in_steps}
            continue
        full_reward = declared.get(group.task, top)
        if group.round.kind == "evaluation":
            full_reward = recorded.get(group.task, full_reward)
        group.passed = {each.id for each in group.members if has_passed(each.outcome, full_reward)}


def _top_reward(groups: Sequence[TaskGroup], run: RunRecords, declared: Mapping[str, float]) -> float:
    """The oracle's reward on the first task, or else 1, unless an episode on the same scale scored higher."""
    oracles = [reward for name, reward in run.folder.oracle_rewards().items() if reward and name not in declared]
    seen = (
        each.outcome.verifier_reward or 0 for group in groups if group.task not in declared for each in group.graded
    )
    return max([max(oracles, default=1.0), *seen])
