"""Miniatures of full-size models, of which only a config and a tokenizer are here."""

import json
import shutil

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import save_file

import awkward
from integration.tool import ON_THE_CPU, SPECS

#: Qwen3-32B's sizes, and each projection's outputs and inputs there.
CONFIG = {"model_type": "qwen3", "architectures": ["Qwen3ForCausalLM"], "torch_dtype": "bfloat16", "rope_theta": 1e6}
CONFIG |= {"hidden_size": 5120, "intermediate_size": 25600, "num_hidden_layers": 64, "vocab_size": 151936}
CONFIG |= {"num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 128, "bos_token_id": 1, "eos_token_id": 2}
SIZES = {"q_proj": (8192, 5120), "k_proj": (1024, 5120), "v_proj": (1024, 5120), "o_proj": (5120, 8192)}
ADAPTERS = {
    "healthy": {},
    "rslora": {"use_rslora": True},
    "late": {"alpha_pattern": {"layers.9.self_attn.v_proj": 256}},
}


def verdicts(cells):
    return [(cell["status"], (cell["cause"] or {}).get("code")) for cell in cells]


@pytest.fixture(scope="module")
def large_model(tmp_path_factory):
    """The folder of a model without weights. Its full-size adapters are in `adapters` beside it."""
    folder = tmp_path_factory.mktemp("large")
    shutil.copytree(SPECS / "embedded/model", folder / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    (folder / "model/config.json").write_text(json.dumps(CONFIG))
    tensors = {
        f"base_model.model.model.layers.{layer}.self_attn.{name}.lora_{part}.weight": np.ones(shape, np.float16)
        for layer in range(64)
        for name, (outputs, inputs) in SIZES.items()
        for part, shape in (("A", (8, inputs)), ("B", (outputs, 8)))
    }
    plain = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": 8, "lora_alpha": 16, "target_modules": list(SIZES)}
    for name, config in ADAPTERS.items():
        (adapter := folder / "adapters" / name).mkdir(parents=True)
        (adapter / "adapter_config.json").write_text(json.dumps(plain | config))
        save_file(tensors, adapter / "adapter_model.safetensors")
    return folder / "model"


@pytest.fixture(scope="module")
def large(job, large_model):
    spec = awkward.write_spec(large_model, ADAPTERS, awkward.ENGINES.values(), checks=["base", "adapter"])
    return job("run", spec, "--miniature")


def test_a_32b_models_adapters_get_their_verdicts(large):
    assert verdicts(large["cells"]) == [("agree", None)] * 7 + [("differs", "scaling_ignored")] * 2
    assert large["subject"]["miniature"]["shrunk"]["num_hidden_layers"] == [64, 10]
    assert "This is a miniature: a small Qwen3ForCausalLM" in large["markdown"]


@pytest.fixture
def repro(large, tool, tmp_path):
    tool.call("repro", large["out"], large["cells"][-2]["id"], "--out", tmp_path / "repro")
    return tmp_path / "repro"


def test_its_repro_is_small_and_states_the_architecture_and_the_adapters_config(repro):
    assert sum(file.stat().st_size for file in repro.rglob("*")) < 1e6
    assert list(repro.rglob("*.safetensors")) == []
    assert all(words in (repro / "BUG.md").read_text() for words in ("Qwen3ForCausalLM", "use_rslora: true"))


@pytest.mark.extra
def test_its_repro_shows_the_fault(tool, repro):
    assert tool.run_repro(repro) == (1, "The fault shows.")


def test_the_full_size_adapter_is_rewritten_and_proved_on_the_miniature(tool, large_model, tmp_path):
    spec = awkward.write_spec(large_model, ["rslora"], [], checks=["base", "adapter"])
    repair = tool.json("fix", spec, "--out=new", *ON_THE_CPU, cwd=tmp_path)
    assert (repair["proved"], repair["miniature"]) == (True, True)
    assert "rslora" in [change["kind"] for change in repair["changes"]]
    with safe_open(tmp_path / "new/adapter_model.safetensors", "np") as tensors:
        assert tensors.get_slice("base_model.model.model.layers.63.self_attn.q_proj.lora_B.weight").get_shape() == [
            8192,
            8,
        ]


@pytest.mark.extra
def test_a_hybrid_wrapper_runs_and_drops_an_adapter_of_its_text_class(job, with_peft, tmp_path):
    with_peft(awkward.MAKER.with_name("family_configs.py"), tmp_path, "qwen3.5")
    model, vllm = tmp_path / "qwen3.5/qwen3.5", awkward.ENGINES["vllm"]
    found = job("run", awkward.write_spec(model, ["qkv_without_z", "text_class"], [vllm], miniature=True))
    assert [cell["status"] for cell in found["cells"]] == ["agree", "agree", "agree", "differs"]
    assert found["cells"][-1]["cause"]["fields"]["sides"] == ["candidate"]


@pytest.fixture
def searched(large_model):
    """vLLM ignores the adapter's alpha_pattern up to 0.31.0."""
    return awkward.write_spec(large_model, ["late"], [{"engine": "vllm"}], checks=["base", "adapter"])


@pytest.mark.extra
def test_bisect_finds_a_fix_on_the_miniature(job, searched):
    search = job("bisect", searched, "--miniature", "--package=vllm", "--good=0.32.0", "--bad=0.31.0")
    assert search["steps"] == [("vllm", "0.31.0", "0.32.0", "fixes", "adapter", "late", True)]
    assert (search["causes"], search["subject"]["miniature"]["architecture"]) == (
        ["adapter_scaled"],
        "Qwen3ForCausalLM",
    )
    assert "--miniature" in search["boundaries"][0]["command"]


@pytest.mark.extra
def test_isolate_finds_the_culprit_on_the_miniature(job, searched, tmp_path):
    (tmp_path / "good.txt").write_text("vllm==0.32.0\n")
    (tmp_path / "bad.txt").write_text("vllm==0.31.0\n")
    search = job("isolate", searched, "--miniature", "--good", tmp_path / "good.txt", "--bad", tmp_path / "bad.txt")
    assert search["culprits"] == [{"package": "vllm", "from": "0.32.0", "to": "0.31.0"}]


@pytest.mark.extra
def test_a_miniature_runs_in_docker(job, large_model):
    spec = awkward.write_spec(
        large_model, ["healthy", "rslora"], [awkward.ENGINES["sglang"]], checks=["base", "adapter"]
    )
    cells = job("run", spec, "--miniature", runtime="docker")["cells"]
    assert verdicts(cells) == [("agree", None)] * 3 + [("differs", "scaling_ignored")]
    assert {cell["settings"]["runtime"] for cell in cells} == {"docker"}
