"""Reads the checkpoint that an adapter is merged into, and writes the merged one."""

import json
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lora_parity.models.file_lists import safetensors_of
from lora_parity.models.names import bare_name, with_loaded_block
from lora_parity.models.repair.adapter import Unrepairable
from lora_parity.models.tensors import AnyTensor, Computed, Tensor, byte_size, tensors_in, write_tensors

#: It is the place of lm_head's weight.
HEAD = "lm_head.weight"


def place_in_model(key: str) -> str:
    """Returns a tensor's place: a name that is the same in any checkpoint of the model, and in an adapter."""
    without_peft_wrappers = with_loaded_block(key).replace(".base_layer", "").replace(".token_adapter", "")
    return bare_name(without_peft_wrappers)


def checkpoint_of(model: Path) -> dict[str, Tensor]:
    """Returns the model's tensors by their keys. Raises Unrepairable if one of its files is damaged."""
    try:
        return tensors_in(safetensors_of(model))
    except ValueError as error:
        raise Unrepairable(f"the model's {error}") from error


def write_in_float32(
    folder: Path, config: dict[str, Any], tensors: Mapping[str, AnyTensor], original: Mapping[str, Tensor]
) -> None:
    """Writes a model's config and weights. In half precision, much of a small update would be rounded away.

    Each tensor goes into the shard that it is in in the `original` checkpoint, and a new one into the first.
    """
    shards: dict[str, dict[str, AnyTensor]] = defaultdict(dict)
    first_original = next(iter(original.values()))
    for key, tensor in tensors.items():
        file_name = original.get(key, first_original).file.name
        shards[file_name][key] = _tensor_in_float32(tensor)
    for file_name, shard in shards.items():
        write_tensors(folder / file_name, shard)
    if len(shards) > 1:
        _write_index(folder, shards)
    (folder / "config.json").write_text(json.dumps(_config_in_float32(config), indent=2) + "\n", "utf-8")


def _tensor_in_float32(tensor: AnyTensor) -> AnyTensor:
    """Returns the tensor as one that is written in float32. One that holds no floats stays as it is."""
    if isinstance(tensor, Computed) or tensor.is_float:
        return Computed(tensor.shape, tensor.read)
    return tensor


def _write_index(folder: Path, shards: Mapping[str, Mapping[str, AnyTensor]]) -> None:
    """Writes the file that tells which shard holds each tensor."""
    total_size = 0
    weight_map = {}
    for file_name, shard in shards.items():
        for key, tensor in shard.items():
            total_size += byte_size(tensor)
            weight_map[key] = file_name
    index = {"metadata": {"total_size": total_size}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2), "utf-8")


def _config_in_float32(config: dict[str, Any]) -> dict[str, Any]:
    """Returns a copy of a model's config in which each dtype is float32, also in the configs of its parts."""
    changed = dict(config)
    for key, value in config.items():
        if key in ("dtype", "torch_dtype"):
            changed[key] = "float32"
        elif key.endswith("_config") and isinstance(value, dict):
            changed[key] = _config_in_float32(value)
    return changed
