"""Adapters with seeded random weights, each of which exercises one LoRA feature."""

import json
import re
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file

from lora_parity.core.features import ALPHA, FEATURES, RANK, SAVED_MODULE
from lora_parity.models.tensors import Array, Tensor, tensors_in
from lora_parity.spec.load import Synthetic

#: The size of a layer's update over that of its weights. Logprobs move by several times bfloat16's noise.
STRENGTH = 0.06
#: The same for the parts that are not a low-rank update: biases, DoRA's magnitudes and saved modules.
OTHER_STRENGTH = 0.1
#: Kinds that change few layers change them more.
BOOST = {"qv": 3.0, "some_layers": 1.5}
EMBEDDING_BOOST = 4.0
SAMPLED_ROWS = 64
PROJECTIONS = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj", "qkv_proj", "gate_up_proj")
TARGETS = {"qv": ("q_proj", "v_proj", "qkv_proj"), "embeddings": (*PROJECTIONS, "embed_tokens")}


def _kind(module: str) -> str:
    return module.rpartition(".")[2]


def _layer(module: str) -> int:
    number = re.search(r"\.(\d+)\.", module)
    return int(number[1]) if number else 0


def _random(seed: int, module: str) -> np.random.RandomState:
    """RandomState, unlike Generator, promises the same numbers in every NumPy release."""
    return np.random.RandomState([seed, zlib.crc32(module.encode())])


def _update(adapter: Synthetic, config: dict[str, Any], module: str, weight: Tensor) -> dict[str, Any]:
    """One module's tensors, by the end of their keys."""
    random = _random(adapter.seed, module)
    rank = config.get("rank_pattern", {}).get(_kind(module), config["r"])
    scale = config["lora_alpha"] / config["r"]
    size = float(np.sqrt(np.mean(weight.read(SAMPLED_ROWS) ** 2)))
    embedding = _kind(module) == "embed_tokens"
    outputs, inputs = weight.shape[::-1] if embedding else weight.shape
    strength = STRENGTH * (EMBEDDING_BOOST if embedding else BOOST.get(adapter.kind, 1))
    a = random.uniform(-1, 1, (rank, inputs)) / inputs**0.5
    b = random.normal(0, strength * size / scale * (3 * inputs / rank) ** 0.5, (outputs, rank))
    if embedding:
        return {"lora_embedding_A": a, "lora_embedding_B": b}
    tensors = {"lora_A.weight": a, "lora_B.weight": b}
    if adapter.kind == "bias":
        tensors["lora_B.bias"] = random.normal(0, OTHER_STRENGTH * size / scale, outputs) * inputs**0.25
    if adapter.kind == "dora":
        tensors["lora_magnitude_vector"] = _nudged(random, np.linalg.norm(weight.read() + scale * b @ a, axis=1))
    return tensors


def _nudged(random: np.random.RandomState, values: Array) -> Any:
    return values * random.normal(1, OTHER_STRENGTH, values.shape)


def write_adapter(adapter: Synthetic, model: Path, folder: Path) -> None:
    """Kinds with one seed share their weights, so an engine that ignores a feature scores like `plain`."""
    weights = {
        key.removesuffix(".weight"): tensor
        for key, tensor in tensors_in(model.glob("*.safetensors")).items()
        if key.endswith(".weight") and tensor.plain
    }
    modules = [module for module in weights if _kind(module) in TARGETS.get(adapter.kind, PROJECTIONS)]
    needed = {"embeddings": "embed_tokens", "modules_to_save": SAVED_MODULE}.get(adapter.kind)
    if not any(_kind(module) in PROJECTIONS for module in modules):
        raise ValueError("it has no unquantised safetensors weights for layers named like q_proj or down_proj")
    if needed and needed not in map(_kind, weights):
        raise ValueError(f"it has no module named {needed}")
    # peft 0.4.0 knows all of these keys, so every release opens `plain`.
    config: dict[str, Any] = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "inference_mode": True,
        "r": RANK,
        "lora_alpha": ALPHA,
        "lora_dropout": 0.0,
        "bias": "none",
        "target_modules": sorted(set(map(_kind, modules))),
        **(FEATURES[adapter.kind].synthetic or {} if adapter.kind in FEATURES else {}),
    }
    if adapter.kind == "high_rank":
        config |= {"r": 16 * RANK, "lora_alpha": 16 * ALPHA}
    if adapter.kind == "some_layers":
        modules = [module for module in modules if _layer(module) % 2 == 0]
        config["layers_to_transform"] = sorted(set(map(_layer, modules)))
    tensors = {
        f"{module}.{part}": values
        for module in modules
        for part, values in _update(adapter, config, module, weights[module]).items()
    }
    for module in weights:
        if _kind(module) in config.get("modules_to_save", ()):
            tensors[f"{module}.weight"] = _nudged(_random(adapter.seed, module), weights[module].read())
    folder.mkdir()
    (folder / "adapter_config.json").write_text(json.dumps(config, indent=2), "utf-8")
    save_file(
        {f"base_model.model.{key}": values.astype(np.float32) for key, values in tensors.items()},
        folder / "adapter_model.safetensors",
        metadata={"format": "pt"},
    )
