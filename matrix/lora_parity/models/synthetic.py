"""Adapters with seeded random weights, each of which exercises one LoRA feature or one part of a model."""

import json
import zlib
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file

from lora_parity.core.features import ALPHA, FEATURES, RANK, SAVED_MODULE
from lora_parity.models.modules import ExpertStack, Module, TextModules
from lora_parity.models.names import EMBEDDING_NAMES, PEFT_PREFIX, last_part
from lora_parity.models.tensors import Array, Tensor
from lora_parity.spec.load import Synthetic
from lora_parity_harness.module_places import layer_of

#: The size of a layer's update over that of its weights. Logprobs move by several times bfloat16's noise.
STRENGTH = 0.06
#: The same for the parts that are not a low-rank update: biases, DoRA's magnitudes and saved modules.
OTHER_STRENGTH = 0.1
#: Kinds that change few layers change them more.
BOOST = {"qv": 3.0, "some_layers": 1.5, "experts": 3.0, "fused_experts": 3.0}
EMBEDDING_BOOST = 4.0
SAMPLED_ROWS = 64
#: The modules that make attention's queries and values, in the spellings that models have.
QUERIES_AND_VALUES = ("q_proj", "v_proj", "qkv_proj", "c_attn", "query_key_value", "q_b_proj", "kv_b_proj", "Wqkv")


def _random(seed: int, module: str) -> np.random.RandomState:
    """RandomState, unlike Generator, promises the same numbers in every NumPy release."""
    return np.random.RandomState([seed, zlib.crc32(module.encode())])


def _pair(random: np.random.RandomState, rank: int, sizes: tuple[int, int], weight: Tensor, gain: float) -> list[Any]:
    """A and B, whose product is `gain` times as large as the weight."""
    outputs, inputs = sizes
    a = random.uniform(-1, 1, (rank, inputs)) / inputs**0.5
    return [a, random.normal(0, gain * _size(weight) * (3 * inputs / rank) ** 0.5, (outputs, rank))]


def _size(weight: Tensor) -> float:
    return float(np.sqrt(np.mean(weight.read(1 if weight.shape[2:] else SAMPLED_ROWS) ** 2)))


def _update(adapter: Synthetic, config: dict[str, Any], module: Module) -> dict[str, Any]:
    """One module's tensors, by the end of their keys."""
    random, weight, name = _random(adapter.seed, module.name), module.weight, last_part(module.name)
    rank, scale = config.get("rank_pattern", {}).get(name, config["r"]), config["lora_alpha"] / config["r"]
    boost = EMBEDDING_BOOST if name in (*EMBEDDING_NAMES, "lm_head") else BOOST.get(adapter.kind, 1)
    a, b = _pair(random, rank, module.sizes, weight, STRENGTH * boost / scale)
    if name in EMBEDDING_NAMES:
        return {"lora_embedding_A": a, "lora_embedding_B": b}
    tensors = {"lora_A.weight": a, "lora_B.weight": b}
    if adapter.kind == "bias":
        outputs, inputs = module.sizes
        tensors["lora_B.bias"] = random.normal(0, OTHER_STRENGTH * _size(weight) / scale, outputs) * inputs**0.25
    if adapter.kind == "dora":
        own = weight.read().T if module.inputs_first else weight.read()
        tensors["lora_magnitude_vector"] = _nudged(random, np.linalg.norm(own + scale * b @ a, axis=1))
    return tensors


def _nudged(random: np.random.RandomState, values: Array) -> Any:
    return values * random.normal(1, OTHER_STRENGTH, values.shape)


def _fused(adapter: Synthetic, stack: ExpertStack) -> Iterator[tuple[str, Any]]:
    """As peft saves `target_parameters` from 0.19 on. It wraps the module once for each, so the first lies deeper."""
    gain = STRENGTH * BOOST[adapter.kind] * RANK / ALPHA * stack.count**0.5
    parts = {".base_layer": (2 * stack.inner, stack.hidden), "": (stack.hidden, stack.inner)}
    for wrapper, sizes in parts.items():
        name = stack.name + wrapper
        a, b = _pair(_random(adapter.seed, name), RANK * stack.count, sizes, stack.weight, gain)
        yield from {f"{name}.lora_A.weight": a, f"{name}.lora_B.weight": b}.items()


def _targets(kind: str, model: TextModules) -> list[Module]:
    """Raises ValueError if the model has nothing for this kind."""
    if not (projections := model.projections):
        raise ValueError("it has no unquantised safetensors weights for linear layers")
    if kind in ("experts", "fused_experts") and not model.expert_stacks:
        raise ValueError("it has no unquantised experts")
    if kind == "experts":
        if not (names := {last_part(module.name) for module in model.each_expert}):
            raise ValueError("it holds all of a layer's experts in one tensor, which takes the kind fused_experts")
        # peft would give the same names in dense layers and shared experts an adapter too.
        return model.each_expert + [module for module in model.linear if last_part(module.name) in names]
    if kind in ("qv", "fused_experts"):
        return [module for module in projections if last_part(module.name) in QUERIES_AND_VALUES] or projections
    if kind in ("embeddings", "lm_head"):
        if not (more := model.embedding if kind == "embeddings" else model.head):
            raise ValueError(f"it has no module named {'embed_tokens' if kind == 'embeddings' else kind}")
        return [*projections, more]
    return [module for module in projections if kind != "some_layers" or not (layer_of(module.name) or 0) % 2]


def _on_own_modules(pattern: dict[str, Any], names: Collection[str]) -> dict[str, Any]:
    """A feature's pattern names Llama's modules. In a model with none of them, it goes to one that it has."""
    return pattern if pattern.keys() & set(names) else {min(names): next(iter(pattern.values()))}


def _config(kind: str, model: TextModules, modules: list[Module]) -> dict[str, Any]:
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
        **({"fan_in_fan_out": True} if modules[0].inputs_first else {}),
    }
    for key, value in (FEATURES[kind].synthetic or {} if kind in FEATURES else {}).items():
        config[key] = _on_own_modules(value, names) if key.endswith("_pattern") else value
    if kind == "modules_to_save":
        if not (norms := [last_part(module.name) for module in model.norms]):
            raise ValueError(f"it has no module like {SAVED_MODULE}")
        config[kind] = [SAVED_MODULE if SAVED_MODULE in norms else max(norms)]
    if kind == "high_rank":
        config |= {"r": 16 * RANK, "lora_alpha": 16 * ALPHA}
    if kind == "some_layers":
        config["layers_to_transform"] = sorted({layer_of(module.name) or 0 for module in modules})
    if kind == "fused_experts":
        place = ".".join(model.expert_stacks[0].name.split(".")[-2:])
        config["target_parameters"] = [f"{place}.gate_up_proj", f"{place}.down_proj"]
    return config


def write_adapter(adapter: Synthetic, model_folder: Path, folder: Path) -> None:
    """Kinds with one seed share their weights, so an engine that ignores a feature scores like `plain`."""
    model = TextModules(model_folder)
    modules = _targets(adapter.kind, model)
    config = _config(adapter.kind, model, modules)
    tensors = {
        f"{module.name}.{part}": values
        for module in modules
        for part, values in _update(adapter, config, module).items()
    }
    for stack in model.expert_stacks if "target_parameters" in config else ():
        tensors.update(_fused(adapter, stack))
    for key, weight in model.weights.items():
        if last_part(module := key.rpartition(".")[0]) in config.get("modules_to_save", ()):
            tensors[key] = _nudged(_random(adapter.seed, module), weight.read())
    folder.mkdir()
    (folder / "adapter_config.json").write_text(json.dumps(config, indent=2), "utf-8")
    save_file(
        {PEFT_PREFIX + key: values.astype(np.float32) for key, values in tensors.items()},
        folder / "adapter_model.safetensors",
        metadata={"format": "pt"},
    )
