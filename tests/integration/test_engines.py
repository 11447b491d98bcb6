"""Faults in public releases, each of which the tool must find from its own measurements."""

import pytest

from support import adapters

MODEL = "model: HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="module")
def awkward(tmp_path_factory):
    """A spec with adapters that are refused, idle or misread, and with an entry whose pins clash."""
    folder = tmp_path_factory.mktemp("awkward")
    adapters.saved_after_compile(folder / "compiled")
    adapters.with_dora(folder / "dora")
    (folder / "cases.jsonl").write_text(
        '{"prompt": "The parcel is late and I am upset."}\n{"messages": [{"role": "user", "content": "Hello"}]}\n'
    )
    (folder / "spec.yaml").write_text(f"""
{MODEL}
adapters: {{dora: ./dora, compiled: ./compiled, plain: {{synthetic: plain}}, rslora: {{synthetic: rslora}}}}
cases: cases.jsonl
generation: {{max_new_tokens: 2}}
checks: [tokens, base, adapter, greedy, text]
stress: none
reference: {{engine: hf, packages: {{torch: 2.13.0, transformers: 5.19.0, peft: 0.22.0}}}}
matrix:
  - {{engine: [vllm, sglang], packages: {{vllm: 0.31.0, sglang: 0.5.20}}}}
  - {{engine: vllm, packages: {{vllm: 0.31.0}}}}
  - {{engine: sglang, packages: {{sglang: 0.5.20}}}}
""")
    return folder / "spec.yaml"


@pytest.fixture(scope="module")
def in_docker(job, awkward):
    return job("run", awkward, runtime="docker")


def test_idle_and_refused_adapters_and_clashing_pins_in_docker(in_docker):
    found = in_docker["cells"]
    reference, clashing, vllm, sglang = found[:4], found[4:12], found[12:16], found[16:]
    assert [cell["status"] for cell in reference] == ["agree", "differs", "agree", "agree"]
    assert [cell["status"] for cell in vllm] == ["unsupported", "differs", "agree", "agree"]
    assert [cell["status"] for cell in sglang] == ["unsupported", "differs", "agree", "differs"]
    assert all(cell["status"] == "unresolvable" and "depends on" in cell["reason"] for cell in clashing)
    assert all("dora" in engine[0]["reason"].lower() for engine in (vllm, sglang))
    assert all("no effect" in engine[1]["reason"] for engine in (reference, vllm))
    assert [cell["cause"]["kind"] for cell in sglang[:2] + vllm[:2]] == ["feature_refused", "adapter_keys"] * 2
    assert "ignores rsLoRA (use_rslora), and so scales the adapter by about 0.35" in sglang[3]["cause"]["text"]


def test_the_three_engines_images_share_one_torch_layer(in_docker, client):
    layers = {image.tags[0]: image.attrs["RootFS"]["Layers"] for image in client.images.list("lora-parity")}
    whole = [chain for tag, chain in layers.items() if ":rest-" in tag]
    users = [sum(chain[: len(torch)] == torch for chain in whole) for tag, torch in layers.items() if ":torch-" in tag]
    assert max(users) >= len({cell["lock"] for cell in in_docker["cells"] if cell["lock"]}) == 3


def test_a_rerun_starts_no_engine(in_docker, job, awkward):
    again = job("run", awkward, runtime="docker")
    assert (again["runs"], again["cells"]) == ({"executed": 0, "cached": 3}, in_docker["cells"])


@pytest.fixture(scope="module")
def default(job, specs):
    return job("run", specs / "default.yaml")


def test_the_default_spec_finds_who_ignores_alpha_pattern(default):
    matrix = default
    assert {
        (cell["label"], cell["adapter"]): cell["failed_checks"][:1] or cell["status"] for cell in matrix["cells"]
    } == {
        ("transformers 5.19.0", "ticket-router"): "agree",
        ("transformers 5.19.0", "alpha-pattern"): "agree",
        ("vllm 0.31.0", "ticket-router"): "agree",
        ("vllm 0.31.0", "alpha-pattern"): ["adapter"],
        ("vllm 0.32.0", "ticket-router"): "agree",
        ("vllm 0.32.0", "alpha-pattern"): "agree",
        ("sglang 0.5.20", "ticket-router"): "agree",
        ("sglang 0.5.20", "alpha-pattern"): ["adapter"],
    }
    assert matrix["steps"] == [("vllm", "0.31.0", "0.32.0", "fixes", "adapter", "alpha-pattern", True)]
    assert "vllm 0.31.0 → 0.32.0 fixes `adapter` for adapter alpha-pattern" in matrix["markdown"]
    assert all("ignores alpha_pattern" in cell["cause"]["text"] for cell in matrix["cells"] if cell["failed_checks"])


def test_every_engine_is_consistent_in_every_way_of_batching_that_it_has(default):
    batches = {cell["engine"]: cell["checks"]["batch"] for cell in default["cells"]}
    assert all(cell["checks"]["batch"]["status"] == "agree" for cell in default["cells"])
    assert {engine: len(batch["ways"]) for engine, batch in batches.items()} == {"hf": 2, "vllm": 6, "sglang": 5}


def test_a_stress_case_shows_the_tokenizer_fault_that_the_tickets_hide(default):
    for cell in default["cells"]:
        assert cell["checks"]["tokens"]["unlike_tokenizer_file"] == []
        assert ("space-before-digits", "tokenizer") in [(risk["case"], risk["cause"]["kind"]) for risk in cell["risks"]]


def test_bfloat16_is_noise_when_asked_for_and_a_fault_by_default_and_right_padding_is_one(job, specs):
    (specs / "half.yaml").write_text(f"""
{MODEL}
cases: ticket-router/cases.jsonl
generation: {{max_new_tokens: 2}}
checks: [base, batch]
stress: none
reference: {{engine: hf, packages: &stack {{torch: 2.13.0, transformers: 5.19.0, peft: 0.22.0}}}}
matrix:
  - {{engine: hf, packages: *stack, dtype: bfloat16, options: {{hf: {{padding_side: right}}}}}}
  - {{engine: hf, packages: *stack, dtype: auto}}
""")
    _, asked, by_default = job("run", specs / "half.yaml")["cells"]
    assert (asked["checks"]["base"]["status"], asked["checks"]["base"]["tolerance"]["source"]) == ("agree", "measured")
    assert (asked["failed_checks"], asked["cause"]["kind"]) == (["batch"], "right_padding")
    assert (by_default["failed_checks"], by_default["cause"]["kind"]) == (["base"], "dtype")


def test_old_transformers_releases_change_rope_and_beam_search(job, specs):
    matrix = job("run", specs / "transformers-history.yaml")
    assert matrix["causes"] == ["position", "beam_scoring"]
    assert matrix["steps"] == [
        ("transformers", "4.32.1", "4.33.0", "fixes", "base", "ticket-router", True),
        ("transformers", "4.35.2", "4.36.0", "breaks", "generation", "ticket-router", True),
    ]


def test_vllms_beams_side_with_the_older_transformers(job, specs):
    matrix = job("run", specs / "vllm-beam-search.yaml")
    assert [(cell["status"], cell["failed_checks"]) for cell in matrix["cells"]] == [
        ("agree", []),
        ("agree", []),
        ("differs", ["generation"]),
    ]
    assert matrix["cells"][2]["checks"]["generation"]["differing"] == ["ticket-11", "ticket-12"]
    assert matrix["cells"][2]["cause"]["kind"] == "beam_scoring"
