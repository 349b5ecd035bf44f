"""Runs rollouts side by side, retries those that fail, and records each attempt as an episode."""

import asyncio
import hashlib
import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

from seatrial.base.errors import TransientError
from seatrial.base.paths import cache_dir, diagnose_full_disk
from seatrial.base.progress import Progress
from seatrial.config import Config
from seatrial.gateway.server import without_keys
from seatrial.gateway.session import ServedModel
from seatrial.rollout.attempts import AttemptRunner
from seatrial.rollout.attempts import Rollout as Rollout
from seatrial.rollout.error_budget import too_many_errors
from seatrial.rollout.outcomes import TrialFacts, classify
from seatrial.rollout.recovery import open_journal
from seatrial.rollout.reference_trials import VerifierChecks
from seatrial.rollout.shaping import RewardFunction, apply_reward_function, load_reward_function, on_common_scale
from seatrial.rollout.workbench import Check, Workbench
from seatrial.rollout.workers.runner import WorkerRunner
from seatrial.runs.episodes import Episode, episode_id
from seatrial.runs.records import VERIFIER_CAUSES, Outcome, TaskRef
from seatrial.runs.store import RunStore
from seatrial.trainer.protocols import Backend

logger = logging.getLogger(__name__)

_HALT_SECONDS = 6
"""Seconds allowed for cancelled trials to stop their sandboxes. The leases cover any sandbox that they leave."""


def seed_for(*parts: object) -> int:
    """A seed that depends on nothing but `parts`."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:6])


@dataclass(frozen=True)
class FollowUp:
    """Rollouts that start once those in `after` have ended, unless `is_needless` says so of those episodes."""

    after: Sequence[Rollout]
    rollouts: Sequence[Rollout]
    is_needless: Callable[[Sequence[Episode]], bool]


class RolloutPool:
    """Runs up to `rollout.concurrency` rollouts at once. Build one with `start`, and end it with `stop`."""

    def __init__(
        self,
        config: Config,
        store: RunStore,
        backend: Backend,
        model: ServedModel,
        runner: Workbench | WorkerRunner,
        reward_function: RewardFunction | None,
    ) -> None:
        self.model = model
        self.trials_dir = store.trials
        self._config = config
        self._store = store
        self._backend = backend
        self._runner = runner
        self._reward_function = reward_function
        self._slots = asyncio.Semaphore(config.rollout.concurrency)
        self._tasks: dict[str, asyncio.Task[Episode]] = {}
        """The asyncio task of each rollout that has been launched and not yet collected, by the rollout's name."""
        self._verifiers = VerifierChecks(store, runner.run_check)

    @classmethod
    async def start(cls, config: Config, store: RunStore, model: ServedModel, backend: Backend) -> Self:
        """Returns a pool whose agent is installed, and whose gateway is listening or whose workers are started."""
        reward_function = None
        if config.rollout.reward_function:
            reward_function = await asyncio.to_thread(load_reward_function, config.rollout.reward_function)
        runner: Workbench | WorkerRunner
        if config.rollout.workers:
            runner = await WorkerRunner.start(config, store, model)
        else:
            runner = Workbench(config, store, await AttemptRunner.start(config, store, model))
        return cls(config, store, backend, model, runner, reward_function)

    async def stop(self) -> None:
        try:
            await self.halt()
        finally:
            await self._runner.stop()

    async def halt(self) -> None:
        """Cancels the rollouts that are under way. They spend no attempt, and go on from their journals later."""
        running = [task for task in self._tasks.values() if not task.done()]
        for task in running:
            if not task.cancelling():  # A second cancellation would interrupt its cleanup.
                task.cancel()
        if running:
            _, still_running = await asyncio.wait(running, timeout=_HALT_SECONDS)
            for task in still_running:
                task.cancel()
            await asyncio.wait(running, timeout=1)
        for name in list(self._tasks):
            self._forget(name)

    async def collect(
        self,
        groups: Sequence[Sequence[Rollout]],
        label: str,
        *,
        ahead: Sequence[Rollout] = (),
        follow_ups: Sequence[FollowUp] = (),
        oldest: int = 0,
        excused_tasks: int = 0,
    ) -> list[list[Episode]]:
        """Returns the last attempt of each rollout in `groups`. It runs only those that the run folder lacks.

        The rollouts in `ahead` take the sandboxes that are left, and go on after this returns. So do `follow_ups`, each
        of which waits for rollouts of `groups` or `ahead`. An episode from weights older than version `oldest` is
        dropped for a new attempt. Up to `excused_tasks` tasks may fail in all their rollouts without ending the run.
        """
        rollouts = [rollout for group in groups for rollout in group]
        await self._launch(rollouts, ahead, oldest, excused_tasks)
        await self._launch_follow_ups(follow_ups)
        try:
            with Progress(label, len(rollouts)) as progress:
                for finished in asyncio.as_completed([self._tasks[rollout.name] for rollout in rollouts]):
                    episode = await finished
                    progress.advance(episode.outcome.reward)
        except Exception:
            await self.halt()
            raise
        except BaseException:
            for task in self._tasks.values():  # `stop` waits for them.
                task.cancel()
            raise
        episodes = {rollout.name: self._tasks.pop(rollout.name).result() for rollout in rollouts}
        error = too_many_errors(list(episodes.values()), self._config.rollout.max_error_fraction, excused_tasks)
        if error:
            raise error
        return [[episodes[rollout.name] for rollout in group] for group in groups]

    async def run_check[Result](self, check: Check[Result], task: TaskRef, name: str) -> Result:
        """Runs a check where the rollouts run. It records no episode, and its trial folders end up in `trials_dir`."""
        return await self._runner.run_check(check, task, name)

    def _forget(self, name: str) -> None:
        """Drops a rollout's task. Its exception is marked as seen: one fault fails many, and is reported once."""
        task = self._tasks.pop(name)
        if task.done() and not task.cancelled():
            task.exception()

    async def _launch(
        self, wanted: Sequence[Rollout], ahead: Sequence[Rollout], oldest: int, excused_tasks: int
    ) -> None:
        """Creates a task for each rollout that has none running."""
        for rollout in wanted:  # One that has ended is judged by the run folder alone, as it would be after a resume.
            if rollout.name in self._tasks and self._tasks[rollout.name].done():
                self._forget(rollout.name)
        new = [rollout for rollout in (*wanted, *ahead) if rollout.name not in self._tasks]
        recorded = await asyncio.to_thread(self._last_attempts, new)
        ended = {rollout.name: recorded[rollout.name] for rollout in wanted if rollout.name in recorded}

        # If errors have stopped this very step before, the user has presumably fixed their cause.
        retries_errors = False
        if len(ended) == len(wanted):
            limit = self._config.rollout.max_error_fraction
            retries_errors = too_many_errors(list(ended.values()), limit, excused_tasks) is not None
        stale = {name for name, episode in ended.items() if _oldest_version(episode) < oldest}
        errored = {name for name, episode in ended.items() if retries_errors and episode.outcome.reward is None}

        for rollout in new:
            work = self._finish(
                rollout, recorded.get(rollout.name), is_stale=rollout.name in stale, retry=rollout.name in errored
            )
            self._tasks[rollout.name] = asyncio.create_task(work)

    async def _launch_follow_ups(self, follow_ups: Sequence[FollowUp]) -> None:
        """Creates a task for each of their rollouts that has neither a task nor a recorded attempt."""
        new = [rollout for each in follow_ups for rollout in each.rollouts if rollout.name not in self._tasks]
        if not new:
            return
        recorded = await asyncio.to_thread(self._last_attempts, new)
        to_start = {rollout.name for rollout in new} - set(recorded)
        for follow_up in follow_ups:
            earlier = [self._tasks[rollout.name] for rollout in follow_up.after]
            for rollout in follow_up.rollouts:
                if rollout.name in to_start:
                    work = self._finish_after(earlier, follow_up.is_needless, rollout)
                    self._tasks[rollout.name] = asyncio.create_task(work)

    async def _finish_after(
        self, earlier: list[asyncio.Task[Episode]], is_needless: Callable[[Sequence[Episode]], bool], rollout: Rollout
    ) -> Episode:
        """A rollout that turns out to be needless is cancelled, and leaves no trace."""
        await asyncio.wait(earlier)
        has_failed = any(task.cancelled() or task.exception() for task in earlier)
        if has_failed or is_needless([task.result() for task in earlier]):
            del self._tasks[rollout.name]
            raise asyncio.CancelledError
        return await self._finish(rollout, None, is_stale=False, retry=False)

    def _last_attempts(self, rollouts: Sequence[Rollout]) -> dict[str, Episode]:
        found = {rollout.name: self._store.last_attempt(rollout.name) for rollout in rollouts}
        return {name: episode for name, episode in found.items() if episode}

    async def _finish(self, rollout: Rollout, last: Episode | None, *, is_stale: bool, retry: bool) -> Episode:
        """Goes on from the `last` recorded attempt until one is final, or `rollout.attempts` are spent."""
        allowed = self._config.rollout.attempts
        counts = {}
        if is_stale:
            counts["stale_dropped"] = 1
        if last is None:
            last = await self._attempt(rollout, None, counts)
        elif is_stale or retry:
            allowed += last.attempt
            last = await self._attempt(rollout, last, counts)
        while last.outcome.retryable and last.attempt < allowed:
            last = await self._attempt(rollout, last, counts)
        return last

    async def _attempt(self, rollout: Rollout, previous: Episode | None, counts: dict[str, int]) -> Episode:
        """Runs the rollout once, and records its episode."""
        attempt = 1
        retried_for: tuple[str, ...] = ()
        if previous:
            attempt = previous.attempt + 1
            retried_for = _note_retry(previous)
        name = episode_id(rollout.name, attempt)
        journal = open_journal(self._store, self._config, rollout)
        async with self._slots:
            result = await self._runner.run_attempt(rollout, name, journal)
            if result.facts.fault and not self._backend.alive:
                # Every rollout would fail alike, so none spends an attempt on it. The stage's retry starts it again.
                raise TransientError(result.facts.fault[1])
            outcome = await self._judge(result.facts, rollout.task)
            disk_error = diagnose_full_disk(self._store.path, cache_dir())
            if disk_error:  # The policy's commands may have failed for want of space.
                raise disk_error
            episode = Episode(
                rollout=rollout.name,
                attempt=attempt,
                task=rollout.task.name,
                seed=rollout.seed,
                outcome=replace(outcome, detail=without_keys(outcome.detail)),
                turns=result.turns,
                seconds=result.seconds,
                counts=counts | result.counts,
                retried_for=retried_for,
            )
            if self._reward_function and not rollout.is_evaluation:
                episode = await asyncio.to_thread(
                    apply_reward_function, episode, self._reward_function, self.trials_dir / name
                )
            episode = on_common_scale(episode, rollout.task.max_reward)
            await asyncio.to_thread(self._store.record_episode, episode)
            if outcome.reward is not None:  # An errored rollout may get another attempt, until its batch is recorded.
                journal.remove()
        return episode

    async def _judge(self, evidence: TrialFacts, task: TaskRef) -> Outcome:
        """A wrong answer that hangs or crashes the verifier must score 0. As an error, it would escape training."""
        settings = self._config.rollout
        outcome = classify(evidence, settings, self._config.data.reward_key)
        if outcome.cause not in VERIFIER_CAUSES or settings.on_verifier_error != "auto":
            return outcome
        works = await self._verifiers.works(task)
        if isinstance(works, Outcome):
            return works
        return classify(replace(evidence, verifier_works=works), settings, self._config.data.reward_key)


def _oldest_version(episode: Episode) -> float:
    """A turn that is only context is never stale."""
    return min((turn.version for turn in episode.turns if turn.trained), default=math.inf)


def _note_retry(previous: Episode) -> tuple[str, ...]:
    """Logs why an attempt is followed by another. Returns the causes of all the rollout's retries so far."""
    cause = previous.outcome.cause or "stale"
    detail = previous.outcome.detail.strip().partition("\n")[0][:200]
    logger.info("%s, of the task %s, is tried again (%s). %s", previous.id, previous.task, cause, detail)
    return (*previous.retried_for, cause)
