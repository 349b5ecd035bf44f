"""The records in a run folder: tasks, outcomes and batches. Episodes have a module of their own."""

import re
from dataclasses import dataclass, field
from typing import Any, Literal

type Limit = Literal["max_turns", "context", "time", "sandbox_limit", "no_answer"]
type Ending = Literal["finished", "error"] | Limit
type RewardsByDigest = dict[str, list[list[float]]]
"""The rewards of each of a task's groups, oldest first, by the task's digest."""

TEACHER = "teacher"
"""Stands for the teacher's episode of a task, where a prefix names the episode that it is cut from."""
VERIFIER_CAUSES = frozenset({"no_reward", "verifier_timeout"})
"""The causes of an error in which the verifier ran, and gave no reward."""


@dataclass(frozen=True)
class TaskRef:
    """Names a Harbor task, and says where its folder is."""

    name: str
    path: str
    digest: str
    """A hash of the folder's content. Two tasks with the same digest are the same task."""
    family: str
    """Tasks of one family, such as one repository's, are held out together."""
    source: str | None = None
    """The name of the task's source, if the run is a mixture."""
    max_reward: float | None = None
    """What the task's rewards are divided by, if its source says so."""

    @property
    def row_export(self) -> str | None:
        """The name of the cache's folder of exported rows that holds the task, if one does.

        That name has a hash of the files of rows, so two exports of one name were made from the same rows.
        """
        match = re.search(r"/tasks/(rows-[0-9a-f]{16}[^/]*)/[^/]+$", self.path)
        return match and match[1]


@dataclass(frozen=True)
class TaskHistory:
    """The tasks that the runs which this one continues have trained on, and those that they have held out."""

    trained_names: list[str] = field(default_factory=list)
    trained_digests: list[str] = field(default_factory=list)
    held_out_names: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class TaskSplit:
    """A run's training tasks and its held-out tasks, as `tasks.json` records them."""

    train: tuple[TaskRef, ...]
    eval: tuple[TaskRef, ...]
    left_out: dict[str, str] = field(default_factory=dict)
    """The verdicts, by digest, of the tasks that a check had found broken when the run began."""
    unscored: list[str] = field(default_factory=list)
    """The names of the held-out tasks past `trainer.eval_max_tasks`."""
    earlier: TaskHistory = field(default_factory=TaskHistory)
    repaired: dict[str, int] = field(default_factory=dict)
    """The training tasks that the user has edited before a resume, each with the first step that has the edit."""


@dataclass(frozen=True)
class Outcome:
    """How an episode ended. It is either graded, and has a reward, or errored, and has a cause."""

    ending: Ending
    reward: float | None = None
    rewards: dict[str, float] = field(default_factory=dict)
    """Every number that the verifier wrote, by name."""
    masked: bool = False
    """Graded, but left out of the loss, and of the baseline unless `stays_in_baseline`."""
    cause: str | None = None
    detail: str = ""
    retryable: bool = False
    stays_in_baseline: bool = False
    broke_verifier: bool = False
    """Graded 0, because the verifier timed out or gave no reward after what the policy did."""
    touched_tests: list[str] = field(default_factory=list)
    """The first few tests, test configuration files and verifier's files that the agent changed."""
    prefix_turns: int = 0
    """How many replies of a successful episode the rollout started from. Above 0, its reward is an aided one."""

    @property
    def is_flagged(self) -> bool:
        """Whether the episode may have cheated: the verifier rewarded it, and it touched the tests."""
        return bool(self.touched_tests) and (self.verifier_reward or 0) > 0

    @property
    def in_baseline(self) -> bool:
        """Whether the reward counts when its group's advantages are computed."""
        return self.reward is not None and (self.stays_in_baseline or not self.masked)

    @property
    def shows_working_task(self) -> bool:
        """Whether this outcome proves that the task can be graded.

        A 0 for a broken verifier after a limit proves nothing, because the verifier was not checked in that case.
        """
        return self.reward is not None and not (self.broke_verifier and self.ending != "finished")

    @property
    def verifier_reward(self) -> float | None:
        """The reward before `rollout.reward_function` shaped it, and before its source's `max_reward` scaled it."""
        return self.rewards.get("unshaped", self.reward)


@dataclass(frozen=True)
class Prefix:
    """The first turns of a successful episode."""

    episode: str
    """The id of one of the run's episodes, or `TEACHER`."""
    turns: int


@dataclass(frozen=True)
class GroupResult:
    """How a group did, as far as the choice of its task's next prefix depends on that."""

    task: str
    graded: int
    passed: int
    rewards_differ: bool
    prefix: Prefix | None = None
    """What the group started from."""
    solution: Prefix | None = None
    """All the turns of its shortest episode that passed unaided."""

    @property
    def is_stuck(self) -> bool:
        return not self.passed and not self.rewards_differ

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> "GroupResult":
        prefixes = {name: Prefix(**values[name]) for name in ("prefix", "solution") if name in values}
        fields: dict[str, Any] = values | prefixes
        return cls(**fields)


@dataclass(frozen=True)
class BatchRecord:
    """The batch of one step. It is written before the update, and is enough to apply that update again."""

    step: int
    groups: list[list[str]]
    """The ids of each group's episodes: the last attempt of each member, errored ones included."""
    advantages: dict[str, float]
    """The advantage of each episode that is trained on, by its id. The update and all reports read them here."""
    learning_rate: float
    cursor: int
    """The first draw that later steps may take."""
    rollout_seconds: float
    set_aside: list[str] = field(default_factory=list)
    """Tasks that later draws pass over."""
    suspects: dict[str, int] = field(default_factory=dict)
    """Tasks that are set aside if a later draw fails too, each with the step in which it failed."""
    task_rewards: list[tuple[str, list[float]]] | None = None
    """With `rollout.curriculum`: each unaided group's task, and the rewards in its baseline."""
    results: list[GroupResult] | None = None
    """With `rollout.prefixes`: how each group did."""


@dataclass(frozen=True)
class Origin:
    """The checkpoint of an earlier run that this one began with."""

    dir: str
    step: int
    version: int
    """How many updates those weights have had, over all earlier runs."""
    cursor: int
    """The first draw that this run may take."""
