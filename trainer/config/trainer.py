"""The `trainer` section of a config."""

from typing import Annotated, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from seatrial.base.settings import Settings
from seatrial.trainer.config.cortex import CortexConfig
from seatrial.trainer.config.loss import LossConfig
from seatrial.trainer.config.records import copy_into
from seatrial.trainer.config.vllm import VllmConfig
from seatrial.trainer.specs import LoraSpec, LossSpec, RanksSpec, TrainerSpec

Beta = Annotated[float, Field(ge=0, lt=1)]


class LoraConfig(Settings):
    rank: NonNegativeInt = 0
    """Above 0, train a LoRA adapter of this rank instead of the full weights."""
    alpha: PositiveInt = 32
    """The adapter's output is scaled by alpha / rank."""
    modules: tuple[str, ...] = ()
    """The modules that get an adapter. By default every linear layer but the head."""


class RanksConfig(Settings):
    per_node: PositiveInt = 1
    """Trainer processes on each node, one for each GPU. With several, FSDP2 shards the model over them."""
    nodes: PositiveInt = 1
    """Machines that train, this one included. The others run `seatrial.trainer.join` under torchrun."""
    sequence_parallel: PositiveInt = 1
    """Ranks that share the tokens of each forward pass, so that an episode too long for one GPU fits. It must divide \
the number of ranks, and the model's number of attention heads."""
    address: Annotated[str, Field(min_length=1)] = "127.0.0.1"
    """This machine's IPv4 address or name on the cluster's private network. Only for several nodes."""
    port: Annotated[int, Field(ge=1, le=65535)] = 29400
    """The port on this machine to which the other nodes connect."""
    join_seconds: PositiveFloat = 600
    """How long to wait for the other nodes to join."""

    @property
    def count(self) -> int:
        return self.per_node * self.nodes

    @model_validator(mode="after")
    def _groups_are_whole(self) -> Self:
        if self.count % self.sequence_parallel:
            raise ValueError(f"sequence_parallel must divide the number of ranks, which is {self.count}")
        return self


class WarmStartConfig(Settings):
    epochs: PositiveInt = 2
    """Passes over the trials of `data.warm_start`."""
    batch_size: PositiveInt = 8
    """Trials in each update of the warm start."""
    learning_rate: PositiveFloat = 1e-5
    """The learning rate of the warm start."""


class TrainerConfig(Settings):
    backend: Literal["torch", "cortex"] = "torch"
    """Where the model is trained: `torch` in processes that Seatrial starts, or `cortex` on Snowflake's service."""
    sampler: Literal["auto", "builtin", "vllm"] = "auto"
    """What samples for the `torch` backend: the trainer process (`builtin`), or vLLM. `auto` takes vLLM on GPUs."""
    device: Annotated[str, Field(pattern=r"^(auto|cpu|cuda(:\d+)?)$")] = "auto"
    """`cpu`, `cuda` or `cuda:N`. `auto` takes a GPU if there is one."""
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    """The arithmetic's precision. Trained weights are always float32. `auto` is bfloat16 on GPUs that support it."""
    max_training_steps: PositiveInt = 100
    """Steps in the run. Each is a round of rollouts and an update."""
    learning_rate: PositiveFloat = 1e-6
    """AdamW's learning rate, constant after the warm-up."""
    warmup_steps: NonNegativeInt = 0
    """Steps over which the learning rate rises linearly."""
    betas: tuple[Beta, Beta] = (0.9, 0.99)
    """AdamW's decay rates."""
    adam_epsilon: PositiveFloat = 1e-8
    """AdamW's epsilon."""
    weight_decay: NonNegativeFloat = 0.0
    """AdamW's weight decay."""
    max_grad_norm: PositiveFloat | None = 1.0
    """A gradient with a larger norm is scaled down to this one. `null` turns that off."""
    updates_per_batch: PositiveInt = 1
    """Optimizer steps that a step's episodes are split over. Ratio clipping has an effect only above 1."""
    max_staleness: NonNegativeInt = 0
    """Above 0, later steps' rollouts run while this one trains, on weights that are up to this many updates old."""
    micro_batch_tokens: PositiveInt | None = None
    """Tokens in one forward pass, beside the prefix that it continues. A longer stretch of one episode is not cut. By \
default it follows from the free memory, and is 8192 on Cortex. Running out of memory halves it."""
    activation_checkpointing: bool | Literal["auto"] = "auto"
    """Compute each layer again in the backward pass, to save memory. `auto` does so for passes that need it."""
    offload_optimizer: bool | Literal["auto"] = "auto"
    """Keep AdamW's moments in the machine's memory, and not on the GPU. The result is the same. `auto` does so if the \
run would not fit otherwise."""
    compile: bool | Literal["auto"] = "auto"
    """Compile the model's layers with `torch.compile` before the first update. `auto` does so on GPUs."""
    prefix_tree: bool = True
    """Compute shared prefixes once, where that is exact for the model."""
    kv_cache_tokens: PositiveInt | None = None
    """Size of the built-in sampler's cache. By default what the rollouts can fill, within a tenth of the memory. \
On a CPU or in float32, decoding takes up to as much again."""
    freeze: tuple[str, ...] = ()
    """Modules that are not trained, such as `embed_tokens`, `lm_head` or `layers.0`. Wildcards work."""
    max_logprob_gap: PositiveFloat | None = 0.1
    """Stop if the sampler's and trainer's log-probabilities differ by more on average. Stale tokens get 10 times it."""
    stall_seconds: Annotated[float, Field(ge=1)] | None = 300
    """Restart a trainer or sampler that has work, and shows no progress for this long. `null` waits for ever."""
    eval_before_train: bool = True
    """Evaluate the untrained model."""
    eval_interval: NonNegativeInt = 10
    """Steps between evaluations. With 0, evaluate only at the end."""
    eval_max_tasks: NonNegativeInt | None = None
    """Evaluate on at most this many held-out tasks, the same ones each time. 0 turns evaluation off."""
    eval_temperature: NonNegativeFloat = 0.0
    """Sampling temperature in evaluation. 0 takes the likeliest token."""
    eval_samples: PositiveInt = 1
    """Rollouts of each task in evaluation."""
    checkpoint_interval: NonNegativeInt = 10
    """Steps between checkpoints. The last step always has one."""
    keep_checkpoints: PositiveInt = 2
    """How many of the newest checkpoints are kept."""
    keep_best_checkpoint: bool = True
    """Also keep a checkpoint of the step with the highest held-out score, even if none is due at that step."""
    cortex: CortexConfig = CortexConfig()
    loss: LossConfig = LossConfig()
    lora: LoraConfig = LoraConfig()
    ranks: RanksConfig = RanksConfig()
    vllm: VllmConfig = VllmConfig()
    warm_start: WarmStartConfig = WarmStartConfig()

    @property
    def most_checkpoints(self) -> int:
        """How many checkpoints may be kept at once. The best counts only if an earlier step than the last is scored."""
        scores_earlier_steps = 0 < self.eval_interval < self.max_training_steps and self.eval_max_tasks != 0
        return self.keep_checkpoints + (self.keep_best_checkpoint and scores_earlier_steps)

    def to_spec(self) -> TrainerSpec:
        """The settings that a worker process needs, as plain records."""
        return copy_into(
            TrainerSpec,
            self,
            loss=copy_into(LossSpec, self.loss),
            lora=copy_into(LoraSpec, self.lora),
            ranks=copy_into(RanksSpec, self.ranks),
        )

    def learning_rate_at(self, step: int) -> float:
        """The learning rate of a step. Steps are counted from 1."""
        return self.learning_rate * min(1.0, step / max(1, self.warmup_steps))
