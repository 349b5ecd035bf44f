"""Writes a run's checkpoints while its next steps go on.

A checkpoint gets its name only when all its files and its manifest are on disk, and older ones are removed only after
that. So a kill loses at most the one in progress, whose updates a resumed run replays from the batch records.
"""

import asyncio
import logging
from contextlib import ExitStack
from pathlib import Path

from seatrial.base.errors import TransientError
from seatrial.base.files import new_folder, remove_folder
from seatrial.runs.best_checkpoint import best_step
from seatrial.runs.manifests import write_manifest
from seatrial.runs.routing import prune_routing
from seatrial.runs.store import RunStore
from seatrial.trainer.protocols import Backend

logger = logging.getLogger(__name__)

_CLOSING_SECONDS = 5
"""How long the end of a run waits for a checkpoint that lacks only its manifest."""


class BackgroundCheckpoints:
    """Writes one checkpoint at a time. Call `settle` or `wait` between two calls of `begin`."""

    def __init__(self, store: RunStore, backend: Backend, keep: int, *, keep_best: bool) -> None:
        self.was_lost = False
        """Whether the last checkpoint was given up, because the trainer failed while it was being written."""
        self._store = store
        self._backend = backend
        self._keep = keep
        self._keep_best = keep_best
        self._writing: asyncio.Task[None] | None = None

    @property
    def is_writing(self) -> bool:
        return self._writing is not None and not self._writing.done()

    async def begin(self, step: int) -> None:
        """Starts to save the backend's present state as the checkpoint of `step`."""
        with ExitStack() as stack:
            folder = stack.enter_context(new_folder(self._store.checkpoint_path(step)))
            await self._backend.begin_checkpoint(folder)
            self._writing = asyncio.create_task(self._finish(step, folder, stack.pop_all()))
        self.was_lost = False

    async def wait(self) -> None:
        """Returns when the checkpoint in progress is whole, or raises what made it fail."""
        writing = self._writing
        if writing:
            await asyncio.wait([writing])  # Awaiting the task itself would let a stop cancel it.
            self._writing = None
            writing.result()

    async def settle(self) -> None:
        """As `wait`, but a checkpoint that was lost with the trainer is no reason to fail."""
        try:
            await self.wait()
        except TransientError as error:
            self.was_lost = True
            logger.warning("A checkpoint was not finished, so the next step writes another: %s", error)

    def would_be_best(self, step: int) -> bool:
        """Whether a checkpoint of this step would be kept for its held-out score."""
        return self._keep_best and best_step(self._store, {*self._store.checkpoints(), step}) == step

    async def prune(self, intact_step: int) -> None:
        """Removes the checkpoints that are not kept, but only if the newest is the one that is known to be intact."""
        if self._store.checkpoints()[-1:] == [intact_step]:
            await asyncio.to_thread(prune_checkpoints, self._store, self._keep, keep_best=self._keep_best)

    async def close(self) -> None:
        """Leaves no unfinished folder. It is called as the backend closes, which ends a write that is under way."""
        if self._writing:
            await asyncio.wait([self._writing], timeout=_CLOSING_SECONDS)
            self._writing.cancel()
            await asyncio.gather(self._writing, return_exceptions=True)
            self._writing = None

    async def _finish(self, step: int, folder: Path, renaming: ExitStack) -> None:
        with renaming:
            await self._backend.finish_checkpoint()
            await write_manifest(folder)
        await self.prune(intact_step=step)


def prune_checkpoints(store: RunStore, keep: int, *, keep_best: bool) -> None:
    """Removes all but the newest `keep` checkpoints and, with `keep_best`, the one that scored highest."""
    steps = store.checkpoints()
    newest = steps[-keep:]
    best = best_step(store, steps) if keep_best else None
    for step in steps:
        if step not in newest and step != best:
            remove_folder(store.checkpoint_path(step))
    # The best checkpoint holds no routing back: it may be very old, and a resume starts from one of the newest.
    oldest = store.batch(min(newest, default=0))
    if oldest:
        prune_routing(store.path, first_kept_draw=oldest.cursor)
