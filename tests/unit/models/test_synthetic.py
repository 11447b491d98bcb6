"""Synthetic adapters fit models whose modules are not named like Llama's."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from lora_parity.models.inspection import inspect
from lora_parity.models.synthetic import write_adapter
from lora_parity.spec.load import Synthetic

GPT2 = {"model_type": "gpt2"}, {"h.0.attn.c_attn": (8, 24), "h.0.ln_2": (8,), "wte": (50, 8), "wpe": (9, 8)}
WRAPPER = (
    {"vision_config": {}},
    {"language_model.model.layers.0.self_attn.q_proj": (6, 8), "vision_tower.layers.0.q_proj": (4, 4)},
)
EXPERTS = {f"model.layers.0.block_sparse_moe.experts.{expert}.w1": (5, 8) for expert in range(2)}
MIXTRAL = (
    {"hidden_size": 8, "num_hidden_layers": 1},
    EXPERTS
    | {
        "model.layers.0.block_sparse_moe.gate": (2, 8),
        "model.layers.0.q_proj": (6, 8),
        "model.layers.1.q_proj": (6, 8),
    },
)


def make_adapter(folder, model, kind):
    """Writes the model and an adapter for it. Returns the shape of B for each module, and the inspection."""
    config, shapes = model
    (folder / "config.json").write_text(json.dumps(config))
    save_file({f"{name}.weight": np.ones(shape) for name, shape in shapes.items()}, folder / "model.safetensors")
    write_adapter(Synthetic(kind, 0), folder, folder / "adapter")
    tensors = load_file(folder / "adapter/adapter_model.safetensors")
    shapes_of_b = {}
    for key, values in tensors.items():
        if "_B" in key:
            module = key.removeprefix("base_model.model.").partition(".lora_")[0]
            shapes_of_b[module] = values.shape
    return shapes_of_b, inspect(folder / "adapter", folder, None)


@pytest.mark.parametrize(
    ("model", "kind", "expected"),
    [
        (GPT2, "dora", {"transformer.h.0.attn.c_attn": (24, 8)}),
        (GPT2, "rank_pattern", {"transformer.h.0.attn.c_attn": (24, 2)}),
        (GPT2, "modules_to_save", {"transformer.h.0.attn.c_attn": (24, 8)}),
        (GPT2, "embeddings", {"transformer.h.0.attn.c_attn": (24, 8), "transformer.wte": (8, 8)}),
        (GPT2, "lm_head", {"transformer.h.0.attn.c_attn": (24, 8), "lm_head": (50, 8)}),
        (WRAPPER, "plain", {"model.language_model.layers.0.self_attn.q_proj": (6, 8)}),
        (MIXTRAL, "plain", {"model.layers.0.q_proj": (6, 8)}),
        (MIXTRAL, "experts", dict.fromkeys(EXPERTS, (5, 8))),
        (
            MIXTRAL,
            "fused_experts",
            {
                "model.layers.0.q_proj": (6, 8),
                "model.layers.0.mlp.experts.base_layer": (10, 16),
                "model.layers.0.mlp.experts": (8, 16),
            },
        ),
    ],
)
def test_it_is_on_the_models_own_modules_as_they_are_loaded(tmp_path, model, kind, expected):
    shapes, inspected = make_adapter(tmp_path, model, kind)
    assert (shapes, inspected["problems"]) == (expected, [])


def test_a_dense_model_gets_no_adapter_for_experts(tmp_path):
    with pytest.raises(ValueError, match="no unquantised experts"):
        make_adapter(tmp_path, GPT2, "experts")
