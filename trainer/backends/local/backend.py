"""The driver's side of the torch backend.

The model lives in worker processes, so a CUDA fault or a kill costs the driver only one failed call.
"""

import logging
import os
import sys
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from seatrial.base.errors import SeatrialError, SetupError, TransientError
from seatrial.trainer.algorithms.averaging import has_gradient
from seatrial.trainer.algorithms.corrections import CORRECTIONS
from seatrial.trainer.algorithms.losses import LOSSES
from seatrial.trainer.backends import machine
from seatrial.trainer.backends.local import nodes
from seatrial.trainer.backends.local.connection import WorkerConnection
from seatrial.trainer.backends.local.messages import Footprint, RankAddress, TorchSpec
from seatrial.trainer.backends.local.summary import summary_lines
from seatrial.trainer.backends.local.worker_group import KilledError, WorkerGroup
from seatrial.trainer.faults import Notice, OutOfMemoryError
from seatrial.trainer.learning import memory
from seatrial.trainer.protocols import Batch, Metrics, Readiness, Sampler, SampleRequest, SupportedLosses
from seatrial.trainer.tokenizer import TokenizerSpec
from seatrial.trainer.turns import Turn

logger = logging.getLogger(__name__)


class TorchBackend:
    """Implements `Backend` by sending each call to the `Engine` in every worker process. It is its own sampler."""

    losses = SupportedLosses(tuple(LOSSES), custom=True)

    def __init__(self, spec: TorchSpec, log: Path, variables: dict[str, str] | None = None) -> None:
        """Starts nothing. The workers will write their output to `log`, and get these environment variables."""
        self._variables = variables or {}
        self._spec = spec
        self._log = log
        self._workers: WorkerGroup | None = None
        self._start_attempted = False
        """Whether `start` has been called on these workers. Loading a model again takes new ones."""
        self._started = False

    @property
    def sampler(self) -> Sampler:
        return self

    @property
    def alive(self) -> bool:
        return self._started and self._workers is not None and self._workers.alive

    async def measure(self) -> Footprint:
        """Sizes the model without loading it. The worker stays, so that `start` need not import torch again."""
        workers = await self._unused_workers()
        return cast(Footprint, await workers.call("measure", [(self._spec.for_engine(),)]))

    def share_gpus(self, sampler_bytes: int) -> None:
        """Plans for a vLLM server on the trainer's GPUs, which holds this much of each during an update."""
        self._spec = replace(self._spec, shares_gpu=True, sampler_bytes=sampler_bytes)

    async def tokenizer(self) -> TokenizerSpec:
        workers = await self._unused_workers()
        return cast(TokenizerSpec, await workers.call("tokenizer", [(self._spec.model.to_spec(),)]))

    async def inspect(self, context_tokens: int, concurrency: int, *, trains: bool) -> Readiness:
        self._spec = replace(self._spec, context_tokens=context_tokens, concurrency=concurrency, trains=trains)
        problems: list[str] = []
        try:
            await self._load_custom_loss(await self._unused_workers())
        except SetupError as error:
            problems += error.problems
        try:
            footprint = await self.measure()
        except SetupError as error:
            raise SetupError(*error.problems, *problems) from error
        problems += footprint.memory_problems
        if self._spec.trainer.ranks.nodes > 1:
            problems += _key_problems()
        gpus = self._spec.trainer.ranks.count if footprint.gpus else 0
        return Readiness(
            summary_lines(self._spec, footprint),
            tuple(problems),
            checkpoint_bytes=12 * footprint.trained_parameters,  # Each trained weight and its two moments.
            model_bytes=4 * footprint.parameters,
            parameters=footprint.parameters,
            training_gpus=gpus,
            gpus=gpus,
        )

    async def wait_for_device(self, seconds: float) -> None:
        """Returns once the GPUs have room for the run, or raises after `seconds`. It takes no GPU meanwhile."""
        if self._spec.trainer.device == "cpu" or self.alive:
            return
        footprint = await self.measure()
        needed = min(footprint.memory_needed, footprint.memory_present * 9 // 10)  # Even an idle GPU is not all free.
        await machine.wait_for_gpus(footprint.gpus, needed, seconds)

    async def start(self) -> None:
        workers = await self._unused_workers()
        self._start_attempted = True
        places = await self._add_other_ranks(workers) if self._spec.trainer.ranks.count > 1 else [None]
        await self._load_custom_loss(workers)
        spec = self._spec.for_engine()
        await workers.call("start", [(spec, place) for place in places])
        self._started = True

    async def sample(self, request: SampleRequest) -> Turn:
        if not self._spec.builtin_sampler:
            raise SeatrialError("This trainer was started without the built-in sampler.")
        return cast(Turn, await self._running_workers().call("sample", [(request,)]))

    async def update(self, batch: Batch) -> Metrics:
        earlier_kills = machine.kills_for_memory()
        try:
            return cast(Metrics, await self._call_all("update", batch))
        except (OutOfMemoryError, KilledError) as error:
            # A kill may be for memory even if the kernel counts none: daemons that guard memory leave no trace there.
            certain = isinstance(error, OutOfMemoryError) or machine.kills_for_memory() > earlier_kills
            self._use_less_memory(batch, certain=certain)
            raise

    async def sync(self) -> None:
        await self._call_all("sync")

    async def checkpoint(self, folder: Path) -> None:
        await self._call_all("checkpoint", folder.absolute())

    async def begin_checkpoint(self, folder: Path) -> None:
        await self._call_all("begin_checkpoint", folder.absolute())

    async def finish_checkpoint(self) -> None:
        await self._call_all("finish_checkpoint")

    async def restore(self, folder: Path) -> None:
        await self._call_all("restore", folder.absolute())

    async def version(self) -> int:
        """How many updates the trained weights have had."""
        return cast(int, await self._call_all("version"))

    async def export(self, folder: Path) -> None:
        await self._call_all("export", folder)

    async def save_weights(self, folder: Path) -> None:
        """Writes weights for another sampler: safetensors in the published layout, or a LoRA's adapter alone."""
        await self._call_all("save_weights", folder)

    async def call_sender(self, method: str, *arguments: Any, ranks: Iterable[int] | None = None) -> dict[int, Any]:
        """Calls a method of the `WeightSender` of these ranks, or of all. Returns each rank's result."""
        workers = self._running_workers()
        if ranks is None:
            ranks = range(len(workers.connections))
        return await workers.call_ranks(f"sender.{method}", dict.fromkeys(ranks, arguments))

    async def release_memory(self) -> None:
        """Gives back all the GPU memory that the trainer does not need until its next update."""
        await self._call_all("release_memory")

    async def close(self) -> None:
        workers = self._workers
        self._workers = None
        self._started = False
        if workers is not None:
            await workers.end()

    async def _unused_workers(self) -> WorkerGroup:
        """Returns a worker group with only rank 0 and no model loaded. A used or dead group is closed and replaced."""
        if self._start_attempted or self._workers is None or not self._workers.alive:
            await self.close()
            first = await WorkerConnection.spawn(self._log, self._apply_notice, 0, self._variables)
            self._workers = WorkerGroup(first, self._spec.trainer.stall_seconds, self._log)
            self._start_attempted = False
        return self._workers

    async def _add_other_ranks(self, workers: WorkerGroup) -> list[RankAddress]:
        """Starts this node's other ranks, and waits for those of other nodes. Returns the address of every rank."""
        ranks = self._spec.trainer.ranks
        for local_rank in range(1, ranks.per_node):
            workers.add(await WorkerConnection.spawn(self._log, self._apply_notice, local_rank, self._variables))
        address = "127.0.0.1"
        if ranks.nodes > 1:
            address = ranks.address
            for connection in await nodes.accept_remote_workers(ranks, self._apply_notice):
                workers.add(connection)
        port = await workers.call("host_store", [(address,)])
        return [
            RankAddress(rank, ranks.count, connection.local_rank, address, port)
            for rank, connection in enumerate(workers.connections)
        ]

    async def _load_custom_loss(self, workers: WorkerGroup) -> None:
        """Has every worker import and try the user's own loss and correction, if the run trains with either."""
        loss = self._spec.trainer.to_spec().loss
        is_built_in = loss.algorithm in LOSSES and loss.applied_correction in CORRECTIONS
        if is_built_in or not self._spec.trains:
            return
        # Workers start with `python -P`, so they would not find what the driver finds beside the user's script.
        folders = [os.path.abspath(folder) for folder in (*sys.path, os.curdir)]
        await workers.call("load_custom_loss", [(loss, folders)] * len(workers.connections))

    def _use_less_memory(self, batch: Batch, *, certain: bool) -> None:
        """Changes the settings that the next workers start with. Raises if memory surely ran out and none can help."""
        trainer = self._spec.trainer.to_spec()
        trained = [example for example in batch.examples if has_gradient(example, trainer.loss)]
        turns = [turn for example in trained or batch.examples for turn in example.trained_turns]
        on_gpu = trainer.device != "cpu" and bool(machine.visible_gpus())
        fallback = memory.next_fallback(memory.FailedPasses.guessed(turns, trainer), trainer, on_gpu=on_gpu)
        if fallback:
            cause = "ran out of memory" if certain else "was killed, perhaps for running out of memory"
            self._apply_notice(Notice(f"The trainer {cause}. {fallback.text}", fallback.changes))
        elif certain:
            raise memory.episode_too_long(turns)

    def _apply_notice(self, notice: Notice) -> None:
        """Logs a worker's warning, and keeps its changed settings for any workers that start later."""
        changed = self._spec.trainer.model_copy(update=notice.changes)
        if changed != self._spec.trainer or not notice.changes:  # Every rank may report the same change.
            logger.warning("%s", notice.text)
        self._spec = replace(self._spec, trainer=changed)

    def _running_workers(self) -> WorkerGroup:
        if self._workers is None or not self._started:
            raise TransientError("The trainer process is not running.")
        return self._workers

    async def _call_all(self, method: str, *arguments: Any) -> Any:
        """Calls a method of every rank's `Engine`, and returns the first rank's result."""
        workers = self._running_workers()
        return await workers.call(method, [arguments] * len(workers.connections))


def _key_problems() -> tuple[str, ...]:
    """What is wrong with the secret that the nodes share, if anything."""
    try:
        nodes.read_key()
    except SetupError as error:
        return error.problems
    return ()
