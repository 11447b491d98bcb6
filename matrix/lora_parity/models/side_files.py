"""Finds trained weights that lie beside an adapter in files of their own, which neither peft nor an engine reads."""

import re
from collections.abc import Mapping
from pathlib import Path

from lora_parity.core.text import some
from lora_parity.models.adapter_files import AdapterFiles, AdapterKey, read_weights
from lora_parity.models.file_lists import is_side_file
from lora_parity.models.looks import Look
from lora_parity.models.names import place_in_model
from lora_parity.models.tensors import Tensor, look_alike
from lora_parity.results.wording import coded_cause

WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt")
#: These files hold an earlier save of MLX's, or a part of a trainer's state that `is_side_file` doesn't know.
_NOT_THE_ADAPTERS = re.compile(r"\d+_adapters\.safetensors|(random_states|sampler|recipe_state).*")
#: So many of the files that were not opened are named.
MOST_NAMED = 4
#: Where the model's own keys are not known, a tensor with such a place is taken for one of its weights.
_MODEL_PLACE = re.compile(r"(^|\.)(embed_tokens|wte|lm_head|norm|ln_f|(layers|h)\.\d+)\.")


def side_files_of(folder: Path) -> list[Path]:
    """Returns the files beside an adapter's own that may hold weights which belong to it."""
    files = []
    for file in _weight_files_in(folder):
        # All of torch's suffixes are alike in what a name says of the content.
        name = file.with_suffix(".pt").name if file.suffix in (".pth", ".ckpt") else file.name
        if is_side_file(name) and not _NOT_THE_ADAPTERS.fullmatch(name):
            files.append(file)
    return files


def _weight_files_in(folder: Path) -> list[Path]:
    return [file for file in sorted(folder.iterdir()) if file.suffix in WEIGHT_SUFFIXES and file.is_file()]


def look_beside(adapter: AdapterFiles, model_weights: Mapping[str, Tensor]) -> Look:
    """Returns a problem for each side file with trained weights. `model_weights` is empty if those are not at hand."""
    look = Look()
    side_files = side_files_of(adapter.folder)
    opened = [adapter.weights_file, *side_files]
    passed_over = [file.name for file in _weight_files_in(adapter.folder) if file not in opened]
    if passed_over:
        look.not_looked_at.append(f"{some(passed_over, MOST_NAMED)} beside it, as a trainer's state or another save")
    for file in side_files:
        try:
            tensors = read_weights(file)
        except (ValueError, OSError) as error:
            look.not_looked_at.append(f"{file.name} beside it")
            look.doubts.append(f"{file.name} beside it may hold trained weights, and can't be read: {error}.")
            continue
        look.looked_at.append(f"{file.name} beside it")
        keys = _trained_keys(tensors, adapter, model_weights)
        if keys:
            look.problems.append(coded_cause("side_weights", file=file.name, count=len(keys), key=keys[0]))
    return look


def _place(key: str) -> str:
    """Returns a name for a tensor that is the same in an adapter, a state dict and a checkpoint."""
    return place_in_model(AdapterKey.parse(key).without_adapter_name().text)


def _trained_keys(tensors: Mapping[str, Tensor], adapter: AdapterFiles, model: Mapping[str, Tensor]) -> list[str]:
    """Returns the keys of those of a file's tensors that belong in the model, and that it doesn't get otherwise."""
    in_adapter = {_place(key.text) for key in adapter.shapes}
    frozen = {_place(f"{key.module}.weight") for key in adapter.shapes if key.is_lora and key.layer is not None}
    places = {key: _place(key) for key in tensors}
    if frozen.intersection(places.values()):
        # LoRA leaves those weights as they are, so this file is a copy of a whole model.
        return []
    model_weights = {place_in_model(key): weight for key, weight in model.items()}
    keys = []
    for key, place in places.items():
        if place in in_adapter or not tensors[key].is_float:
            continue
        if "lora_" in key:
            # Another trainer's spelling marks a second copy of the adapter.
            is_trained = AdapterKey.parse(key).matrix is not None and bool(_MODEL_PLACE.search(place))
        elif place in model_weights:
            is_trained = not look_alike(tensors[key], model_weights[place])
        elif place == "lm_head.weight" and "embed_tokens.weight" in model_weights:
            is_trained = not look_alike(tensors[key], model_weights["embed_tokens.weight"])
        else:
            is_trained = not model and bool(_MODEL_PLACE.search(place)) and place.endswith((".weight", ".bias"))
        if is_trained:
            keys.append(key)
    return keys
