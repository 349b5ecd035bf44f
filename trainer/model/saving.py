"""Writes a trained model in the layout in which it was published.

The config and the tokenizer's files are copied from the published ones. transformers would rewrite them in its own
version's form. Older versions, and servers built on them, then fail on the tokenizer, and silently take a default for
the rotary embedding.
"""

import json
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer

from seatrial.trainer.model.experts.adapters import separate_expert_adapters
from seatrial.trainer.model.families import text_only, unloaded_weights, vision_language
from seatrial.trainer.model.loading import published_config, published_file
from seatrial.trainer.model.policy import Policy, adapts_tied_weights
from seatrial.trainer.specs import ModelSpec

_CPU = torch.device("cpu")
_TOKENIZER_FILES = (
    "added_tokens.json",
    "merges.txt",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "vocab.json",
)


def export(policy: Policy, folder: Path, *, consume: bool = False) -> None:
    """Writes a float32 model with its tokenizer. A LoRA is merged into it, and also saved alone under `adapter/`.

    Every rank must call this, and the first one writes. With `consume`, the frozen weights are not copied first. That
    saves their memory, but merging changes them, so the policy must not be used again.
    """
    if policy.ranks.rank > 0:
        policy.join_weight_gather(trained_only=False)
        return
    model = policy.plain_copy(_CPU, torch.float32, share_frozen=consume)
    untied = adapts_tied_weights(model)
    if policy.has_adapter:
        _write_peft_adapter(model, model.state_dict(), policy.source, folder / "adapter")
        if untied:
            _untie_head(model)
        model = model.merge_and_unload()
    in_vision_model = _write_model(model, policy.source, folder, untied=untied)
    _give_ordinary_modes(folder)
    if in_vision_model:
        _copy_published(policy.source, vision_language.PROCESSOR_FILES, folder, download=True)
    write_tokenizer(policy.source, folder)


def export_adapter(policy: Policy, folder: Path) -> None:
    """Writes the LoRA of an unsharded policy as peft loads it, with the tokenizer."""
    weights = {name: weight.detach() for name, weight in policy.model.named_parameters()}
    _write_peft_adapter(policy.meta_model, weights, policy.source, folder)
    write_tokenizer(policy.source, folder)


def save_weights(policy: Policy, folder: Path) -> None:
    """Writes the weights for a sampler in another process: the model in the arithmetic's dtype, or a LoRA's adapter.

    Every rank must call this, and the first one writes.
    """
    if policy.ranks.rank > 0:
        policy.join_weight_gather(trained_only=policy.has_adapter)
    elif policy.has_adapter:
        _write_adapter(policy, folder)
    else:
        _write_model(policy.plain_copy(_CPU, policy.dtype), policy.source, folder)
        _give_ordinary_modes(folder)


def write_tokenizer(source: ModelSpec, folder: Path) -> None:
    """Copies the published tokenizer. transformers saves it first, to cover any files that are not listed here."""
    AutoTokenizer.from_pretrained(source.name, revision=source.revision).save_pretrained(folder)
    _copy_published(source, _TOKENIZER_FILES, folder, download=False)


def _write_peft_adapter(model: Any, weights: dict[str, torch.Tensor], source: ModelSpec, folder: Path) -> None:
    model.active_peft_config.revision = source.revision
    model.save_pretrained(folder, state_dict=weights, save_embedding_layers=False)
    if text_only.loads_vision_model(published_config(source).get("model_type")):
        vision_language.rename_adapter_weights(folder)
    _give_ordinary_modes(folder)


def _write_adapter(policy: Policy, folder: Path) -> None:
    weights = {name: weight.to(_CPU) for name, weight in policy.whole_weights(trained_only=True)}
    policy.meta_model.save_pretrained(folder, state_dict=weights, save_embedding_layers=False)
    separate_expert_adapters(policy.model.config, folder)
    if vision_language.is_language_part(policy.model, policy.source):
        vision_language.rename_adapter_weights(folder)
    _give_ordinary_modes(folder)


def _write_model(model: Any, source: ModelSpec, folder: Path, *, untied: bool = False) -> bool:
    """Writes the weights and the config. Returns whether the model was put back into a vision model.

    `untied` says that the head was published tied to the embeddings, and now has a matrix of its own.
    """
    model.save_pretrained(folder, max_shard_size="5GB")
    is_part = vision_language.is_language_part(model, source)
    if is_part and not unloaded_weights.add_other_weights(model, source, folder):
        return False  # The folder holds a language model of its own, which the published config does not describe.
    if not is_part and published_config(source).get("num_nextn_predict_layers"):
        unloaded_weights.add_other_weights(model, source, folder)
    _write_config(source, folder, str(model.dtype).removeprefix("torch."), untied=untied)
    return is_part


def _write_config(source: ModelSpec, folder: Path, dtype: str, *, untied: bool) -> None:
    config = published_config(source)
    config.pop("quantization_config", None)  # gpt-oss was dequantised as it loaded.
    for section in (config, config.get("text_config") or {}):
        section["dtype"] = dtype
        if "torch_dtype" in section:
            section["torch_dtype"] = dtype
        if untied:
            section["tie_word_embeddings"] = False
    (folder / "config.json").write_text(json.dumps(config, indent=2))


def _give_ordinary_modes(folder: Path) -> None:
    """safetensors makes files that only their owner can read. They get the mode of the config, which follows the umask.

    Reading the umask itself means changing it, which other threads would notice.
    """
    config_file = next(file for name in ("config.json", "adapter_config.json") for file in folder.glob(name))
    for file in folder.glob("*.safetensors"):
        with suppress(PermissionError):  # Some network file systems have no modes.
            shutil.copymode(config_file, file)


def _untie_head(model: Any) -> None:
    """Gives the head a matrix of its own. Merged into the shared one, its adapter would change the embeddings too."""
    head = model.get_output_embeddings()
    linear = getattr(head, "base_layer", head)
    linear.weight = torch.nn.Parameter(linear.weight.clone(), requires_grad=False)
    model.config.tie_word_embeddings = False


def _copy_published(source: ModelSpec, names: tuple[str, ...], folder: Path, *, download: bool) -> None:
    for name in names:
        file = published_file(source, name, download=download)
        if file is not None:
            shutil.copyfile(file, folder / name)
