"""Makes a step's batch: rolls out its draws, computes the advantages, and records both before the update."""

import asyncio
import time
from collections.abc import Mapping, Sequence

from seatrial.base.errors import SeatrialError
from seatrial.config import Config
from seatrial.reporting.metrics import has_signal
from seatrial.rollout.attempts import Rollout
from seatrial.rollout.pool import FollowUp, RolloutPool, seed_for
from seatrial.runs.advantages import episode_advantages
from seatrial.runs.episodes import Episode
from seatrial.runs.records import TEACHER, BatchRecord, GroupResult
from seatrial.runs.routing import restore_routing
from seatrial.runs.store import RunStore
from seatrial.trainer.algorithms.advantages import AdvantageEstimator
from seatrial.trainer.protocols import Example
from seatrial.trainer.turns import Turn, turns_for_training
from seatrial.training.full_rewards import full_rewards
from seatrial.training.task_selection.curriculum import baseline_rewards, probe_agrees
from seatrial.training.task_selection.prefixes import group_result
from seatrial.training.task_selection.selector import Draw, TaskSelector

_THIN_SHARE = 0.25
"""A batch is refilled if less than this share of its groups go on after their probe.

AdamW's step is about as long for a small batch as for a large one. So once a batch has some signal, the saved rollouts
teach more in a later step, on newer weights.
"""


class BatchCollector:
    """Collects each step's episodes into a batch record.

    A step takes the next draws in their order. Taking the first to finish would favour short episodes.
    It works in rounds. Each round's rewards decide which groups get their other members, and how many more are drawn.
    Those members do not wait for the next round: the pool starts them as soon as their own group's probe has ended.
    """

    def __init__(
        self, config: Config, store: RunStore, pool: RolloutPool, selector: TaskSelector, estimator: AdvantageEstimator
    ) -> None:
        self._rollout = config.rollout
        self._trainer = config.trainer
        self._most_tasks = config.most_tasks_per_step
        self._seed = config.run.seed
        self._reward_key = config.data.reward_key
        self._store = store
        self._pool = pool
        self._selector = selector
        self._estimator = estimator
        self._prefix_turns: dict[int, tuple[Turn, ...]] = {}
        """The turns of the prefix of each draw that is under way, by the draw's number."""

    async def collect(self, step: int) -> None:
        """Returns once the step's batch record is on disk. The sampler must hold the weights of the step before."""
        began = time.monotonic()
        groups: list[list[Episode]] = []
        advantages: dict[str, float] = {}
        sizes = [self._rollout.first_members] * self._rollout.tasks_per_step
        while sizes != [len(group) for group in groups]:
            draws, groups = await self._roll_out(step, sizes)
            # Of all the groups, because a later round may have retried an errored episode of an earlier one.
            advantages = await asyncio.to_thread(episode_advantages, groups, self._estimator)
            sizes = [self._size_of(group) for group in groups]
            more = max(self._refills_needed(sizes), self._further_draws_needed(groups, advantages))
            room = self._most_tasks - len(groups)
            sizes += [self._rollout.first_members] * min(more, room)
        task_rewards = None
        if self._rollout.curriculum:
            unaided = [group for draw, group in zip(draws, groups, strict=True) if draw.prefix is None]
            task_rewards = [(group[0].task, baseline_rewards(group)) for group in unaided]
        results = None
        if self._rollout.prefixes:
            results = await asyncio.to_thread(self._results_of, draws, groups)
        set_aside = self._selector.set_aside_after(step, [episode for group in groups for episode in group])
        record = BatchRecord(
            step=step,
            groups=[[episode.id for episode in group] for group in groups],
            advantages=advantages,
            learning_rate=self._trainer.learning_rate_at(self._store.first_version() + step),
            cursor=draws[-1].number + 1,
            rollout_seconds=round(time.monotonic() - began, 3),
            set_aside=set_aside.tasks,
            suspects=set_aside.suspects,
            task_rewards=task_rewards,
            results=results,
        )
        self._store.record_batch(record)

    async def _roll_out(self, step: int, sizes: Sequence[int]) -> tuple[list[Draw], list[list[Episode]]]:
        """Returns the step's first draws, and as many episodes of each as `sizes` says.

        The draws of the next `trainer.max_staleness` steps start now too, so none is staler than that when it trains.
        """
        last_step = self._trainer.max_training_steps
        steps_ahead = min(self._trainer.max_staleness, last_step - step)
        steps_drawn_ahead = steps_ahead
        if self._rollout.curriculum or self._rollout.prefixes:
            # Their choices depend on when they are made, which the last step must not change.
            steps_drawn_ahead = self._trainer.max_staleness
        count = len(sizes)
        draws = self._selector.draws(step, count + steps_drawn_ahead * self._rollout.tasks_per_step)
        wanted = draws[:count]
        ahead = draws[count : count + steps_ahead * self._rollout.tasks_per_step]
        version = self._store.first_version() + step - 1
        oldest = version - self._trainer.max_staleness
        self._prefix_turns = await asyncio.to_thread(self._read_prefixes, [*wanted, *ahead])
        whole_groups = [self._rollouts_of(draw, oldest) for draw in wanted]
        for place, draw in enumerate(ahead):
            steps_later = 1 + place // self._rollout.tasks_per_step
            whole_groups.append(self._rollouts_of(draw, oldest + steps_later))
        first = self._rollout.first_members
        all_sizes = [*sizes, *[first] * len(ahead)]
        follow_ups = []
        for group, size in zip(whole_groups, all_sizes, strict=True):
            if size < len(group):
                follow_ups.append(FollowUp(group[:size], group[size:], probe_agrees))
        groups = await self._pool.collect(
            [group[:size] for group, size in zip(whole_groups[:count], sizes, strict=True)],
            f"step {step}/{last_step}",
            ahead=[rollout for group in whole_groups[count:] for rollout in group[:first]],
            follow_ups=follow_ups,
            oldest=oldest,
            excused_tasks=self._excused_tasks(step, draws_so_far=wanted[-1].number + 1),
        )
        return wanted, groups

    def _rollouts_of(self, draw: Draw, oldest_version: int) -> list[Rollout]:
        rollouts = []
        prefix = self._prefix_turns[draw.number]
        for member in range(self._rollout.group_size):
            name = f"d{draw.number:07}-m{member:02}"
            seed = seed_for(self._seed, draw.number, member)
            rollouts.append(
                Rollout(name, draw.task, self._rollout.temperature, seed, oldest_version=oldest_version, prefix=prefix)
            )
        return rollouts

    def _read_prefixes(self, draws: Sequence[Draw]) -> dict[int, tuple[Turn, ...]]:
        return {draw.number: self._prefix_turns.get(draw.number) or self._read_prefix(draw) for draw in draws}

    def _read_prefix(self, draw: Draw) -> tuple[Turn, ...]:
        if draw.prefix is None:
            return ()
        if draw.prefix.episode != TEACHER:
            return self._store.episode(draw.prefix.episode).turns[: draw.prefix.turns]
        episode = self._store.teacher_episode(draw.task.name)
        if episode is None:
            raise SeatrialError(f"{self._store.path} has lost the teacher's episode of {draw.task.name}.")
        return episode.turns[: draw.prefix.turns]

    def _results_of(self, draws: Sequence[Draw], groups: Sequence[Sequence[Episode]]) -> list[GroupResult]:
        episodes = [episode for group in groups for episode in group]
        passing = full_rewards(episodes, self._selector.training_tasks, self._store.oracle_rewards(), self._reward_key)
        return [
            group_result(group, draw.prefix, passing[draw.task.name]) for draw, group in zip(draws, groups, strict=True)
        ]

    def _size_of(self, group: Sequence[Episode]) -> int:
        """How many members the group gets in the end. The curriculum stops one whose first members agree."""
        if len(group) < self._rollout.group_size and probe_agrees(group):
            return len(group)
        return self._rollout.group_size

    def _refills_needed(self, sizes: Sequence[int]) -> int:
        """How many more draws would use up the rollouts that stopped groups have saved, if the batch is thin.

        Only the step's first draws decide that, so that a step refills once. Each round waits for its slowest rollout.
        """
        planned = self._rollout.tasks_per_step
        whole_groups = sizes[:planned].count(self._rollout.group_size)
        if whole_groups >= _THIN_SHARE * planned:
            return 0
        mean_size = sum(sizes[:planned]) / planned
        return round(planned * self._rollout.group_size / mean_size) - len(sizes)

    def _further_draws_needed(self, groups: Sequence[Sequence[Episode]], advantages: Mapping[str, float]) -> int:
        """For `rollout.min_signal_groups`. Twice the shortfall is drawn, because about half will have no signal."""
        shortfall = self._rollout.min_signal_groups - sum(has_signal(group, advantages) for group in groups)
        return 2 * shortfall

    def _excused_tasks(self, step: int, draws_so_far: int) -> int:
        """How many more tasks may fail in all their rollouts without ending the run."""
        allowed = max(1, int(self._rollout.max_error_fraction * draws_so_far))
        return max(0, allowed - len(self._selector.set_aside_before(step).tasks))


async def load_batch(store: RunStore, step: int) -> tuple[BatchRecord, list[list[Episode]]]:
    """Reads a step's batch record, and the episodes of each of its groups."""
    record = store.batch(step)
    if record is None:
        raise SeatrialError(f"{store.path} has lost the batch record of step {step}, so it cannot resume.")

    def read_episode(episode_id: str) -> Episode:
        episode = store.episode(episode_id)
        restore_routing(store.path, episode)
        return episode

    def read_groups() -> list[list[Episode]]:
        return [[read_episode(episode_id) for episode_id in group] for group in record.groups]

    return record, await asyncio.to_thread(read_groups)


def training_examples(groups: Sequence[Sequence[Episode]], advantages: Mapping[str, float]) -> tuple[Example, ...]:
    """What the trainer is given: the turns of each episode that has an advantage, all in one token tree."""
    episodes = [episode for group in groups for episode in group if episode.id in advantages]
    shared_turns = turns_for_training(episode.turns for episode in episodes)
    return tuple(Example(turns, advantages[episode.id]) for episode, turns in zip(episodes, shared_turns, strict=True))
