"""Recognises the checkpoints of version 0.1.0 whose weights are not those that the same settings train today.

That version loaded Gemma 3 and Gemma 4 with their vision towers, and let peft choose the matrices of a LoRA on a
mixture of experts.
"""

from pathlib import Path

from torch.distributed.checkpoint.filesystem import FileSystemReader
from torch.distributed.checkpoint.metadata import TensorStorageMetadata

from seatrial.trainer.model.families import text_only
from seatrial.trainer.model.families.support import has_known_experts
from seatrial.trainer.model.policy import Policy


def stored_names(policy: Policy, folder: Path) -> dict[str, str]:
    """Returns the name that each weight has in a checkpoint, by its name in the policy.

    A vision tower is left out. It never had a gradient, so it is still as it was published.
    """
    return text_only.in_language_model(policy.model.config, stored_shapes(folder))


def has_other_adapter(policy: Policy, folder: Path) -> bool:
    """Returns whether the policy is a mixture of experts with a LoRA, and the checkpoint's LoRA has other matrices."""
    if not policy.has_adapter or not has_known_experts(policy.model.config):
        return False
    return stored_shapes(folder) != {name: tuple(weight.shape) for name, weight in policy.trained().items()}


def stored_shapes(folder: Path) -> dict[str, tuple[int, ...]]:
    """Returns the shape of each of a checkpoint's weights, by the name that it has there."""
    shapes = {}
    for key, saved in FileSystemReader(folder).read_metadata().state_dict_metadata.items():
        if key.startswith("model.") and isinstance(saved, TensorStorageMetadata):
            shapes[key.removeprefix("model.")] = tuple(saved.size)
    return shapes
