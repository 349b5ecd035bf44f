"""The object inside a worker process that carries out the torch backend's calls."""

import gc
import os
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from huggingface_hub.constants import HF_HUB_CACHE
from transformers import AutoTokenizer

from seatrial.base.errors import SetupError, first_line
from seatrial.trainer import heartbeat
from seatrial.trainer.algorithms.custom_functions import try_custom_functions
from seatrial.trainer.backends.local.footprint import measure_footprint, planned_settings
from seatrial.trainer.backends.local.messages import EngineSpec, Footprint, RankAddress
from seatrial.trainer.backends.local.sending.sender import WeightSender
from seatrial.trainer.faults import Notice
from seatrial.trainer.learning.checkpoints import load_checkpoint, save_checkpoint, start_checkpoint
from seatrial.trainer.learning.exporting import export_checkpoint
from seatrial.trainer.learning.learner import Learner
from seatrial.trainer.learning.old_checkpoints import has_other_adapter
from seatrial.trainer.learning.ranks import host_store, join_process_group, with_sequence_groups
from seatrial.trainer.model import saving
from seatrial.trainer.model.devices import choose_device
from seatrial.trainer.model.experts.adapters import LoraChosenByPeft
from seatrial.trainer.model.loading import load_tokenizer_spec
from seatrial.trainer.model.policy import Policy
from seatrial.trainer.model.sharding import SINGLE_RANK, Ranks
from seatrial.trainer.model.sizing import cache_states, cache_tokens
from seatrial.trainer.protocols import Batch, Metrics
from seatrial.trainer.sampling.sampler import BuiltinSampler
from seatrial.trainer.specs import CheckpointExport, LossSpec, ModelSpec
from seatrial.trainer.tokenizer import TokenizerSpec


class Engine:
    """Holds one rank's learner, and the built-in sampler or the sender of weights to vLLM. They exist after `start`.

    `TorchBackend` calls these methods by name, and documents them.
    """

    learner: Learner
    sampler: BuiltinSampler
    sender: WeightSender
    _checkpoint_write: Future[None]

    def __init__(self, notify: Callable[[Notice], None]) -> None:
        self._notify = notify
        self._has_sampler = False

    def measure(self, spec: EngineSpec) -> Footprint:
        return measure_footprint(spec)

    def tokenizer(self, model: ModelSpec) -> TokenizerSpec:
        return load_tokenizer_spec(model)

    def load_custom_loss(self, loss: LossSpec, folders: Sequence[str]) -> None:
        """Imports and tries a user's loss and correction. The folders are searched last, so they shadow no library."""
        sys.path += [folder for folder in folders if folder not in sys.path]
        try_custom_functions(loss)

    def host_store(self, address: str) -> int:
        """Starts the store through which the ranks find each other, and returns its port."""
        self._store = host_store(address)
        return self._store.port

    def start(self, spec: EngineSpec, place: RankAddress | None = None) -> None:
        """Loads the model. `place` is None if this is the only rank."""
        ranks = Ranks(place.rank, place.count, place.local_rank) if place else SINGLE_RANK
        device = choose_device(spec.trainer.device, ranks.local_rank)
        if device.type == "cuda":
            torch.cuda.set_device(device)
        if place:
            if "OMP_NUM_THREADS" not in os.environ:
                torch.set_num_threads(max(1, torch.get_num_threads() // spec.trainer.ranks.per_node))
            join_process_group(ranks, place.address, place.port, device)
            ranks = with_sequence_groups(ranks, spec.trainer.ranks.sequence_parallel)
        self._load(spec, ranks)

    def update(self, batch: Batch) -> Metrics:
        return self.learner.update(batch)

    def sync(self) -> None:
        if not self._has_sampler:
            return
        policy = self.learner.policy
        if policy.ranks.rank == 0:
            self.sampler.sync(policy, self.learner.version)
        else:
            policy.join_weight_gather(trained_only=True)

    def checkpoint(self, folder: Path) -> None:
        save_checkpoint(self.learner, folder)

    def begin_checkpoint(self, folder: Path) -> None:
        self._checkpoint_write = start_checkpoint(self.learner, folder)

    def finish_checkpoint(self) -> Future[None]:
        return self._checkpoint_write

    def release_memory(self) -> None:
        self.learner.release_memory()

    def restore(self, folder: Path) -> None:
        if has_other_adapter(self.learner.policy, folder):
            self._load_with_old_adapter()
        load_checkpoint(self.learner, folder)

    def version(self) -> int:
        return self.learner.version

    def save_weights(self, folder: Path) -> None:
        saving.save_weights(self.learner.policy, folder)
        torch.cuda.empty_cache()  # A server that wakes on this GPU needs the memory in which weights were gathered.

    def export(self, folder: Path) -> None:
        saving.export(self.learner.policy, folder)

    def export_checkpoint(self, export: CheckpointExport) -> None:
        """Needs no `start`, and leaves no model loaded."""
        export_checkpoint(export)

    def _load(self, spec: EngineSpec, ranks: Ranks) -> None:
        self._spec = spec
        policy = self._load_policy(spec, ranks)
        self.learner = Learner(policy, planned_settings(policy, spec), self._notify)
        self._has_sampler = spec.builtin_sampler
        if not self._has_sampler:
            self.sender = WeightSender(policy)
            return
        if ranks.rank == 0:
            self.sampler = _make_sampler(policy, spec)
        else:
            policy.join_weight_gather(trained_only=False)

    def _load_with_old_adapter(self) -> None:
        """Drops the model, and loads it again with the LoRA that version 0.1.0 made of the same settings."""
        ranks = self.learner.policy.ranks
        del self.learner
        if not self._has_sampler:
            del self.sender
        elif ranks.rank == 0:
            self.sampler.close()
            del self.sampler
        gc.collect()
        lora = LoraChosenByPeft(**asdict(self._spec.trainer.lora))
        self._load(replace(self._spec, trainer=replace(self._spec.trainer, lora=lora)), ranks)

    def _load_policy(self, spec: EngineSpec, ranks: Ranks) -> Policy:
        heartbeat.watch_downloads(Path(HF_HUB_CACHE, f"models--{spec.model.name.replace('/', '--')}", "blobs"))
        try:
            return Policy.load(spec.model, spec.trainer, spec.seed, ranks, self._notify)
        except OSError as error:
            raise SetupError(
                f"model.name: the weights of {spec.model.name} do not load: {first_line(error)}"
            ) from error


def _make_sampler(policy: Policy, spec: EngineSpec) -> BuiltinSampler:
    tokenizer: Any = AutoTokenizer.from_pretrained(spec.model.name, revision=spec.model.revision)
    decode = partial(tokenizer.backend_tokenizer.decode, skip_special_tokens=False)
    if not policy.uses_tree:
        return BuiltinSampler(policy, decode, 0, 0)  # Plain rows use no shared cache.
    tokens = cache_tokens(policy, spec.trainer, spec.context_tokens, spec.concurrency)
    return BuiltinSampler(policy, decode, tokens, cache_states(policy.model, policy.device, spec.concurrency))
