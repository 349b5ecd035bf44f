"""Keeps the backend's weights at a known version, from nothing but the run folder.

An optimizer step is never simply tried again. After any doubt the backend starts afresh, loads the last checkpoint
and replays the batch records that follow it.
"""

import asyncio
import logging
import uuid
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

from seatrial.base.errors import DiskFullError, RunStoppedError, SeatrialError, SetupError, TransientError
from seatrial.base.files import new_folder
from seatrial.base.paths import display_path
from seatrial.base.resuming import how_to_resume
from seatrial.config import Config
from seatrial.runs.checkpoints import BackgroundCheckpoints
from seatrial.runs.manifests import find_damage, write_manifest
from seatrial.runs.store import RunStore
from seatrial.trainer.protocols import Backend, Batch, Metrics
from seatrial.training.batches import load_batch, training_examples
from seatrial.training.lineage.kl_reference import describe_reference, inherit_reference, reference_checkpoint

logger = logging.getLogger(__name__)


class WeightManager:
    """Moves the backend's weights to any recorded version, by restoring checkpoints and replaying batches."""

    def __init__(
        self,
        config: Config,
        store: RunStore,
        backend: Backend,
        *,
        before_restart: Callable[[], Awaitable[None]] | None = None,
        checkpoint: Path | None = None,
    ) -> None:
        """`before_restart` must end the rollouts that run ahead, which may not sample while weights are restored.

        `checkpoint` is one to evaluate, which then counts as version 0.
        """
        self.backend = backend
        self._config = config
        self._store = store
        self._before_restart = before_restart
        self._checkpoint_to_evaluate = checkpoint
        self._checkpoints = BackgroundCheckpoints(
            store, backend, config.trainer.keep_checkpoints, keep_best=config.trainer.keep_best_checkpoint
        )
        self._version: int | None = None
        """How many of this run's updates the backend's weights hold. None when that is not certain."""
        self._synced = False
        self._has_trained = False

    async def reach(self, version: int) -> None:
        """Makes both the trainer and the sampler hold the weights after `version` updates."""
        if not self._checkpoints.is_writing:
            await self._checkpoints.settle()  # A full disk stops the run here.
        if self._version is None or self._version > version or not self.backend.alive:
            self._version = None
            self._synced = False
            self._version = await self._start(version)
        for step in range(self._version + 1, version + 1):
            logger.info("Replaying the update of step %d.", step)
            await self._apply(step)
            await self.checkpoint_if_best(step)  # A kill may have come between its evaluation and its checkpoint.
        if not self._synced:
            await self.backend.sync()
            self._synced = True

    async def update(self, step: int) -> Metrics:
        """Trains on the step's batch record. The sampler keeps the old weights until the next `reach`."""
        await self.reach(step - 1)
        if self._config.trainer.loss.kl_coefficient and not self._has_trained:
            logger.info("%s", describe_reference(self._store, self._config.model.name))
        self._has_trained = True
        return await self._apply(step)

    async def checkpoint(self, step: int) -> None:
        """Saves the step's checkpoint unless it exists, and removes the oldest ones. Returns when it is on disk."""
        await self._begin_checkpoint(step)
        await self._checkpoints.wait()

    async def checkpoint_if_due(self, step: int) -> None:
        """Begins a checkpoint in the background, at `trainer.checkpoint_interval` or if the last one was lost."""
        interval = self._config.trainer.checkpoint_interval
        if (interval and step % interval == 0) or self._checkpoints.was_lost:
            await self._begin_checkpoint(step)

    async def checkpoint_if_best(self, version: int) -> None:
        """Begins a checkpoint of the backend's weights, which are of `version`, if they have the best score so far."""
        if version == 0 or not self._checkpoints.would_be_best(version):
            return
        await self._checkpoints.settle()
        if version in self._store.checkpoints():
            await self._checkpoints.prune(intact_step=version)  # The earlier best is no longer needed.
        else:
            await self._checkpoints.begin(version)

    async def close(self) -> None:
        await self._checkpoints.close()

    async def save(self, path: Path) -> None:
        with new_folder(path) as folder:
            await self.backend.checkpoint(folder)
            await write_manifest(folder)

    async def _begin_checkpoint(self, step: int) -> None:
        await self._checkpoints.settle()
        if step not in self._store.checkpoints():
            await self.reach(step)
            await self._checkpoints.begin(step)

    def _initial_checkpoint(self) -> Path | None:
        """The checkpoint of version 0, or None if that is `model.name` itself."""
        if self._checkpoint_to_evaluate:
            return self._checkpoint_to_evaluate
        if self._store.origin():
            return self._store.inherited
        if self._store.warm_start.exists():
            return self._store.warm_start
        return None

    async def _start(self, version: int) -> int:
        """Starts the backend with the newest intact checkpoint up to `version`, and returns that checkpoint's step."""
        if self._before_restart:
            await self._before_restart()
        await self._checkpoints.settle()
        await self._start_at_zero()
        for step in reversed([step for step in self._store.checkpoints() if step <= version]):
            folder = self._store.checkpoint_path(step)
            problem = await find_damage(folder)
            if problem is None:
                await self._restore(folder, "Or move it out of its folder, and the run resumes from an earlier state.")
                logger.info("Restored the checkpoint of step %d.", step)
                return step
            logger.warning(
                "The checkpoint of step %d is damaged, so an earlier state is used: %s Its files are kept in %s.",
                step,
                problem,
                display_path(_move_aside(folder)),
            )
        return 0

    async def _start_at_zero(self) -> None:
        has_kl_penalty = self._config.trainer.loss.kl_coefficient > 0
        if self._store.origin() and not self._store.has_begun:
            await asyncio.to_thread(inherit_reference, self._store, warn_if_lost=has_kl_penalty)
        # The trainer takes a checkpoint of version 0, which only a warm start's is, as its KL reference.
        reference = reference_checkpoint(self._store) if has_kl_penalty else None
        folders = [folder for folder in dict.fromkeys([reference, self._initial_checkpoint()]) if folder]
        for folder in folders:
            problem = await find_damage(folder)
            if problem:
                raise SeatrialError(
                    f"The checkpoint {display_path(folder)} is damaged: {problem} "
                    "Put back a good copy of it, or start a new run in another run.dir."
                )
        await self.backend.start()
        for folder in folders:
            await self._restore(folder)

    async def _restore(self, folder: Path, alternative: str = "") -> None:
        """Loads a checkpoint whose checksums are right. If that fails, the fault is not in its files, so they stay."""
        try:
            await self.backend.restore(folder)
        except (TransientError, SetupError, DiskFullError, RunStoppedError):
            raise
        except SeatrialError as error:
            advice = f"Fix the cause. {alternative}".rstrip()
            raise SeatrialError(
                f"The checkpoint {display_path(folder)} is intact, but could not be loaded: {str(error).rstrip('.')}. "
                f"No checkpoint was removed. {advice} {how_to_resume()}"
            ) from error

    async def _apply(self, step: int) -> Metrics:
        record, groups = await load_batch(self._store, step)
        examples = training_examples(groups, record.advantages)
        recorded = self._store.step(step)
        self._version = None
        self._synced = False
        batch = Batch(examples, record.learning_rate, self._config.rollout.temperature, replayed=bool(recorded))
        metrics = await self.backend.update(batch)
        self._refuse_other_weights(step, recorded, metrics)
        self._version = step
        return metrics

    def _refuse_other_weights(self, step: int, recorded: dict[str, Any], replayed: Metrics) -> None:
        """Stops the run if a replayed update finds a much larger log-probability gap than it found the first time."""
        limit = self._config.trainer.max_logprob_gap
        for name in ("logprob_gap", "stale_logprob_gap"):
            if limit is None or recorded.get(name) is None or name not in replayed:
                continue
            if replayed[name] > 2 * recorded[name] + limit:
                raise SeatrialError(
                    f"The replay of step {step} has a {name} of {replayed[name]:.3g}, where the step itself had "
                    f"{recorded[name]:.3g}, so these are not the weights that the run had. "
                    f"Put back the files of {self._config.model.name} that the run began with, and resume."
                )


def _move_aside(checkpoint: Path) -> Path:
    """Under its new name, a checkpoint is neither restored nor pruned."""
    aside = checkpoint.with_name(f"damaged-{checkpoint.name}-{uuid.uuid4().hex[:8]}")
    return checkpoint.rename(aside)
