"""Decides which task each group of rollouts gets, and which tasks are set aside for their errors."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from seatrial.base.errors import SeatrialError
from seatrial.data.split import drawn_task
from seatrial.rollout.error_budget import failing_tasks
from seatrial.runs.episodes import Episode
from seatrial.runs.records import GroupResult, Prefix, TaskRef, TaskSplit
from seatrial.runs.store import RunStore
from seatrial.training.task_selection.curriculum import Curriculum, disagreement
from seatrial.training.task_selection.mixture import Mixture
from seatrial.training.task_selection.prefixes import PrefixSchedule

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Draw:
    """One task, picked for one group of rollouts. Draws are numbered through the whole run."""

    number: int
    task: TaskRef
    prefix: Prefix | None = None
    """Where all the group's rollouts start, if not at the beginning."""


@dataclass(frozen=True)
class SetAside:
    """The tasks that a run has stopped drawing, and those that it may stop drawing soon."""

    tasks: list[str]
    suspects: dict[str, int]
    """Tasks that failed for a cause that may pass, such as a sandbox that did not start, with the step of each."""


class TaskSelector:
    """Answers "which task next?" from the seed and the run folder alone, so timing never changes a draw.

    Each draw is recorded before its rollouts start. A resumed run takes the recorded task, and does not choose again.
    `weights` has the weight of each source by its name, if the sources have weights.
    """

    def __init__(
        self,
        store: RunStore,
        tasks: TaskSplit,
        seed: int,
        max_staleness: int,
        *,
        weights: Mapping[str, float] | None = None,
        curriculum: bool = False,
        prefixes: bool = False,
    ) -> None:
        self._store = store
        self._tasks = tasks
        self._tasks_by_name = {task.name: task for task in tasks.train}
        self._seed = seed
        self._max_staleness = max_staleness
        self._mixture = Mixture(tasks.train, weights or {})
        self._curricula: list[Curriculum] = []
        """One for each pool of the mixture, if the curriculum is on."""
        if curriculum:
            self._curricula = [Curriculum(pool, seed) for pool in self._mixture.pools]
        self._prefixes: PrefixSchedule | None = None
        if prefixes:
            self._prefixes = PrefixSchedule(self._teacher_turns)
        self._observed_steps: int | None = None
        """How many batch records have been observed. None until the rewards of earlier runs have been."""

    @property
    def training_tasks(self) -> Sequence[TaskRef]:
        return self._tasks.train

    def draws(self, step: int, count: int) -> list[Draw]:
        """The next `count` draws after those of the step before. Draws of tasks that are set aside are skipped."""
        set_aside = set(self.set_aside_before(step).tasks)
        if all(task.name in set_aside for pool in self._mixture.pools for task in pool):
            raise SeatrialError(
                "Every task has been set aside for its errors. `seatrial check --all` says what is wrong."
            )
        draws: list[Draw] = []
        first = self._first_draw_of(step)
        number = first
        # The last `max_staleness` batches did not exist yet when this step's first rollouts began.
        known_steps = max(0, step - 1 - self._max_staleness)
        if self._curricula or self._prefixes:
            self._observe_up_to(known_steps)
        if self._curricula:
            number = self._first_draw_of(known_steps + 1)
        pending: Counter[str] = Counter()
        while len(draws) < count:
            task = self._task_of(number, pending)
            prefix = self._prefix_of(number, task)
            pending[task.name] += 1
            is_taken = number >= first and task.name not in set_aside
            if is_taken:
                draws.append(Draw(number, task, prefix))
            if is_taken or self._curricula:  # The curriculum's later choices depend on the skipped ones too.
                self._store.record_draw(number, task, prefix)
            number += 1
        return draws

    def set_aside_before(self, step: int) -> SetAside:
        """Returns the tasks that earlier steps have set aside, without those that the user has repaired since."""
        previous = self._store.batch(step - 1)
        if previous is None:
            return SetAside([], {})
        repaired = {name for name, first_step in self._tasks.repaired.items() if first_step == step}
        tasks = [name for name in previous.set_aside if name not in repaired]
        suspects = {name: since for name, since in previous.suspects.items() if name not in repaired}
        return SetAside(tasks, suspects)

    def set_aside_after(self, step: int, episodes: Sequence[Episode]) -> SetAside:
        """Adds the tasks whose episodes all errored in this step.

        If the cause may pass, the task is set aside only when a draw that began after the first failure fails too.
        The draws of the next `max_staleness` steps were under way already, and may have met the same outage.
        """
        before = self.set_aside_before(step)
        tasks = list(before.tasks)
        working = {episode.task for episode in episodes if episode.outcome.shows_working_task}
        suspects = {name: since for name, since in before.suspects.items() if name not in working}
        for episode in failing_tasks(episodes):
            evidence = f"its rollouts errored ({episode.outcome.cause}; see trials/{episode.id})"
            first_failure = suspects.setdefault(episode.task, step)
            if episode.outcome.retryable and step <= first_failure + self._max_staleness:
                logger.warning("%s will be set aside if a later draw fails too: %s.", episode.task, evidence)
            else:
                del suspects[episode.task]
                tasks.append(episode.task)
                logger.warning("%s is set aside: %s.", episode.task, evidence)
        return SetAside(tasks, suspects)

    def _first_draw_of(self, step: int) -> int:
        """A run that continues another goes on from that run's place in the data."""
        previous = self._store.batch(step - 1) or self._store.origin()
        if previous is None:
            return 0
        return previous.cursor

    def _task_of(self, number: int, pending: Counter[str]) -> TaskRef:
        recorded = self._store.drawn_task_name(number)
        if recorded is not None:
            return self._tasks_by_name[recorded]
        pool, earlier_draws = self._mixture.place_of(number)
        if self._curricula:
            return self._curricula[pool].choose(number, pending)
        return drawn_task(self._mixture.pools[pool], self._seed, earlier_draws)

    def _prefix_of(self, number: int, task: TaskRef) -> Prefix | None:
        if self._prefixes is None:
            return None
        if self._store.drawn_task_name(number) is not None:
            return self._store.drawn_prefix(number)
        return self._prefixes.choose(task.name)

    def _teacher_turns(self, task: str) -> int | None:
        episode = self._store.teacher_episode(task)
        if episode is None:
            return None
        return len(episode.turns)

    def _observe_up_to(self, last_step: int) -> None:
        """Shows the curricula and the prefixes the groups that they have not seen yet, up to those of `last_step`."""
        if self._observed_steps is None:
            earlier = self._store.earlier_rewards()
            for task in self._tasks.train:
                for rewards in earlier.get(task.digest, ()):
                    self._observe(task.name, rewards, is_own=False)
                if self._prefixes and task.digest in earlier:
                    self._prefixes.observe(_earlier_result(task, earlier[task.digest][-1]))
            self._observed_steps = 0
        for step in range(self._observed_steps + 1, last_step + 1):
            batch = self._store.batch(step)
            if batch is None:
                raise SeatrialError(f"{self._store.path} has lost the batch record of step {step}, so it cannot go on.")
            for name, rewards in batch.task_rewards or ():
                self._observe(name, rewards, is_own=True)
            if self._prefixes:
                for result in batch.results or ():
                    self._prefixes.observe(result)
            self._observed_steps = step

    def _observe(self, task: str, rewards: Sequence[float], *, is_own: bool) -> None:
        for curriculum in self._curricula:
            curriculum.observe(task, rewards, is_own=is_own)


def _earlier_result(task: TaskRef, rewards: Sequence[float]) -> GroupResult:
    """Of an earlier run only the rewards are known, so any reward above 0 counts as a pass."""
    passed = sum(reward > 0 for reward in rewards)
    return GroupResult(task.name, len(rewards), passed, disagreement(rewards) > 0)
