"""Each fault in an adapter's files is named, and a sound adapter has none."""

import json

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

from lora_parity.models.inspection import inspect

MODULE = "base_model.model.model.layers.0.q_proj"
A, B = np.ones((2, 6), np.float32), np.ones((4, 2), np.float32)


@pytest.fixture
def problems_of(tmp_path):
    """Gives a function that writes an adapter on one module of a model, and returns the problems found in it."""

    def call(a=A, b=B, module=MODULE, content=None, name="adapter_model.safetensors", weights=None, **config):
        save_file(weights or {"model.layers.0.q_proj.weight": np.ones((4, 6))}, tmp_path / "model.safetensors")
        adapter = tmp_path / "adapter"
        adapter.mkdir()
        (adapter / "adapter_config.json").write_text(json.dumps({"r": 2} | config))
        save_file({f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b}, adapter / name)
        if content is not None:
            (adapter / name).write_bytes(content)
        return inspect(adapter, tmp_path)["problems"]

    return call


@pytest.mark.parametrize(
    ("given", "kind", "words"),
    [
        ({"content": b""}, "adapter_empty", "holds no weights"),
        ({"content": b"", "name": "adapter_model.bin"}, "adapter_empty", "holds no weights"),
        ({"content": b"\x02\0\0\0\0\0\0\0{}"}, "adapter_empty", "holds no weights"),
        ({"a": A[:0, 0], "b": B[:0, 0]}, "adapter_empty", "ZeRO-3"),
        ({"content": b"version 1\noid sha256:00"}, "adapter_empty", "LFS pointer"),
        ({"b": 0 * B}, "adapter_zero", "every lora_B"),
        ({"a": (A * np.nan).astype(ml_dtypes.bfloat16)}, "adapter_nan", "lora_A"),
        ({"module": MODULE.replace("model.layers", "_orig_mod.model.layers")}, "adapter_keys", "_orig_mod.model`"),
        (
            {"module": MODULE.replace("layers", "language_model.layers")},
            "adapter_keys",
            "start with `base_model.model.model.language_model.layers`, where the model needs "
            "`base_model.model.model.layers`",
        ),
        (
            {"module": MODULE.removeprefix("base_model.model.")},
            "adapter_keys",
            "start with `model`, where the model needs `base_model.model.model`",
        ),
        ({"lora_alpha": 0}, "adapter_zero", "lora_alpha is 0"),
        ({"module": MODULE.replace("0", "31")}, "adapter_keys", "2 of the adapter's 2"),
        ({"a": np.ones((2, 7), np.float32)}, "adapter_shapes", "is [2, 7], for a layer of [4, 6]"),
        ({"r": 8}, "adapter_shapes", "r=8"),
        ({"r": "2"}, "adapter_shapes", 'r="2", which is text and not a number'),
        ({"content": b"no pickle", "name": "adapter_model.bin"}, "adapter_empty", "no file that torch.save wrote"),
        ({"name": "adapters.safetensors"}, "other_layout", "rename that file to adapter_model.safetensors"),
    ],
)
def test_each_problem_is_named(problems_of, given, kind, words):
    (problem,) = problems_of(**given)
    assert problem["kind"] == kind
    assert words in problem["text"] + problem["advice"]


@pytest.mark.parametrize(
    "given",
    [
        {},
        {"r": 8, "rank_pattern": {"q_proj": 2}},
        {"rank_pattern": "nonsense"},
        {"module": MODULE.replace("0", "1"), "layer_replication": [[0, 1], [0, 1]]},
        {"module": "base_model.model.lm_head"},
        {"weights": {"model.layers.0.q_proj.qweight": np.ones((6, 1), np.int32)}},
        {"weights": {"model.layers.0.q_proj.weight": np.ones((12, 1), np.uint8)}},
        {"module": "base_model.model.transformer.h.0.c_attn", "weights": {"h.0.c_attn.weight": np.ones((6, 4))}},
    ],
)
def test_a_sound_adapter_has_none(problems_of, given):
    assert problems_of(**given) == []
