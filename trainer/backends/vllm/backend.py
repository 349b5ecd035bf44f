"""The backend that trains with torch and samples from vLLM servers. They may take turns on the same GPUs."""

import asyncio
import logging
import shutil
import uuid
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from tokenizers import Tokenizer

from seatrial.base.errors import SetupError, TransientError
from seatrial.trainer.backends import machine
from seatrial.trainer.backends.local.backend import TorchBackend
from seatrial.trainer.backends.vllm.client import PublishedWeights
from seatrial.trainer.backends.vllm.placement import weight_bytes
from seatrial.trainer.backends.vllm.plan import ServerPlan, VllmSpec, make_plan, memory_for_servers, nccl_variables
from seatrial.trainer.backends.vllm.pool import ReplicaPool
from seatrial.trainer.backends.vllm.weights.delivery import Delivery
from seatrial.trainer.backends.vllm.weights.transfer import WeightTransfer
from seatrial.trainer.protocols import Batch, Metrics, Readiness, Sampler, SampleRequest
from seatrial.trainer.tokenizer import TokenizerSpec
from seatrial.trainer.turns import Tokens, Turn

logger = logging.getLogger(__name__)


class VllmBackend:
    """Wraps a `TorchBackend`, and replaces its built-in sampler with a pool of vLLM servers.

    Call `inspect` before `start`, because it plans the servers. The servers stay up while the trainer restarts.
    Those that share the trainer's GPUs sleep from `update` or `restore` until the next `sync`.
    """

    losses = TorchBackend.losses

    _plan: ServerPlan

    def __init__(self, spec: VllmSpec, trainer_log: Path) -> None:
        self._spec = spec
        self._config = spec.worker.trainer
        worker = replace(spec.worker, builtin_sampler=False)
        self._trainer = TorchBackend(worker, trainer_log, nccl_variables(self._config))
        self._tokenizer_spec: TokenizerSpec | None = None
        self._pool: ReplicaPool | None = None
        self._transfer: WeightTransfer | None = None
        self._version = 0
        self._in_sync = False
        self._has_warned_of_routing = False

    @property
    def sampler(self) -> Sampler:
        return self

    @property
    def alive(self) -> bool:
        return self._trainer.alive and self._pool is not None and self._pool.alive

    async def tokenizer(self) -> TokenizerSpec:
        if self._tokenizer_spec is None:
            self._tokenizer_spec = await self._trainer.tokenizer()
        return self._tokenizer_spec

    async def inspect(self, context_tokens: int, concurrency: int, *, trains: bool) -> Readiness:
        readiness = await self._trainer.inspect(context_tokens, concurrency, trains=trains)
        footprint = await self._trainer.measure()
        server_bytes = await memory_for_servers(self._spec, footprint)
        if server_bytes:  # The trainer plans again, and may now offload its optimizer.
            self._trainer.share_gpus(server_bytes)
            readiness = await self._trainer.inspect(context_tokens, concurrency, trains=trains)
            footprint = await self._trainer.measure()
        try:
            self._plan = await make_plan(self._spec, footprint, context_tokens, concurrency, trains=trains)
        except SetupError as error:
            return replace(readiness, problems=(*readiness.problems, *error.problems))
        further_gpus = {gpu for placement in self._plan.placements for gpu in placement.gpus} - set(footprint.gpus)
        lines = (*readiness.lines, f"Sampler: {self._plan.summary}")
        readiness = replace(readiness, lines=lines, gpus=readiness.gpus + len(further_gpus))
        synced_parameters = footprint.trained_parameters if self._config.lora.rank else footprint.parameters
        # Files replace a transfer that fails. New ones are written before the old ones are removed.
        sync_bytes = 2 * weight_bytes(footprint, synced_parameters)
        if self._config.vllm.weights_dir:
            problems = _weights_dir_problems(self._spec.weights, sync_bytes)
            return replace(readiness, problems=(*readiness.problems, *problems))
        return replace(readiness, model_bytes=readiness.model_bytes + sync_bytes)

    async def wait_for_device(self, seconds: float) -> None:
        """Waits up to `seconds` in all for the trainer's and the servers' GPUs to have enough free memory."""
        clock = asyncio.get_running_loop().time
        deadline = clock() + seconds
        await self._trainer.wait_for_device(seconds)
        footprint = self._plan.trainer
        if not footprint.gpus or self._pool is not None:
            return
        for placement in self._plan.placements:
            needed = int((placement.memory_fraction or 0) * footprint.memory_present)
            if placement.shared:
                held = footprint.memory_between_updates if placement.sleeps else footprint.memory_needed
                needed = min(needed + held, footprint.memory_present * 9 // 10)  # Even an idle GPU is not all free.
            seconds_left = max(0, round(deadline - clock()))
            await machine.wait_for_gpus(placement.gpus, needed, seconds_left)

    async def start(self) -> None:
        """Starts the trainer, starts the servers unless they are still up, and gives them the trainer's weights."""
        await self.tokenizer()
        if self._pool and not self._pool.alive:
            await self._close_pool()
        await self._make_way()
        self._version = 0
        planned = None if self._pool else await self._plan.servers()
        # vLLM sizes its cache by watching the GPU's free memory, so the trainer must not load onto that GPU meanwhile.
        # On separate GPUs, the servers and the trainer start at the same time.
        if self._shares_a_gpu:
            await self._trainer.start()
            await self._trainer.release_memory()
        if planned:
            stall_seconds = self._config.stall_seconds
            self._pool = ReplicaPool(planned.servers, self._decode, self._plan.context_tokens, stall_seconds)
            if self._transfer is None:
                self._transfer = WeightTransfer(self._trainer, planned.transfer, planned.nccl_library, stall_seconds)
        if not self._shares_a_gpu:
            await self._trainer.start()
        if planned:  # Sending weights takes memory too, on GPUs whose servers may still be sizing their caches.
            await self._running_pool().wait_until_started()
        assert self._transfer
        self._transfer.forget_connections()
        await self._publish(initial=True)

    async def sample(self, request: SampleRequest) -> Turn:
        turn = await self._running_pool().sample(request)
        if self._plan.wants_routing and not self._has_warned_of_routing and not turn.routing:
            self._has_warned_of_routing = True
            logger.warning(
                "vLLM does not report its choice of experts, so the trainer chooses its own, and differs more from the "
                "sampler. A server needs --enable-return-routed-experts."
            )
        return turn

    async def update(self, batch: Batch) -> Metrics:
        await self._make_way()
        metrics = await self._trainer.update(batch)
        if not batch.supervised:
            self._version += 1
        return metrics

    async def sync(self) -> None:
        """Returns once the running servers are awake, and hold the trainer's weights."""
        self._running_pool()
        if not self._in_sync:
            await self._publish(initial=False)

    async def checkpoint(self, folder: Path) -> None:
        await self._trainer.checkpoint(folder)

    async def begin_checkpoint(self, folder: Path) -> None:
        await self._trainer.begin_checkpoint(folder)

    async def finish_checkpoint(self) -> None:
        await self._trainer.finish_checkpoint()

    async def restore(self, folder: Path) -> None:
        await self._make_way()
        await self._trainer.restore(folder)
        self._version = await self._trainer.version()

    async def export(self, folder: Path) -> None:
        await self._trainer.export(folder)

    async def close(self) -> None:
        await asyncio.gather(self._trainer.close(), self._close_pool())
        await asyncio.to_thread(shutil.rmtree, self._spec.weights, ignore_errors=True)

    @property
    def _shares_a_gpu(self) -> bool:
        return any(placement.shared for placement in self._plan.placements)

    async def _make_way(self) -> None:
        """Comes before all work that changes the trainer's weights, or that needs the memory of a shared GPU."""
        self._in_sync = False
        if self._pool:
            await self._pool.make_way()

    async def _publish(self, *, initial: bool) -> None:
        """`initial` says that the trainer's weights are still those of the model's files."""
        pool = self._running_pool()
        assert self._transfer
        await self._remove_unused_weights(pool)
        name = f"v{self._version}-{uuid.uuid4().hex[:12]}"
        weights = PublishedWeights(name, self._spec.weights / name, self._version, adapter=bool(self._config.lora.rank))
        delivery = None
        if self._transfer.is_usable:
            delivery = Delivery(weights, self._trainer, self._transfer, initial=initial)
        else:
            weights.folder.mkdir(parents=True)
            await self._trainer.save_weights(weights.folder)
        if self._shares_a_gpu:
            await self._trainer.release_memory()
        await pool.publish(weights, delivery)
        self._in_sync = True
        await self._remove_unused_weights(pool)

    async def _close_pool(self) -> None:
        if self._pool:
            await self._pool.close()
            self._pool = None

    def _running_pool(self) -> ReplicaPool:
        if self._pool is None:
            raise TransientError("The vLLM servers are not running.")
        return self._pool

    async def _remove_unused_weights(self, pool: ReplicaPool) -> None:
        """Removes the weights that no server needs any more, including those that a killed driver has left."""
        in_use = {weights.folder for weights in pool.weights_in_use()}
        for folder in set(self._spec.weights.glob("*")) - in_use:
            await asyncio.to_thread(shutil.rmtree, folder, ignore_errors=True)

    def _decode(self, tokens: Tokens) -> str:
        text: str = self._tokenizer.decode(list(tokens), skip_special_tokens=False)
        return text

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        assert self._tokenizer_spec
        return Tokenizer.from_str(self._tokenizer_spec.tokenizer_json)


def _weights_dir_problems(folder: Path, needed: int) -> list[str]:
    """Checks that `folder` can hold `needed` bytes. Its present files count as free, since they will be removed."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        free = shutil.disk_usage(folder).free + sum(file.stat().st_size for file in folder.rglob("*"))
    except OSError as error:
        return [f"trainer.vllm.weights_dir: {folder.parent} cannot be written: {error.strerror}."]
    if free >= needed:
        return []
    sizes = f"needs {needed / 2**30:.1f} GiB, and {free / 2**30:.1f} is free"
    return [f"trainer.vllm.weights_dir: {folder.parent} {sizes}. Free some, or choose another."]
