"""Adapters with seeded random weights, each of which exercises one LoRA feature."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from lora_parity.spec.load import Synthetic

RANK = 8
ALPHA = 16
#: Enough to move logprobs far beyond float16's noise, without turning the output into noise.
SPREAD = 0.02
PROJECTIONS = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj", "qkv_proj", "gate_up_proj")
#: `plain` has only keys that peft 0.4.0 knows, so every release opens it.
FEATURES: dict[str, dict[str, Any]] = {
    "plain": {},
    "rslora": {"use_rslora": True},
    "alpha_pattern": {"alpha_pattern": {"v_proj": 4 * ALPHA, "down_proj": 3 * ALPHA}},
}


def projection_shapes(model: Path) -> dict[str, list[int]]:
    shapes = {}
    for file in sorted(model.glob("*.safetensors")):
        try:
            with safe_open(file, framework="numpy") as weights:
                for key in weights.keys():  # noqa: SIM118 - it is not a dict
                    module, _, part = key.rpartition(".")
                    if part == "weight" and module.rpartition(".")[2] in PROJECTIONS:
                        shapes[module] = weights.get_slice(key).get_shape()
        except SafetensorError as error:
            raise ValueError(f"{file.name} can't be read ({error})") from error
    if not shapes:
        raise ValueError("it has no safetensors weights for layers named like q_proj or down_proj")
    return shapes


def write_adapter(adapter: Synthetic, model: Path, folder: Path) -> None:
    """Adapters with one seed share their weights, so an engine that ignores a feature scores like `plain`."""
    # RandomState, unlike Generator, promises the same numbers in every NumPy release.
    random = np.random.RandomState(adapter.seed)
    shapes = projection_shapes(model)
    tensors = {}
    for module, (outputs, inputs) in sorted(shapes.items()):
        name = f"base_model.model.{module}"
        tensors[f"{name}.lora_A.weight"] = (random.uniform(-1, 1, (RANK, inputs)) / inputs**0.5).astype(np.float32)
        tensors[f"{name}.lora_B.weight"] = random.normal(0, SPREAD, (outputs, RANK)).astype(np.float32)
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "inference_mode": True,
        "r": RANK,
        "lora_alpha": ALPHA,
        "lora_dropout": 0.0,
        "bias": "none",
        "target_modules": sorted({module.rpartition(".")[2] for module in shapes}),
        **FEATURES[adapter.kind],
    }
    folder.mkdir()
    (folder / "adapter_config.json").write_text(json.dumps(config, indent=2), "utf-8")
    save_file(tensors, folder / "adapter_model.safetensors", metadata={"format": "pt"})
