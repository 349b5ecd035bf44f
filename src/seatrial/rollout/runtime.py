"""The runtime of a run: it owns the gateway, and keeps a pool of rollouts going, each to a durable episode."""

import asyncio
import hashlib
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

from seatrial.config import Config
from seatrial.disk import disk_full
from seatrial.errors import TransientError
from seatrial.paths import cache_dir
from seatrial.progress import Progress
from seatrial.rollout.agents.kinds import runs_in_sandbox
from seatrial.rollout.agents.launch import allowed_class, connected
from seatrial.rollout.gateway import Gateway, without_keys
from seatrial.rollout.outcomes import classify, too_many_errors
from seatrial.rollout.routes import listen, prove, route_for
from seatrial.rollout.session import Model, Session
from seatrial.rollout.shaping import RewardFunction, load_reward_function, shaped
from seatrial.rollout.trials import run_trial
from seatrial.runs.records import Episode, TaskRef, episode_id
from seatrial.runs.store import RunStore
from seatrial.trainer.protocols import Backend
from seatrial.trainer.tree import count_branches

_HALT_SECONDS = (6, 1)
"""Time for trials to end their sandboxes, and then to give that up. Leases cover what they leave."""


@dataclass(frozen=True)
class Rollout:
    """A rollout that is wanted. All its attempts have the same seed, so a fault does not change what is learned."""

    name: str
    task: TaskRef
    temperature: float
    seed: int
    is_evaluation: bool = False

    @property
    def group(self) -> str:
        return self.name.rpartition("-")[0]


def seed_for(*parts: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:6])


class Runtime:
    def __init__(self, config: Config, store: RunStore, model: Model, backend: Backend) -> None:
        self._config, self._store, self.model, self._backend = config, store, model, backend
        self._slots = asyncio.Semaphore(config.rollout.concurrency)
        self._pool: dict[str, asyncio.Task[Episode]] = {}
        self._shape: RewardFunction | None = None
        self.gateway = Gateway()

    async def start(self) -> None:
        """Raises a `SetupError` if the agent would not reach the gateway, or the reward function does not load."""
        config = self._config
        if name := config.rollout.reward_function:
            self._shape = await asyncio.to_thread(load_reward_function, name)
        await listen(self.gateway, config)
        in_sandbox = runs_in_sandbox(await asyncio.to_thread(allowed_class, config))
        self._route = route_for(self.gateway, config, in_sandbox=in_sandbox)
        if config.agent.api_base and not in_sandbox:
            with self.gateway.opened(Session(self.model, config.rollout, temperature=1.0, seed=0)) as key:
                await prove(config.agent.api_base, self.gateway, key)

    async def stop(self) -> None:
        try:
            await self.halt()
        finally:
            await self.gateway.stop()

    async def halt(self) -> None:
        """End the rollouts that are under way. They leave no episode, and so spend no attempt."""
        for seconds in _HALT_SECONDS:
            if running := [task for task in self._pool.values() if not task.done()]:
                for task in running:
                    if seconds != _HALT_SECONDS[0] or not task.cancelling():
                        task.cancel()
                await asyncio.wait(running, timeout=seconds)
        for task in self._pool.values():
            if task.done() and not task.cancelled():
                task.exception()  # One fault fails many, and has been reported once.
        self._pool.clear()

    async def collect(
        self, groups: Sequence[Sequence[Rollout]], label: str, *, ahead: Sequence[Rollout] = (), oldest: int = 0
    ) -> list[list[Episode]]:
        """The last attempt of each rollout. Only what the run folder lacks is run.

        Those `ahead` take the sandboxes that are left, and go on after this returns. An episode from weights older than
        version `oldest` is dropped for a new attempt.
        """
        rollouts = [rollout for group in groups for rollout in group]
        await self._launch(rollouts, ahead, oldest)
        try:
            with Progress(label, len(rollouts)) as progress:
                for finished in asyncio.as_completed([self._pool[rollout.name] for rollout in rollouts]):
                    progress.advance((await finished).outcome.reward)
        except Exception:
            await self.halt()
            raise
        except BaseException:
            for task in self._pool.values():  # `stop` waits for them.
                task.cancel()
            raise
        episodes = {rollout.name: self._pool.pop(rollout.name).result() for rollout in rollouts}
        if error := too_many_errors(list(episodes.values()), self._config.rollout.max_error_fraction):
            raise error
        return [[episodes[rollout.name] for rollout in group] for group in groups]

    async def _launch(self, wanted: Sequence[Rollout], ahead: Sequence[Rollout], oldest: int) -> None:
        for rollout in wanted:  # What has ended is judged by the run folder alone, as it would be after a resume.
            if (task := self._pool.get(rollout.name)) and task.done():
                del self._pool[rollout.name]
                task.cancelled() or task.exception()
        new = [rollout for rollout in (*wanted, *ahead) if rollout.name not in self._pool]
        found = await asyncio.to_thread(lambda: {each.name: self._store.last_attempt(each.name) for each in new})
        ended = {each.name: episode for each in wanted if (episode := found.get(each.name))}
        # Where errors have stopped this very step before, the user has presumably cured their cause.
        limit = self._config.rollout.max_error_fraction
        anew = len(ended) == len(wanted) and too_many_errors(list(ended.values()), limit) is not None
        for rollout in new:
            last = ended.get(rollout.name)
            again = last is not None and anew and last.outcome.reward is None
            stale = last is not None and any(turn.version < oldest for turn in last.turns)
            self._pool[rollout.name] = asyncio.create_task(self._finish(rollout, found[rollout.name], again, stale))

    async def _finish(self, rollout: Rollout, last: Episode | None, again: bool, stale: bool) -> Episode:
        allowed, counts = self._config.rollout.attempts, {"stale_dropped": 1} if stale else {}
        if last is None or again or stale:
            allowed += last.attempt if last else 0
            last = await self._attempt(rollout, last.attempt + 1 if last else 1, counts)
        while last.outcome.retryable and last.attempt < allowed:
            last = await self._attempt(rollout, last.attempt + 1, counts)
        return last

    async def _attempt(self, rollout: Rollout, attempt: int, counts: dict[str, int]) -> Episode:
        config = self._config
        async with self._slots:
            began = time.monotonic()
            session = Session(
                self.model, config.rollout, temperature=rollout.temperature, seed=rollout.seed, group=rollout.group
            )
            with self.gateway.opened(session) as key, connected(config, session, self._route.url, key) as agent:
                name = episode_id(rollout.name, attempt)
                evidence = await run_trial(config, self._store, rollout.task, name, agent, session, self._route.forward)
            if session.fault and not self._backend.alive:
                # Every rollout would fail alike, so none spends an attempt on it. The stage's retry starts it again.
                raise TransientError(session.fault[1])
            if error := disk_full(self._store.path, cache_dir()):  # The policy's commands may have failed for it.
                raise error
            outcome = classify(evidence, config.rollout, config.data.reward_key)
            outcome = replace(outcome, detail=without_keys(outcome.detail))
            turns, seconds = session.turns, round(time.monotonic() - began, 3)
            counts = counts | {"branches": count_branches(turns), "summarizations": evidence.summarizations}
            counts |= session.counts
            episode = Episode(rollout.name, attempt, rollout.task.name, rollout.seed, outcome, turns, seconds, counts)
            if self._shape and not rollout.is_evaluation:
                episode = await asyncio.to_thread(shaped, episode, self._shape, self._store.trials / name)
            await asyncio.to_thread(self._store.record_episode, episode)
        return episode
