"""Faults in public releases, each of which the tool must find from its own measurements."""

import json

import pytest

from awkward import write_spec
from integration.tool import SPECS
from support import adapters

MODEL = "model: ./embedded/model"


@pytest.fixture(scope="module")
def awkward(specs):
    """A spec with adapters that are refused, idle or misread, and with an entry whose pins clash.

    Its first prompt has the vocabulary's last id, which SGLang reports as 0.
    """
    (specs / "awkward.jsonl").write_text(
        '{"prompt": "I never got the reset email."}\n{"messages": [{"role": "user", "content": "Hello"}]}\n'
    )
    (specs / "awkward.yaml").write_text(f"""
{MODEL}
adapters: {{dora: ./dora, compiled: ./compiled, plain: {{synthetic: plain}}, rslora: {{synthetic: rslora}}}}
cases: awkward.jsonl
generation: {{max_new_tokens: 2}}
stress: none
reference: {{engine: hf, packages: {{torch: 2.13.0, transformers: 5.19.0, peft: 0.22.0}}}}
matrix:
  - {{engine: [vllm, sglang], packages: {{vllm: 0.31.0, sglang: 0.5.20}}}}
  - {{engine: sglang, packages: {{sglang: 0.5.20}}}}
""")
    return specs / "awkward.yaml"


@pytest.fixture(scope="module")
def in_docker(job, awkward):
    return job("run", awkward, runtime="docker")


def test_idle_and_refused_adapters_and_clashing_pins_in_docker(in_docker):
    found = in_docker["cells"]
    reference, clashing, sglang = found[:4], found[4:12], found[12:]
    assert [cell["status"] for cell in reference] == ["agree", "differs", "agree", "agree"]
    assert [cell["status"] for cell in sglang] == ["unsupported", "differs", "agree", "differs"]
    assert all(cell["status"] == "unresolvable" and "depends on" in cell["reason"] for cell in clashing)
    assert "dora" in sglang[0]["reason"].lower() and "no effect" in reference[1]["reason"]
    assert [cell["cause"]["kind"] for cell in sglang[:2]] == ["feature_refused", "adapter_keys"]
    assert "ignores rsLoRA (use_rslora), and so scales the adapter by about 0.35" in sglang[3]["cause"]["text"]
    assert [len(cell["checks"]["batch"]["ways"]) for cell in (reference[2], sglang[2])] == [2, 7]


def test_the_engines_images_share_one_torch_layer(in_docker, client):
    layers = {image.tags[0]: image.attrs["RootFS"]["Layers"] for image in client.images.list("lora-parity")}
    whole = [chain for tag, chain in layers.items() if ":rest-" in tag]
    users = [sum(chain[: len(torch)] == torch for chain in whole) for tag, torch in layers.items() if ":torch-" in tag]
    assert max(users) >= len({cell["lock"] for cell in in_docker["cells"] if cell["lock"]}) == 2


def test_a_rerun_starts_no_engine(in_docker, job, awkward):
    again = job("run", awkward, runtime="docker")
    assert (again["runs"], again["cells"]) == ({"executed": 0, "cached": 2}, in_docker["cells"])


def test_the_default_spec_finds_who_ignores_alpha_pattern(default):
    reference, older, newer = (default["cells"][at : at + 4] for at in (0, 4, 8))
    assert [[cell["failed_checks"][:1] or cell["status"] for cell in run] for run in (reference, older, newer)] == [
        ["agree", "agree", "agree", ["adapter"]],
        ["agree", ["adapter"], "unsupported", ["adapter"]],
        ["agree", "agree", "unsupported", ["adapter"]],
    ]
    assert default["steps"] == [("vllm", "0.31.0", "0.32.0", "fixes", "adapter", "alpha-pattern", True)]
    assert "vllm 0.31.0 → 0.32.0 fixes `adapter` for adapter alpha-pattern" in default["markdown"]
    assert [cell["cause"]["kind"] for cell in older[1:]] == ["adapter_scaled", "feature_refused", "adapter_keys"]
    assert "ignores alpha_pattern" in older[1]["cause"]["text"]
    assert "dora" in older[2]["reason"].lower() and "no effect" in older[3]["reason"]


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
  - {{engine: hf, packages: *stack, dtype: bfloat16, settings: {{padding_side: right}}}}
  - {{engine: hf, packages: *stack, dtype: auto}}
""")
    _, asked, by_default = job("run", specs / "half.yaml")["cells"]
    assert (asked["checks"]["base"]["status"], asked["checks"]["base"]["tolerance"]["source"]) == ("agree", "measured")
    assert (asked["failed_checks"], asked["cause"]["kind"]) == (["batch"], "right_padding")
    assert (by_default["failed_checks"], by_default["cause"]["kind"]) == (["base"], "dtype")


def test_a_checkpoint_with_an_added_token_runs_on_resized_embeddings(job, specs):
    adapters.with_an_added_token(specs / "trained")
    (specs / "added.csv").write_text("Ticket;Queue\nMy parcel is late.;shipping\n")
    (specs / "added.yaml").write_text(f"""
{MODEL}
adapters: {{trained: ./trained}}
cases: {{path: added.csv, template: "<ticket>{{ticket}}"}}
generation: {{max_new_tokens: 2}}
checks: [tokens, base, adapter, greedy]
stress: none
reference: {{engine: hf, packages: {{torch: 2.13.0, transformers: 5.19.0, peft: 0.22.0}}}}
""")
    found = job("run", specs / "added.yaml")
    (cell,) = found["cells"]
    assert (cell["status"], cell["risks"]) == ("agree", [])
    for name in ("greedy", "base_scores"):
        record = json.loads((found["out"] / cell["evidence"][name]).read_text())
        assert any("resized the embeddings from 600 to 601" in warning for warning in record["warnings"])
    assert record["items"][0]["ids"][0] == 600


@pytest.fixture(scope="module")
def history(job, history_spec):
    return job("run", history_spec)


def test_a_repro_folder_shows_vllms_fault_on_its_own(vllm_repro):
    assert vllm_repro["ending"] == (1, "The fault shows.")


@pytest.mark.extra
def test_a_repro_folder_shows_transformers_fault_on_its_own(tool, history, specs, tmp_path):
    tool.call("repro", history["out"], "hf-4.32.1", "--out", tmp_path / "repro")
    assert tool.run_repro(tmp_path / "repro", MODEL=specs / "embedded/model") == (1, "The fault shows.")


def test_old_transformers_releases_read_the_embedded_model_but_not_its_rope_theta(history):
    assert [cell["checks"]["tokens"]["status"] for cell in history["cells"]] == ["agree"] * 4
    assert (history["steps"], history["causes"]) == (
        [("transformers", "4.32.1", "4.33.0", "fixes", "base", "router", True)],
        ["position"],
    )


@pytest.mark.extra
def test_old_transformers_releases_change_rope_and_beam_search(smollm2, job, specs):
    history = job("run", specs / "transformers-history.yaml")
    assert history["causes"] == ["position", "beam_scoring"]
    assert history["steps"] == [
        ("transformers", "4.32.1", "4.33.0", "fixes", "base", "ticket-router", True),
        ("transformers", "4.35.2", "4.36.0", "breaks", "generation", "ticket-router", True),
    ]


@pytest.mark.extra
def test_vllms_beams_side_with_the_older_transformers(smollm2, job, specs):
    matrix = job("run", specs / "vllm-beam-search.yaml")
    assert [(cell["status"], cell["failed_checks"]) for cell in matrix["cells"]] == [
        ("agree", []),
        ("agree", []),
        ("differs", ["generation"]),
    ]
    assert matrix["cells"][2]["checks"]["generation"]["differing"] == ["ticket-11", "ticket-12"]
    assert matrix["cells"][2]["cause"]["kind"] == "beam_scoring"


@pytest.mark.extra
@pytest.mark.parametrize("name", ["gpu-matrix.yaml", "gpu-check.yaml"])
def test_the_default_index_has_every_build_that_a_ready_spec_asks_for(tool, name):
    cells = tool.json("plan", SPECS / name, "--runtime=venv")["cells"]
    assert [cell["label"] for cell in cells if not cell["lock"]] == []


def test_vllms_cpu_code_lends_a_loaded_lm_head_to_the_base_model(job, made):
    """With one slot, as by default, the adapter is in the slot that a request without one is given."""
    vllm = {"engine": "vllm", "packages": {"vllm": "0.31.0"}, "options": {"vllm": {"max_loras": 1}}}
    spec = write_spec(made / "llama/model", ["lm_head"], [vllm], checks=["base", "adapter"])
    cell = job("run", spec)["cells"][1]
    assert (cell["failed_checks"][0], cell["cause"]["code"]) == ("base", "lent_head")


@pytest.mark.extra
def test_the_starter_spec_has_the_newest_engines_in_float32(job, specs):
    newest = job("run", specs / "matrix.yaml")["cells"][-4:]
    assert [(cell["label"], cell["settings"]["dtype"]) for cell in newest[::2]] == [
        ("vllm 0.36.0", "float32"),
        ("sglang 1.0.1", "float32"),
    ]
    assert [cell["status"] for cell in newest[:3]] == ["agree"] * 3
