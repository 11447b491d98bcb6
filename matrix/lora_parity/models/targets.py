"""Works out which modules an adapter's config gives LoRA to, by peft's rules, and holds its tensors against that."""

import re
from collections.abc import Collection

from lora_parity.core.features import Config
from lora_parity.models.modules import ROUTERS
from lora_parity.models.names import (
    EMBEDDING_AND_HEAD_NAMES,
    bare_name,
    last_part,
    split_at_layer,
    without_training_wrappers,
)
from lora_parity_harness.module_places import NOT_FOR_TEXT, layer_of
from lora_parity_harness.shrinking import LAYERS, size_of

ALL_LINEAR = "all-linear"


def has_targets(config: Config) -> bool:
    """Says whether the config names its targets. If it doesn't, peft chooses them by the type of model."""
    targets = config.get("target_modules")
    return bool(targets) and isinstance(targets, str | list)


def is_target(config: Config, module: str) -> bool:
    """Says whether peft gives LoRA to the linear module or the embedding that has this name in the loaded model."""
    if _matches(config.get("exclude_modules"), module) or _is_saved_whole(config, module):
        return False
    targets = config.get("target_modules")
    if isinstance(targets, str) and targets.lower() == ALL_LINEAR:
        return last_part(module) not in EMBEDDING_AND_HEAD_NAMES
    if not _matches(targets, module):
        return False
    chosen_layers = config.get("layers_to_transform")
    if not isinstance(targets, list) or module in targets or chosen_layers in (None, []):
        return True
    return layer_of(module) in (chosen_layers if isinstance(chosen_layers, list) else [chosen_layers])


def _matches(names: object, module: str) -> bool:
    """Says whether a pattern matches the module's whole name, or one of a list of names is its end."""
    if isinstance(names, list):
        return any(f".{module}".endswith(f".{name}") for name in names)
    try:
        return isinstance(names, str) and bool(re.fullmatch(names, module))
    except re.error:
        return False


def _is_saved_whole(config: Config, module: str) -> bool:
    saved = config.get("modules_to_save")
    return isinstance(saved, list) and any(f".{name}." in f".{module}." for name in saved)


def _is_plain(module: str) -> bool:
    """Says whether the rules here hold for a module. peft renames experts, and the targets that name them."""
    return "experts" not in module.split(".") and last_part(module) not in ROUTERS and not NOT_FOR_TEXT.search(module)


def untargeted_modules(config: Config, modules: Collection[str]) -> list[str]:
    """Returns those of the modules with tensors to which the config gives no LoRA."""
    if not has_targets(config):
        return []
    untargeted = []
    for module in filter(_is_plain, modules):
        if config.get("ensure_weight_tying") and last_part(module) in EMBEDDING_AND_HEAD_NAMES:
            continue
        if not is_target(config, module) and not is_target(config, without_training_wrappers(module)):
            untargeted.append(module)
    return untargeted


def lacking_modules(
    config: Config, modules: Collection[str], model_modules: Collection[str], model: Config
) -> list[str]:
    """Returns the linear modules within the layers to which the config gives LoRA, and that are not among `modules`.

    `model` is the model's config. A checkpoint may spell a module otherwise than the loaded model does. So a module
    counts only if the adapter has its like in another layer, or if the config lists a name that no tensor has at all.
    """
    if not has_targets(config) or config.get("layer_replication"):
        return []
    in_layers = [split_at_layer(module) for module in modules if layer_of(module) is not None and _is_plain(module)]
    starts = {bare_name(start): start for start, _ in in_layers}
    names_in_layer = {name for _, name in in_layers}
    unused_names = _names_without_tensors(config, modules, model_modules)
    layer_count = size_of(model, LAYERS)
    lacking = []
    for model_module in model_modules:
        layer = layer_of(model_module)
        # Layers beyond the last predict further tokens, and are not loaded.
        if layer is None or layer >= layer_count or not _is_plain(model_module):
            continue
        start, name = split_at_layer(model_module)
        if bare_name(start) not in starts or (name not in names_in_layer and last_part(name) not in unused_names):
            continue
        # A checkpoint may hold weights for the layers that take their keys and values from an earlier one.
        if model.get("num_kv_shared_layers") and last_part(name) in ("k_proj", "v_proj"):
            continue
        module = f"{starts[bare_name(start)]}.{layer}.{name}"
        if module not in modules and is_target(config, module):
            lacking.append(module)
    return sorted(lacking, key=lambda module: (layer_of(module), module))


def _names_without_tensors(config: Config, modules: Collection[str], model_modules: Collection[str]) -> set[str]:
    """Returns the short names that the config lists and that no tensor has, but for those that experts may have."""
    targets = config["target_modules"]
    if not isinstance(targets, list):
        return set()
    names = {last_part(str(target)) for target in targets} - {last_part(module) for module in modules}
    if any("experts" in module for module in model_modules):
        names -= {"gate_proj", "up_proj", "down_proj"}
    return names
