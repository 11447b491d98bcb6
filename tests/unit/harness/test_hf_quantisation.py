"""The arguments with which transformers is told to use bitsandbytes. tests/integration runs the real one."""

import json
import sys
from types import SimpleNamespace

import pytest

from lora_parity_harness.engines.base import Refusal
from lora_parity_harness.engines.hf_arguments import arguments
from lora_parity_harness.engines.hf_quantisation import compute_in_dtype, model_options
from lora_parity_harness.protocol import Setup

NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
STORED = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
SINGLE = {"bnb_4bit_use_double_quant": False}


@pytest.fixture
def setup_for(tmp_path, monkeypatch):
    torch = SimpleNamespace(float16="half", cuda=SimpleNamespace(device_count=lambda: 1))
    monkeypatch.setitem(sys.modules, "transformers", SimpleNamespace(BitsAndBytesConfig=dict))
    monkeypatch.setitem(sys.modules, "torch", torch)
    monkeypatch.setattr("importlib.metadata.version", lambda _: "5.0.0")

    def make(method, *, stored=None, device="cpu", dtype="auto", options=None):
        (tmp_path / "config.json").write_text(json.dumps({"quantization_config": stored} if stored else {}))
        settings = {"quantization": method} if method else {}
        return Setup("hf", str(tmp_path), "", device, dtype, 8, "", settings=settings, options=options or {})

    return make


@pytest.mark.parametrize(
    ("method", "options", "config"),
    [
        ("bitsandbytes", {}, NF4),
        ("nf4", {}, NF4),
        ("nf4", SINGLE, NF4 | SINGLE),
        ("fp4", {}, NF4 | {"bnb_4bit_quant_type": "fp4"}),
        ("int8", {}, {"load_in_8bit": True}),
    ],
)
def test_each_method_gets_its_config_and_stays_on_the_cpu(setup_for, method, options, config):
    keywords = arguments(setup_for(method, options=options))
    assert (keywords["quantization_config"], keywords["device_map"]) == (config, {"": "cpu"})
    assert model_options(options | {"revision": "main"}) == {"revision": "main"}


def test_on_a_gpu_it_computes_in_the_runs_dtype_and_is_placed_as_it_loads(setup_for):
    keywords = arguments(setup_for("nf4", device="cuda", dtype="float16"))
    assert (keywords["quantization_config"]["bnb_4bit_compute_dtype"], keywords["device_map"]) == ("half", "auto")


@pytest.mark.parametrize("method", ["bitsandbytes", "nf4"])
def test_a_stored_checkpoint_keeps_its_own_config(setup_for, method):
    keywords = arguments(setup_for(method, stored=STORED, device="cuda"))
    assert ("quantization_config" in keywords, keywords["device_map"]) == (False, "auto")


@pytest.mark.parametrize(
    ("method", "keys", "message"),
    [
        ("fp4", {"stored": STORED}, "is quantised with bitsandbytes, to nf4"),
        ("nf4", {"stored": STORED, "options": SINGLE}, "would have no effect"),
        (None, {"options": SINGLE}, "would have no effect"),
        (None, {"stored": STORED}, "give this entry `settings"),
        ("q8_0", {}, "the checkpoint is not quantised"),
    ],
)
def test_what_cant_be_done_is_refused(setup_for, method, keys, message):
    with pytest.raises(Refusal, match=message):
        arguments(setup_for(method, **keys))


def test_a_release_without_kernels_for_the_cpu_is_refused_there(setup_for, monkeypatch):
    monkeypatch.setattr("importlib.metadata.version", lambda name: "0.45.0" if name == "bitsandbytes" else "5.0.0")
    assert "quantization_config" in arguments(setup_for("nf4", device="cuda"))
    with pytest.raises(Refusal, match="on the CPU needs bitsandbytes"):
        arguments(setup_for("nf4"))


def test_no_layer_computes_more_coarsely_than_the_run_says(setup_for):
    weight = SimpleNamespace(quant_state=SimpleNamespace(dtype="bfloat16"))
    layer = SimpleNamespace(weight=weight, compute_dtype="bfloat16", support_avx512bf16_for_cpu=True)
    compute_in_dtype(SimpleNamespace(dtype="float32", named_modules=lambda: [("up", layer)]), setup_for("nf4"))
    assert (layer.compute_dtype, weight.quant_state.dtype, layer.support_avx512bf16_for_cpu) == (
        "float32",
        "float32",
        False,
    )
