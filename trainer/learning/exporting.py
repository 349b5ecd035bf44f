"""Turns a checkpoint into a model on the CPU, whichever devices and however many ranks wrote it.

Only the weights are read. The optimizer's state, which is twice as large, stays on disk.
"""

from dataclasses import asdict, replace

from torch.distributed.checkpoint import state_dict_loader

from seatrial.base.errors import SetupError, first_line
from seatrial.trainer.learning.old_checkpoints import has_other_adapter, stored_names, stored_shapes
from seatrial.trainer.model import saving
from seatrial.trainer.model.devices import choose_device, choose_dtype
from seatrial.trainer.model.experts.adapters import LoraChosenByPeft
from seatrial.trainer.model.loading import load_model
from seatrial.trainer.model.policy import Policy
from seatrial.trainer.specs import CheckpointExport, LoraSpec


def export_checkpoint(export: CheckpointExport) -> None:
    """Writes what `saving.export` would have written at the checkpoint's step, or only the adapter."""
    policy = _initial_policy(export, export.trainer.lora)
    if has_other_adapter(policy, export.checkpoint):
        del policy
        policy = _initial_policy(export, LoraChosenByPeft(**asdict(export.trainer.lora)))
    _load_weights(policy, export)
    if export.as_adapter:
        saving.export_adapter(policy, export.folder)
    else:
        policy.model.requires_grad_(False)  # The export shares frozen weights, and would copy trained ones.
        saving.export(policy, export.folder, consume=True)


def _initial_policy(export: CheckpointExport, lora: LoraSpec) -> Policy:
    """The model as the run began with it. The seed gives any frozen part of a LoRA its first values again."""
    # An adapter holds none of the base's weights, so those may as well take half the memory.
    precision = "bfloat16" if export.as_adapter and not export.trainer.freeze else "float32"
    trainer = replace(export.trainer, device="cpu", precision=precision, prefix_tree=False, lora=lora)
    try:
        model = load_model(export.model, choose_dtype(precision, choose_device("cpu")))
    except OSError as error:
        raise SetupError(
            f"The weights of the base model {export.model.name} do not load: {first_line(error)}"
        ) from error
    return Policy.from_model(model, export.model, trainer, export.seed, check=False)


def _load_weights(policy: Policy, export: CheckpointExport) -> None:
    stored = stored_names(policy, export.checkpoint)
    shapes = stored_shapes(export.checkpoint)
    wanted = {name: tuple(weight.shape) for name, weight in policy.trained().items()}
    differing = wanted.items() ^ {name: shapes[stored[name]] for name in stored}.items()
    if differing:
        raise SetupError(
            f"The checkpoint does not fit the base model {export.model.name}: they differ in {min(differing)[0]}. "
            "Name the model that the run began with in --base-model."
        )
    weights = {stored[name]: weight.detach() for name, weight in policy.trained().items()}
    state_dict_loader.load({"model": weights}, checkpoint_id=export.checkpoint, no_dist=True)
