"""Gives an adapter of MLX or Tinker the config and the keys that peft has for the same update."""

import math
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from lora_parity.core.features import Config
from lora_parity.models.adapter_files import AdapterFiles, AdapterKey
from lora_parity.models.names import EMBEDDING_NAMES, PEFT_PREFIX, last_part, split_at_layer
from lora_parity.models.tensors import Tensor
from lora_parity.spec.layouts import MLX, TINKER, TrainerLayout, layout_of_keys
from lora_parity_harness.module_places import layer_of
from lora_parity_harness.shrinking import LAYERS, size_of

#: The layouts that can be converted, by the kind of change that `fix` reports for each.
CONVERSIONS = {"mlx": MLX, "unembed": TINKER}
TINKER_HEAD = "model.unembed_tokens"
_MLX_KEY = re.compile(r"(?P<module>.+)\.lora_(?P<matrix>[ab])")


class Inexact(ValueError):
    """No adapter of peft's is known to mean just the same. The message says why, as part of a sentence."""


@dataclass(frozen=True, eq=False)
class TransposedTensor(Tensor):
    """A matrix whose file has it the other way round."""

    def stored(self, rows: int | None = None) -> Any:
        return super().stored().T[:rows]


@dataclass(frozen=True)
class PeftForm:
    """An adapter's config and tensors as peft has them. After a conversion, the config names no targets."""

    config: dict[str, Any]
    tensors: Mapping[AdapterKey, Tensor]
    #: It is a key of `CONVERSIONS`, or None if the files are as they were.
    conversion: str | None = None


def layout_of(files: AdapterFiles) -> TrainerLayout | None:
    """Returns the other trainer's layout that the adapter is in, if any."""
    return layout_of_keys(key.text for key in files.shapes)


def in_peft_form(files: AdapterFiles, model: Config, model_modules: Collection[str] = ()) -> PeftForm:
    """Returns the adapter as peft would have it. Raises Inexact, or ValueError if its weights can't be read.

    `model` is the model's config, and `model_modules` are its linear modules. Each is empty if it is not known.
    """
    layout = layout_of(files)
    if layout is None:
        return PeftForm(files.config, files.tensors)
    if layout is MLX:
        form = PeftForm(_config_from_mlx(files.config), _tensors_from_mlx(files.tensors), "mlx")
        if layer_count := size_of(model, LAYERS):
            _check_mlx_layers(files.config, {key.module for key in form.tensors}, model_modules, layer_count)
        return form
    if layout is TINKER:
        config = {key: value for key, value in files.config.items() if key != "target_modules"}
        return PeftForm(config, _tensors_from_tinker(files.tensors), "unembed")
    raise Inexact("this tool converts only adapters of MLX and Tinker")


def _tensors_from_tinker(tensors: Mapping[AdapterKey, Tensor]) -> dict[AdapterKey, Tensor]:
    renamed = {}
    for key, tensor in tensors.items():
        if len(tensor.shape) > 2:
            raise Inexact(f"this tool converts only linear layers, and {key.text} is for a stack of experts")
        is_head = last_part(key.module) == last_part(TINKER_HEAD)
        renamed[AdapterKey.parse(f"{PEFT_PREFIX}lm_head{key.part}") if is_head else key] = tensor
    if len(renamed) < len(tensors):
        raise Inexact("it has LoRA on both lm_head and unembed_tokens")
    return renamed


def _config_from_mlx(config: Config) -> dict[str, Any]:
    """Returns peft's config for MLX's. MLX states the scale itself, where peft divides lora_alpha by the rank."""
    method = "dora" if config.get("use_dora") else config.get("fine_tune_type", "lora")
    if method != "lora":
        raise Inexact(f"this tool converts only plain LoRA, and its fine_tune_type is {method}")
    parameters = config.get("lora_parameters")
    if not isinstance(parameters, dict):
        raise Inexact("its config has no lora_parameters, so its scale is not known")
    rank = parameters.get("rank")
    scale = parameters.get("scale")
    if not (isinstance(rank, int) and isinstance(scale, int | float) and rank > 0 and 0 < scale < math.inf):
        raise Inexact("the `rank` or `scale` in its lora_parameters is not a positive number")
    if "num_layers" not in config and parameters.get("alpha", rank) != rank:
        raise Inexact("it is from an early release of MLX, and only some of those multiply `scale` by `alpha` / `rank`")
    alpha = scale * rank
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": config.get("model"),
        "r": rank,
        "lora_alpha": int(alpha) if alpha % 1 == 0 else alpha,
        "bias": "none",
    }


def _tensors_from_mlx(tensors: Mapping[AdapterKey, Tensor]) -> dict[AdapterKey, Tensor]:
    """Returns the matrices under peft's keys. MLX multiplies from the right, so each is transposed."""
    converted: dict[AdapterKey, Tensor] = {}
    for key, tensor in tensors.items():
        match = _MLX_KEY.fullmatch(key.text)
        if not match or len(tensor.shape) != 2 or not tensor.is_float or last_part(key.module) in EMBEDDING_NAMES:
            raise Inexact(f"this tool converts only the two matrices of a linear layer, and {key.text} is neither")
        peft_key = AdapterKey.parse(f"{PEFT_PREFIX}{match['module']}.lora_{match['matrix'].upper()}.weight")
        converted[peft_key] = TransposedTensor(tensor.file, tensor.key, tensor.shape[::-1], tensor.dtype)
    return converted


def _check_mlx_layers(config: Config, modules: Collection[str], model_modules: Collection[str], layers: int) -> None:
    """Raises Inexact unless the tensors are for just those modules to which MLX's config gives LoRA.

    Those are the modules in `keys`, in the model's last `num_layers` layers. MLX drops any other tensor in silence.
    """
    keys = config["lora_parameters"].get("keys")
    count = config.get("num_layers", config.get("lora_layers"))
    if not isinstance(count, int) or not isinstance(keys, list | None):
        raise Inexact("its `num_layers` is not a number, or its `keys` are not a list")
    # A count of 0 or less stands for all layers.
    chosen_layers = range(layers - count if count > 0 else 0, layers)
    in_file = set()
    for module in sorted(modules):
        if module in (keys or ()):
            # A module's whole name counts in any layer.
            continue
        _, name_in_layer = split_at_layer(module)
        if layer_of(module) not in chosen_layers or (keys is not None and name_in_layer not in keys):
            raise Inexact(f"its `num_layers` and `keys` leave out {module}, for which it has tensors")
        in_file.add((layer_of(module), name_in_layer))
    names = keys or {name for _, name in in_file}
    for module in model_modules:
        _, name_in_layer = split_at_layer(module)
        is_chosen = layer_of(module) in chosen_layers and name_in_layer in names
        if is_chosen and (layer_of(module), name_in_layer) not in in_file and module not in modules:
            raise Inexact(f"its `num_layers` and `keys` cover {module}, for which it has no tensors")


def in_trainers_form(conversion: str | None, key: AdapterKey, shape: list[int]) -> tuple[str, list[int]]:
    """Returns the key and the shape that a tensor has before a conversion, given those that it has after it."""
    if conversion == "mlx":
        return f"{key.module}.lora_{str(key.matrix).lower()}", shape[::-1]
    if conversion == "unembed" and key.module == "lm_head":
        return key.prefix + TINKER_HEAD + key.part, shape
    return key.text, shape
