"""What the spec's `settings` become in each engine. That each keyword exists is for test_contracts.py."""

import importlib
import json
import os
from types import SimpleNamespace

import pytest

from lora_parity.envs.quirks import quirks
from lora_parity_harness.cpu import shims
from lora_parity_harness.engines import sglang_arguments, vllm_arguments
from lora_parity_harness.engines.base import Refusal
from lora_parity_harness.protocol import Setup

DYNAMIC = {"rope_scaling": {"type": "dynamic", "factor": 2.0}}
ROPE = {"factor": 2.0, "rope_type": "dynamic"}


@pytest.fixture
def translated(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    (tmp_path / "config.json").write_text('{"rope_theta": 500.0}')

    def call(release, settings, **more):
        engine, version = release.split()
        monkeypatch.setattr("importlib.metadata.version", lambda name: version if name == engine else "4.48.0")
        setup = Setup(engine, str(tmp_path), str(tmp_path), "cuda", "float16", 1024, "", settings=settings, **more)
        return {"vllm": vllm_arguments, "sglang": sglang_arguments}[engine].arguments(setup) | os.environ

    return call


@pytest.mark.parametrize(
    ("release", "settings", "expected"),
    [
        ("vllm 0.12.0", {"attention": "flashinfer"}, {"VLLM_ATTENTION_BACKEND": "FLASHINFER"}),
        ("vllm 0.10.2", {"attention": "triton"}, {"VLLM_ATTENTION_BACKEND": "TRITON_ATTN_VLLM_V1"}),
        ("vllm 0.11.0", {"attention": "triton"}, {"VLLM_ATTENTION_BACKEND": "TRITON_ATTN"}),
        ("vllm 0.13.0", {"attention": "FLEX_ATTENTION"}, {"attention_backend": "FLEX_ATTENTION"}),
        ("vllm 0.5.0", DYNAMIC, {"rope_scaling": ROPE | {"type": "dynamic"}}),
        ("vllm 0.8.0", DYNAMIC, {"hf_overrides": {"rope_scaling": ROPE}}),
        ("vllm 0.31.0", DYNAMIC, {"hf_overrides": {"rope_parameters": ROPE | {"rope_theta": 500.0}}}),
        (
            "vllm 0.8.0",
            {"rope_scaling": "none", "sliding_window": 9},
            {"hf_overrides": {"rope_scaling": None, "sliding_window": 9}},
        ),
        (
            "vllm 0.8.0",
            {"sliding_window": False, "eager": False},
            {"disable_sliding_window": True, "enforce_eager": False},
        ),
        ("vllm 0.8.0", {"tensor_parallel": 2, "merged": False}, {"tensor_parallel_size": 2}),
        (
            "sglang 0.4.0",
            {"prefix_caching": False, "eager": True},
            {"disable_radix_cache": True, "disable_cuda_graph": True},
        ),
        ("sglang 0.5.2", {"attention": "flash_attention"}, {"attention_backend": "fa3"}),
        ("sglang 0.5.2", DYNAMIC, {"json_model_override_args": json.dumps({"rope_scaling": ROPE})}),
    ],
)
def test_settings_are_translated_for_the_release(translated, release, settings, expected):
    found = translated(release, settings)
    assert {name: found.get(name) for name in expected} == expected


@pytest.mark.parametrize(
    ("release", "settings", "reason"),
    [
        ("vllm 0.31.0", {"merged": True}, "vLLM has no equivalent of merged: True"),
        ("vllm 0.31.0", {"attention": "eager"}, "vLLM has no eager attention"),
        ("vllm 0.8.1", {"attention": "triton"}, "vLLM has no triton attention"),
        ("vllm 0.12.0", {"attention": "xformers"}, "vLLM has no xformers attention"),
        ("vllm 0.8.0", {"attention": "sdpa"}, "vLLM has no sdpa attention"),
        ("vllm 0.4.2", DYNAMIC, "RoPE scaling needs vllm 0.4.3 or later"),
        ("sglang 0.5.2", {"quantization": "fp4"}, "give it `bitsandbytes`"),
        ("sglang 0.5.2", {"quantization": "awq"}, "the checkpoint is not quantised"),
    ],
)
def test_a_setting_that_cannot_be_had_is_refused_and_not_dropped(translated, release, settings, reason):
    with pytest.raises(Refusal, match=reason):
        translated(release, settings)


def test_vllm_keeps_its_own_length_for_longrope_and_takes_only_free_memory(translated, tmp_path):
    assert translated("vllm 0.31.0", {})["max_model_len"] == 1024
    config = {"rope_scaling": {"type": "longrope"}, "original_max_position_embeddings": 4096}
    (tmp_path / "config.json").write_text(json.dumps(config))
    found = translated("vllm 0.31.0", {}, free_share=0.8)
    assert ("max_model_len" in found, found["gpu_memory_utilization"]) == (False, 0.72)


def test_old_vllm_is_given_the_loopback_address(monkeypatch):
    modules = {name: SimpleNamespace(get_ip=None) for name in ("vllm.utils", "vllm.engine.llm_engine")}
    monkeypatch.setattr(importlib, "import_module", modules.get)
    shims.apply([shim for rule in quirks().applying({"vllm": "0.3.2"}, "cuda") for shim in rule.shims], None)
    assert [module.get_ip() for module in modules.values()] == ["127.0.0.1"] * 2
