"""The settings that the trainer's worker processes use, as plain frozen records that need no pydantic.

Each field has the name and the meaning of a setting in `config/`, which documents and validates it. A section's
`to_spec()` makes the record.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal


@dataclass(frozen=True)
class ModelSpec:
    """Where a model's files are: a Hugging Face id or a folder."""

    name: str
    revision: str | None = None


@dataclass(frozen=True)
class LossSpec:
    """`trainer.loss`, with the defaults of the chosen loss filled in."""

    algorithm: str
    ratio_range: tuple[float, float]
    averages_by_sequence: bool
    kl_coefficient: float
    importance_cap: float | None
    applied_correction: str
    corrects_fresh_tokens: bool
    mask_range: tuple[float, float]
    dual_clip_ratio: float
    constant_length: int | None


@dataclass(frozen=True)
class LoraSpec:
    """`trainer.lora`. With a rank of 0, the full weights are trained."""

    rank: int
    alpha: int
    modules: tuple[str, ...]


@dataclass(frozen=True)
class RanksSpec:
    """How many trainer processes there are: on each node, in all, and in a group that shares each pass."""

    per_node: int
    nodes: int
    count: int
    sequence_parallel: int


@dataclass(frozen=True)
class TrainerSpec:
    """The settings of the `trainer` section that decide how a model is loaded and updated."""

    device: str
    precision: str
    learning_rate: float
    betas: tuple[float, float]
    adam_epsilon: float
    weight_decay: float
    max_grad_norm: float | None
    updates_per_batch: int
    max_staleness: int
    micro_batch_tokens: int | None
    activation_checkpointing: bool | Literal["auto"]
    offload_optimizer: bool | Literal["auto"]
    compile: bool | Literal["auto"]
    prefix_tree: bool
    kv_cache_tokens: int | None
    freeze: tuple[str, ...]
    max_logprob_gap: float | None
    loss: LossSpec
    lora: LoraSpec
    ranks: RanksSpec


@dataclass(frozen=True)
class CheckpointExport:
    """Asks a worker to write a run's checkpoint into `folder`, as a whole model or as a LoRA's adapter alone."""

    model: ModelSpec
    trainer: TrainerSpec
    seed: int
    checkpoint: Path
    folder: Path
    as_adapter: bool
