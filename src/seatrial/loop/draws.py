"""Draws a step's tasks, and rolls them out into its batch record."""

import copy
import logging
import time
from collections.abc import Sequence

from seatrial.data.split import drawn_task
from seatrial.errors import SeatrialError
from seatrial.loop.active import ActiveRun
from seatrial.rollout.runtime import Rollout, seed_for
from seatrial.runs.metrics import Group, step_metrics
from seatrial.runs.records import BatchRecord

logger = logging.getLogger(__name__)


class _Cursor:
    """Goes on from where the step before left off. What it draws follows from the batch records alone."""

    def __init__(self, run: ActiveRun, previous: BatchRecord | None) -> None:
        self._run = run
        start = previous or run.store.origin()
        self.place = start.cursor if start else 0
        self.set_aside = list(previous.set_aside) if previous else []

    def draw(self) -> list[Rollout]:
        run = self._run
        seed, settings = run.config.run.seed, run.config.rollout
        if len(self.set_aside) >= len(run.tasks.train):
            raise SeatrialError(
                "Every task has been set aside for its errors. `seatrial check --all` says what is wrong."
            )
        while (task := drawn_task(run.tasks.train, seed, self.place)).name in self.set_aside:
            self.place += 1
        draw, self.place = self.place, self.place + 1
        run.store.record_draw(draw, task)
        return [
            Rollout(f"d{draw:07}-m{member:02}", task, settings.temperature, seed_for(seed, draw, member))
            for member in range(settings.group_size)
        ]

    def peek(self, groups: int) -> list[Rollout]:
        """The rollouts of the next draws, which later steps will take."""
        cursor = copy.copy(self)
        return [rollout for _ in range(groups) for rollout in cursor.draw()]

    def set_aside_broken(self, groups: Sequence[Group]) -> None:
        """A task is to blame if all its rollouts errored, at every attempt, while other tasks' did not."""
        working = {group[0].task for group in groups if any(episode.outcome.reward is not None for episode in group)}
        for episode in (group[0] for group in groups if working):
            if episode.task not in (*working, *self.set_aside):
                self.set_aside.append(episode.task)
                logger.warning(
                    "%s is set aside: all its rollouts errored (%s; see trials/%s).",
                    episode.task,
                    episode.outcome.cause,
                    episode.id,
                )


async def roll_out(run: ActiveRun, step: int) -> None:
    """Ends with the step's batch record on disk.

    A step takes the next draws in their order, and not the first to finish, which would favour short episodes. The
    draws of `trainer.max_staleness` more steps start now, so none of them can be staler than that when it is trained.
    """
    run.clock.restart()
    if run.store.batch(step):
        return
    config, settings, began = run.config, run.config.rollout, time.monotonic()
    await run.weights.reach(step - 1)
    cursor, label = _Cursor(run, run.store.batch(step - 1)), f"step {step}/{config.trainer.max_training_steps}"
    staleness = config.trainer.max_staleness
    groups_ahead = settings.tasks_per_step * min(staleness, config.trainer.max_training_steps - step)
    oldest = run.store.first_version() + step - 1 - staleness
    wanted: list[list[Rollout]] = []
    more = settings.tasks_per_step
    while more > 0:
        wanted += [cursor.draw() for _ in range(more)]
        groups = await run.runtime.collect(wanted, label, ahead=cursor.peek(groups_ahead), oldest=oldest)
        lacking = settings.min_signal_groups - step_metrics(groups)["groups_with_signal"]
        more = min(2 * lacking, settings.most_tasks_per_step - len(wanted))  # About half will be flat too.
    cursor.set_aside_broken(groups)
    ids = [[episode.id for episode in group] for group in groups]
    rate = config.trainer.learning_rate_at(run.store.first_version() + step)
    seconds = round(time.monotonic() - began, 3)
    run.store.record_batch(BatchRecord(step, ids, rate, cursor.place, seconds, cursor.set_aside))
