"""`fix` and merged checkpoints, with adapters and exports that peft itself saved, in the real engines."""

import json

import pytest

import awkward
from integration.tool import ON_THE_CPU, SPECS
from support import adapters

EXPORTS = {
    "right": ("agree", None),
    "never": ("differs", "merge_missing"),
    "twice": ("differs", "merge_twice"),
    "scaled": ("differs", "merge_scaled"),
    "rounded": ("differs", "merge_rounded"),
    "no_template": ("unsupported", "merge_template"),
    "no_stop": ("differs", "merge_stop_token"),
    "no_head": ("differs", "merge_head_lost"),
}
BOTH = list(awkward.ENGINES.values())


@pytest.fixture
def fix(tool, tmp_path):
    def call(spec, *arguments):
        found = tool.json("fix", spec, "--out=new", *ON_THE_CPU, *arguments, cwd=tmp_path)
        assert (found["proved"], found["left"]) == (True, [])
        return found | {"kinds": [change["kind"] for change in found["changes"] if change["kind"] != "config_keys"]}

    return call


def extra(*values):
    return pytest.param(*values, marks=pytest.mark.extra)


@pytest.mark.parametrize(
    ("adapter", "kinds"),
    [
        ("patterns", ["rslora", "alpha_pattern", "rank_pattern"]),
        extra("pissa", ["pissa"]),
        extra("olora", ["olora"]),
        extra("excluded_v", ["partners"]),
        extra("pattern_of_targets", ["targets"]),
        extra("no_prefix", ["keys"]),
    ],
)
def test_a_rewrite_is_proved_in_every_engine(fix, made, adapter, kinds):
    found = fix(awkward.write_spec(made / "llama/model", [adapter], BOTH))
    assert (found["kinds"], len(found["cells"])) == (kinds, 4)
    assert found["keys_mended_in_reference"] == (adapter == "no_prefix")


def test_a_merge_of_dora_is_proved_in_vllm_which_refuses_the_adapter(fix, made):
    repair = fix(awkward.write_spec(made / "llama/model", ["dora"], [awkward.ENGINES["vllm"]]), "--merge")
    assert (repair["kinds"], [cell["engine"] for cell in repair["cells"]]) == (["merge"], ["hf", "hf", "vllm-server"])
    assert repair["cells"][-1]["command"] == ["vllm", "serve", "new"]


@pytest.mark.extra
@pytest.mark.parametrize("adapter", ["embeddings", "saved_head", "saved_tied", "trained_tokens", "lora_bias"])
def test_a_merge_is_proved(fix, made, adapter):
    assert fix(awkward.write_spec(made / "llama/model", [adapter], []), "--merge")["kinds"] == ["merge"]


@pytest.mark.extra
def test_fused_experts_that_are_ignored_are_named_and_repaired(fix, job, made):
    engines = [BOTH[0], {"engine": "sglang", "packages": {"sglang": "1.0.1"}}]
    spec = awkward.write_spec(made / "moe/model", ["fused_experts"], engines, checks=["base", "adapter"])
    _, vllm, sglang = job("run", spec)["cells"]
    assert sglang["checks"]["adapter"]["modules"] == {
        "applied": ["q_proj", "v_proj"],
        "ignored": ["experts"],
        "wrong": [],
    }
    assert all(cell["cause"]["advice"].endswith("--out=fused_experts-fixed`") for cell in (vllm, sglang))
    assert fix(spec)["kinds"] == ["experts"]


@pytest.mark.extra
def test_an_adapter_of_a_model_without_weights_is_rewritten_and_proved_on_the_miniature(fix, job, with_peft, tmp_path):
    with_peft(awkward.MAKER.with_name("family_configs.py"), tmp_path, "qwen3.5")
    spec = awkward.write_spec(tmp_path / "qwen3.5/qwen3.5", ["text_class"], BOTH[:1], checks=["base", "adapter"])
    modules = job("run", spec, "--miniature")["cells"][1]["checks"]["adapter"]["modules"]
    assert (modules["applied"], modules["wrong"], "q_proj" in modules["ignored"]) == ([], [], True)
    found = fix(spec)
    assert (found["kinds"], found["miniature"], found["keys_mended_in_reference"]) == (["keys"], True, False)


@pytest.mark.parametrize("names", [["right", "twice"], extra(list(EXPORTS))], ids=len)
def test_a_right_merge_agrees_and_each_fault_gets_its_cause(job, with_peft, tmp_path, names):
    model = SPECS / "embedded/model"
    with_peft(adapters.__file__.replace("adapters.py", "exports.py"), model, adapters.SOURCE, tmp_path)
    cases = (SPECS / "ticket-router/four-cases.jsonl").read_text().rstrip()
    (tmp_path / "cases.jsonl").write_text(cases + '\n{"messages": [{"role": "user", "content": "Hello"}]}\n')
    entries = [{"engine": "hf", "packages": awkward.CURRENT, "adapters": {"a": {"merged": name}}} for name in names]
    more = {"model": str(model), "adapters": {"a": str(adapters.SOURCE)}, "cases": "cases.jsonl"}
    spec = awkward.write_spec(tmp_path / "spec", [], entries, generation={"max_new_tokens": 16})
    spec.write_text(json.dumps(json.loads(spec.read_text()) | more))
    assert awkward.outcomes(job("run", spec)["cells"])["a"][1:] == [EXPORTS[name] for name in names]


@pytest.mark.extra
def test_biases_in_the_mlp_are_proved_in_sglang_with_the_option_that_it_needs(fix, made):
    spec = awkward.write_spec(made / "llama/model", [], [awkward.ENGINES["sglang"]])
    spec.write_text(json.dumps(json.loads(spec.read_text()) | {"adapters": {"bias": {"synthetic": "bias"}}}))
    assert fix(spec, "--merge")["options"]["sglang"] == {"model_impl": "transformers"}
