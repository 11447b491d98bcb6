"""Tells which of the kinds of adapter in the published tables a given adapter is like."""

from collections.abc import Mapping

from lora_parity.core.features import FEATURES, OTHER_FIELDS, features_of
from lora_parity.models.adapter_files import AdapterFiles
from lora_parity.models.names import last_part
from lora_parity.models.targets import ALL_LINEAR

#: peft takes these for a config that lacks them.
PEFT_DEFAULTS = {"r": 8, "lora_alpha": 8}


def kinds_of(adapter: AdapterFiles, model_config: Mapping[str, object]) -> list[str]:
    """Returns the adapter's kinds. The first is always `plain`, since what fails with that fails with any adapter."""
    return ["plain", *_kinds_by_config(adapter), *_kinds_by_tensors(adapter, model_config)]


def _kinds_by_config(adapter: AdapterFiles) -> list[str]:
    features = features_of(PEFT_DEFAULTS | adapter.config)
    # The feature `embeddings` covers embed_tokens and lm_head. The tables keep those apart, so the tensors decide.
    kinds = [kind for kind, feature in FEATURES.items() if feature in features and kind != "embeddings"]
    targets = adapter.config.get("target_modules")
    if isinstance(targets, str) and targets.lower() != ALL_LINEAR:
        kinds.append("targets_pattern")
    return kinds


def unknown_keys(adapter: AdapterFiles) -> list[str]:
    """Returns the keys that are set in the adapter's config, and that are in no LoraConfig which this tool knows."""
    known_keys = {*FEATURES, *" ".join(OTHER_FIELDS.values()).split()}
    return [key for key, value in adapter.config.items() if value and key not in known_keys]


def _kinds_by_tensors(adapter: AdapterFiles, model_config: Mapping[str, object]) -> list[str]:
    modules = _changed_modules(adapter)
    if not modules:
        return []
    kinds = []
    if "embed_tokens" in modules:
        kinds.append("embeddings")
    if "lm_head" in modules:
        kinds.append("lm_head")
    if "experts" in modules:
        kinds.append("fused_experts")
    if any(module.startswith("experts.") for module in modules):
        kinds.append("experts")
    if "vision_config" in model_config and not any("language_model" in key.text for key in adapter.shapes):
        # The model also takes images, but the adapter was trained on its class for text alone.
        kinds.append("text_class")
    if "in_proj_qkv" in modules and "in_proj_z" not in modules:
        kinds.append("qkv_without_z")
    if _layers_with(adapter, "q_proj") - _layers_with(adapter, "v_proj"):
        kinds.append("q_without_v")
    return kinds


def _layers_with(adapter: AdapterFiles, module: str) -> set[int]:
    """Returns the layers in which the adapter has a matrix for the module with this short name."""
    layers = set()
    for key in adapter.shapes:
        if key.is_matrix and key.is_for_text and key.layer is not None and last_part(key.module) == module:
            layers.add(key.layer)
    return layers


def _changed_modules(adapter: AdapterFiles) -> set[str]:
    """Returns the short names, such as q_proj, of the modules in which the adapter acts on text."""
    modules = set()
    for key in adapter.shapes:
        place = key.place
        if place:
            module, _, _ = place
            modules.add(module)
    return modules
