"""Works out a miniature's config and the shapes of its tensors:

    python -m lora_parity_harness.layout MODEL NEEDS FOLDER

MODEL needs no weights. NEEDS is JSON, with the fields of `shrinking.Needs` and `trust_remote_code`. The result is
layout.json in FOLDER, and holds no weights either.
"""

from __future__ import annotations

import dataclasses
import json
import shutil
import sys
from pathlib import Path
from typing import Any, TypedDict

import torch
import transformers
from safetensors import safe_open

from lora_parity_harness import shrinking
from lora_parity_harness.model_classes import whole_class
from lora_parity_harness.model_files import flattened

#: transformers saves these types of vision encoder under another name than published checkpoints and the engines have.
RENAMED_ENCODERS = ("siglip_vision_model", "clip_vision_model")
SAVED_ENCODER_NAME = "vision_tower."
PUBLISHED_ENCODER_NAME = "vision_tower.vision_model."
#: The most parameters of a miniature, beside its embeddings. With more, the rules for shrinking have missed a size.
MOST_PARAMETERS = 400_000_000


class CheckpointEntry(TypedDict):
    """Describes one tensor of a checkpoint."""

    shape: list[int]
    #: The one value that the model's class fills a vector or a scalar with, or 0 if there is no such value.
    fill: float


class LayoutFile(TypedDict):
    """Describes a miniature. It is what layout.json holds."""

    #: The miniature's config.json.
    config: shrinking.Config
    #: The name of the model's class.
    architecture: str
    #: The real and the new value of each size that was changed.
    shrunk: dict[str, list[Any]]
    #: The shape of each tensor in the real model and in the miniature, as they are named in memory.
    real: dict[str, list[int]]
    small: dict[str, list[int]]
    #: The miniature's tensors, as they are named in a checkpoint.
    stored: dict[str, CheckpointEntry]


def _build_model(folder: Path, device: str, trust_remote_code: bool) -> Any:
    """Returns a model with fresh weights for the config in a folder. On the device "meta" it takes no memory."""
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
    with torch.device(device):
        model = whole_class(config).from_config(config, trust_remote_code=trust_remote_code)
        return model.eval()


def _text_layers(model: Any, layer_count: int) -> Any:
    """Returns the language model's layers, which are the first list of that many modules outside a vision encoder."""
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.ModuleList) and len(module) == layer_count and "vis" not in name:
            return module
    return ()


def _kind_of_layer(layer: Any, config_entries: list[Any]) -> str:
    """Returns a text that is equal for layers with the same parameters, switches and entries in the config."""
    shapes = [(name, tensor.shape) for name, tensor in layer.named_parameters()]
    switches = []
    for module in layer.modules():
        switches.append([value for value in vars(module).values() if isinstance(value, bool)])
    return repr([shapes, switches, config_entries])


def _layers_for_every_kind(model: Any) -> int:
    """Returns how many of the first layers it takes to have one of each kind."""
    config = flattened(model.config.to_dict())
    layer_count = shrinking.size_of(config, shrinking.LAYERS)
    per_layer_lists = [value for value in config.values() if isinstance(value, list) and len(value) == layer_count]
    seen_kinds = set()
    needed_layers = 1
    for number, layer in enumerate(_text_layers(model, layer_count)):
        config_entries = [values[number] for values in per_layer_lists]
        kind = _kind_of_layer(layer, config_entries)
        if kind not in seen_kinds:
            seen_kinds.add(kind)
            needed_layers = number + 1
    return needed_layers


def _shapes_of(model: Any) -> dict[str, list[int]]:
    return {name: list(tensor.shape) for name, tensor in model.state_dict().items()}


def _checkpoint_entries(model: Any, folder: Path) -> dict[str, CheckpointEntry]:
    """Saves the model in `folder`, and returns its tensors under the names that a published checkpoint has."""
    model.save_pretrained(folder, safe_serialization=True)
    vision_config = getattr(model.config, "vision_config", None)
    encoder_type = getattr(vision_config, "model_type", "")
    entries = {}
    for file in folder.glob("*.safetensors"):
        with safe_open(file, framework="pt") as weights:
            for key in weights.keys():  # noqa: SIM118 - it is not a dict
                entries[_published_name(key, encoder_type)] = _checkpoint_entry(weights, key)
    return entries


def _published_name(key: str, encoder_type: str) -> str:
    if encoder_type in RENAMED_ENCODERS and PUBLISHED_ENCODER_NAME not in key:
        return key.replace(SAVED_ENCODER_NAME, PUBLISHED_ENCODER_NAME, 1)
    return key


def _checkpoint_entry(weights: Any, key: str) -> CheckpointEntry:
    shape = weights.get_slice(key).get_shape()
    if len(shape) < 2:
        values = weights.get_tensor(key).unique().tolist()
        if len(values) == 1:
            return {"shape": shape, "fill": values[0]}
    return {"shape": shape, "fill": 0}


def _build_miniature(folder: Path, trust_remote_code: bool) -> Any:
    """Returns the model for the shrunk config in a folder, once it has proved to be small and to run."""
    parameter_count = _build_model(folder, "meta", trust_remote_code).num_parameters(exclude_embeddings=True)
    if parameter_count > MOST_PARAMETERS:
        raise ValueError("its config has sizes that this tool doesn't know how to shrink")
    miniature = _build_model(folder, "cpu", trust_remote_code)
    with torch.no_grad():
        # If it can't run, the rules for shrinking are at fault, and that must not come to light as an engine's fault.
        miniature(input_ids=torch.tensor([[1, 2, 3]]))
    return miniature


def layout(model_folder: Path, needs: shrinking.Needs, folder: Path, trust_remote_code: bool) -> LayoutFile:
    """Returns the layout of a model's miniature. The miniature's config and code are written into `folder`."""
    real_model = _build_model(model_folder, "meta", trust_remote_code)
    stored_config = json.loads((model_folder / "config.json").read_bytes())
    resolved_config = real_model.config.to_dict()

    layer_count = max(needs.layers, _layers_for_every_kind(real_model))
    needs = dataclasses.replace(needs, layers=layer_count)
    small_config = shrinking.shrunk(stored_config, resolved_config, needs)

    (folder / "config.json").write_text(json.dumps(small_config), "utf-8")
    for code_file in model_folder.glob("*.py"):
        shutil.copyfile(code_file, folder / code_file.name)
    miniature = _build_miniature(folder, trust_remote_code)
    return {
        "config": small_config,
        "architecture": type(real_model).__name__,
        "shrunk": dict(shrinking.changes(stored_config, resolved_config, small_config)),
        "real": _shapes_of(real_model),
        "small": _shapes_of(miniature),
        "stored": _checkpoint_entries(miniature, folder / "saved"),
    }


def main() -> None:
    model_folder = Path(sys.argv[1])
    options = json.loads(sys.argv[2])
    folder = Path(sys.argv[3])
    trust_remote_code = options.pop("trust_remote_code")
    content = layout(model_folder, shrinking.Needs(**options), folder, trust_remote_code)
    (folder / "layout.json").write_text(json.dumps(content))


if __name__ == "__main__":
    main()
