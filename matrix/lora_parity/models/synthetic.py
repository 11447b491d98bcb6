"""Writes adapters with seeded random weights, each of which exercises one LoRA feature or one part of a model."""

import json
import zlib
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import save_file

from lora_parity.core.features import ALPHA, FEATURES, RANK, SAVED_MODULE, Config
from lora_parity.models.adapter_files import SAFETENSORS_FILE
from lora_parity.models.modules import ExpertStack, Module, TextModules, target_parameters
from lora_parity.models.names import EMBEDDING_AND_HEAD_NAMES, EMBEDDING_NAMES, PEFT_PREFIX, last_part, parent_name
from lora_parity.models.tensors import Array, Tensor
from lora_parity.spec.load import Synthetic
from lora_parity.spec.locations import ADAPTER_CONFIG
from lora_parity_harness.module_places import layer_of

#: Values are drawn in float64, and rounded only when they are written.
Drawn = NDArray[np.float64]

#: It is the size of a layer's update over that of its weights. Logprobs move by several times bfloat16's noise.
STRENGTH = 0.06
#: It is the same for the parts that are not a low-rank update: biases, DoRA's magnitudes and saved modules.
OTHER_STRENGTH = 0.1
#: Kinds that change few layers change them more, by these factors.
BOOST = {"qv": 3.0, "some_layers": 1.5, "experts": 3.0, "fused_experts": 3.0}
EMBEDDING_BOOST = 4.0
#: This many rows of a weight are read to learn how large its values are.
SAMPLED_ROWS = 64
#: These modules make attention's queries and values, in the spellings that models have.
QUERIES_AND_VALUES = ("q_proj", "v_proj", "qkv_proj", "c_attn", "query_key_value", "q_b_proj", "kv_b_proj", "Wqkv")


def write_adapter(adapter: Synthetic, model_folder: Path, folder: Path) -> None:
    """Makes `folder`, and writes the adapter into it. Raises ValueError if the model has nothing for its kind.

    Kinds with one seed share their weights, so an engine that ignores a feature scores as it does with `plain`.
    """
    model = TextModules(model_folder)
    modules = _target_modules(adapter.kind, model)
    config = _config(adapter.kind, model, modules)
    tensors: dict[str, Drawn] = {}
    for module in modules:
        tensors |= _module_tensors(adapter, config, module)
    if "target_parameters" in config:
        for stack in model.expert_stacks:
            tensors |= _fused_expert_tensors(adapter, stack)
    tensors |= _saved_module_tensors(adapter, config, model)

    folder.mkdir()
    (folder / ADAPTER_CONFIG).write_text(json.dumps(config, indent=2), "utf-8")
    rounded = {PEFT_PREFIX + key: values.astype(np.float32) for key, values in tensors.items()}
    save_file(rounded, folder / SAFETENSORS_FILE, metadata={"format": "pt"})


def _target_modules(kind: str, model: TextModules) -> list[Module]:
    """Returns the modules that get two matrices each. Raises ValueError if the model has nothing for this kind."""
    projections = model.projections
    if not projections:
        raise ValueError("it has no unquantised safetensors weights for linear layers")
    if kind in ("experts", "fused_experts") and not model.expert_stacks:
        raise ValueError("it has no unquantised experts")
    if kind == "experts":
        return _modules_named_like_experts(model)
    if kind in ("qv", "fused_experts"):
        queries_and_values = [module for module in projections if last_part(module.name) in QUERIES_AND_VALUES]
        return queries_and_values or projections
    if kind == "embeddings":
        return [*projections, _required(model.embedding, "embed_tokens")]
    if kind == "lm_head":
        return [*projections, _required(model.head, "lm_head")]
    if kind == "some_layers":
        return [module for module in projections if _layer_number(module) % 2 == 0]
    return projections


def _modules_named_like_experts(model: TextModules) -> list[Module]:
    """Returns the experts' modules, and their namesakes in dense layers and shared experts, which peft adapts too."""
    names = {last_part(module.name) for module in model.expert_modules}
    if not names:
        raise ValueError("it holds all of a layer's experts in one tensor, which takes the kind fused_experts")
    namesakes = [module for module in model.linear if last_part(module.name) in names]
    return model.expert_modules + namesakes


def _required(module: Module | None, name: str) -> Module:
    if module is None:
        raise ValueError(f"it has no module named {name}")
    return module


def _layer_number(module: Module) -> int:
    return layer_of(module.name) or 0


def _config(kind: str, model: TextModules, modules: list[Module]) -> dict[str, Any]:
    """Returns the content of adapter_config.json."""
    names = sorted({last_part(module.name) for module in modules})
    # peft 0.4.0 knows all of these keys, so every release opens `plain`.
    config: dict[str, Any] = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "inference_mode": True,
        "r": RANK,
        "lora_alpha": ALPHA,
        "lora_dropout": 0.0,
        "bias": "none",
        "target_modules": names,
    }
    if modules[0].inputs_first:
        config["fan_in_fan_out"] = True
    if kind in FEATURES:
        feature_settings = FEATURES[kind].synthetic or {}
        for key, value in feature_settings.items():
            config[key] = _pattern_for_modules(value, names) if key.endswith("_pattern") else value
    if kind == "modules_to_save":
        config["modules_to_save"] = [_norm_to_save(model)]
    if kind == "high_rank":
        config["r"] = 16 * RANK
        config["lora_alpha"] = 16 * ALPHA
    if kind == "some_layers":
        config["layers_to_transform"] = sorted({_layer_number(module) for module in modules})
    if kind == "fused_experts":
        config["target_parameters"] = target_parameters(model.expert_stacks[0].name)
    return config


def _pattern_for_modules(pattern: dict[str, float], names: Collection[str]) -> dict[str, float]:
    """Returns a feature's pattern, which names Llama's modules. If `names` has none of them, it names one of those."""
    if pattern.keys() & set(names):
        return pattern
    first_value = next(iter(pattern.values()))
    return {min(names): first_value}


def _norm_to_save(model: TextModules) -> str:
    names = [last_part(module.name) for module in model.norms]
    if not names:
        raise ValueError(f"it has no module like {SAVED_MODULE}")
    return SAVED_MODULE if SAVED_MODULE in names else max(names)


def _module_tensors(adapter: Synthetic, config: Config, module: Module) -> dict[str, Drawn]:
    """Returns one module's tensors, by their keys without peft's prefix."""
    random = _random_state(adapter.seed, module.name)
    name = last_part(module.name)
    rank = config.get("rank_pattern", {}).get(name, config["r"])
    scale = config["lora_alpha"] / config["r"]
    boost = EMBEDDING_BOOST if name in EMBEDDING_AND_HEAD_NAMES else BOOST.get(adapter.kind, 1)
    a, b = _matrices(random, rank, module.sizes, module.weight, gain=STRENGTH * boost / scale)
    if name in EMBEDDING_NAMES:
        return {f"{module.name}.lora_embedding_A": a, f"{module.name}.lora_embedding_B": b}

    tensors = {f"{module.name}.lora_A.weight": a, f"{module.name}.lora_B.weight": b}
    if adapter.kind == "bias":
        outputs, inputs = module.sizes
        spread = OTHER_STRENGTH * _root_mean_square(module.weight) / scale
        tensors[f"{module.name}.lora_B.bias"] = random.normal(0, spread, outputs) * inputs**0.25
    if adapter.kind == "dora":
        weight = module.weight.read()
        if module.inputs_first:
            weight = weight.T
        magnitudes = np.linalg.norm(weight + scale * b @ a, axis=1)
        tensors[f"{module.name}.lora_magnitude_vector"] = _nudged(random, magnitudes)
    return tensors


def _fused_expert_tensors(adapter: Synthetic, stack: ExpertStack) -> dict[str, Drawn]:
    """Returns the tensors for one layer's experts, as peft saves `target_parameters` from 0.19 on.

    peft wraps the module once for each parameter, so the first parameter lies deeper, under base_layer.
    """
    gain = STRENGTH * BOOST[adapter.kind] * RANK / ALPHA * stack.count**0.5
    sizes_by_name = {
        f"{stack.name}.base_layer": stack.parameter_sizes["gate_up_proj"],
        stack.name: stack.parameter_sizes["down_proj"],
    }
    tensors = {}
    for name, sizes in sizes_by_name.items():
        a, b = _matrices(_random_state(adapter.seed, name), RANK * stack.count, sizes, stack.weight, gain)
        tensors[f"{name}.lora_A.weight"] = a
        tensors[f"{name}.lora_B.weight"] = b
    return tensors


def _saved_module_tensors(adapter: Synthetic, config: Config, model: TextModules) -> dict[str, Drawn]:
    """Returns a slightly changed copy of each of the model's tensors that `modules_to_save` names."""
    tensors = {}
    for key, weight in model.weights.items():
        module = parent_name(key)
        if last_part(module) in config.get("modules_to_save", ()):
            tensors[key] = _nudged(_random_state(adapter.seed, module), weight.read())
    return tensors


def _random_state(seed: int, module: str) -> np.random.RandomState:
    """Returns a module's random numbers. RandomState, unlike Generator, gives the same in every NumPy release."""
    return np.random.RandomState([seed, zlib.crc32(module.encode())])


def _matrices(
    random: np.random.RandomState, rank: int, sizes: tuple[int, int], weight: Tensor, gain: float
) -> tuple[Drawn, Drawn]:
    """Returns A and B, whose product is `gain` times as large as the weight."""
    outputs, inputs = sizes
    a = random.uniform(-1, 1, (rank, inputs)) / inputs**0.5
    spread = gain * _root_mean_square(weight) * (3 * inputs / rank) ** 0.5
    b = random.normal(0, spread, (outputs, rank))
    return a, b


def _root_mean_square(weight: Tensor) -> float:
    """Returns how large a weight's values are, judged by its first rows, or by the first of its fused experts."""
    rows = 1 if len(weight.shape) > 2 else SAMPLED_ROWS
    return float(np.sqrt(np.mean(weight.read(rows) ** 2)))


def _nudged(random: np.random.RandomState, values: Array) -> Drawn:
    """Returns the values, each multiplied by a random factor near 1."""
    return values * random.normal(1, OTHER_STRENGTH, values.shape)
