"""Faults in public releases, each of which the tool must find from its own measurements."""

import pytest

from lora_parity.resources import SPECS
from support import adapters

MODEL = "model: HuggingFaceTB/SmolLM2-135M-Instruct"
REFERENCE = "reference: {engine: hf, packages: {torch: 2.13.0, transformers: 5.19.0, peft: 0.22.0}}"


def cells(matrix):
    return {(cell["label"], cell["adapter"]): cell for cell in matrix["cells"]}


def statuses(matrix):
    return {key: cell["status"] for key, cell in cells(matrix).items()}


def steps(matrix):
    keys = ("package", "from", "to", "change", "check", "adapter", "exact")
    return [tuple(boundary[key] for key in keys) for boundary in matrix["boundaries"]]


@pytest.fixture(scope="module")
def default(run):
    return run(SPECS / "default.yaml", "docker")


def test_the_default_spec_finds_who_ignores_alpha_pattern(default):
    assert statuses(default) == {
        ("transformers 5.19.0", "ticket-router"): "agree",
        ("transformers 5.19.0", "alpha-pattern"): "agree",
        ("vllm 0.31.0", "ticket-router"): "agree",
        ("vllm 0.31.0", "alpha-pattern"): "differs",
        ("vllm 0.32.0", "ticket-router"): "agree",
        ("vllm 0.32.0", "alpha-pattern"): "agree",
        ("sglang 0.5.20", "ticket-router"): "agree",
        ("sglang 0.5.20", "alpha-pattern"): "differs",
    }
    assert steps(default) == [("vllm", "0.31.0", "0.32.0", "fixes", "adapter", "alpha-pattern", True)]
    assert cells(default)["sglang 0.5.20", "alpha-pattern"]["failed_checks"][0] == "adapter"
    assert "vllm 0.31.0 → 0.32.0 fixes `adapter` for adapter alpha-pattern" in default["markdown"]


def test_the_images_share_one_torch_layer(default, client):
    chains = [
        image.attrs["RootFS"]["Layers"] for image in client.images.list("lora-parity") if ":rest-" in image.tags[0]
    ]
    torches = [
        image.attrs["RootFS"]["Layers"] for image in client.images.list("lora-parity") if ":torch-" in image.tags[0]
    ]
    users = [sum(chain[: len(torch)] == torch for chain in chains) for torch in torches]
    assert max(users) >= len({cell["lock"] for cell in default["cells"]}) == 4


def test_a_rerun_starts_no_engine(default, run):
    again = run(SPECS / "default.yaml", "docker")
    assert (again["runs"], again["cells"]) == ({"executed": 0, "cached": 4}, default["cells"])


def test_idle_and_refused_adapters_and_clashing_pins_in_venvs(run, tmp_path):
    adapters.saved_after_compile(tmp_path / "compiled")
    adapters.with_dora(tmp_path / "dora")
    (tmp_path / "cases.jsonl").write_text(
        '{"prompt": "The parcel is late and I am upset."}\n{"messages": [{"role": "user", "content": "Hello"}]}\n'
    )
    (tmp_path / "spec.yaml").write_text(f"""
{MODEL}
adapters: {{dora: ./dora, compiled: ./compiled, plain: {{synthetic: plain}}, rslora: {{synthetic: rslora}}}}
cases: cases.jsonl
generation: {{max_new_tokens: 2}}
{REFERENCE}
matrix:
  - {{engine: [vllm, sglang], packages: {{vllm: 0.31.0, sglang: 0.5.20}}}}
  - {{engine: vllm, packages: {{vllm: 0.31.0}}}}
  - {{engine: sglang, packages: {{sglang: 0.5.20}}}}
""")
    found = run(tmp_path / "spec.yaml", "venv")["cells"]
    reference, clashing, vllm, sglang = found[:4], found[4:12], found[12:16], found[16:]
    assert [cell["status"] for cell in reference] == ["agree", "differs", "agree", "agree"]
    assert [cell["status"] for cell in vllm] == ["unsupported", "differs", "agree", "agree"]
    assert [cell["status"] for cell in sglang] == ["unsupported", "differs", "agree", "differs"]
    assert all(cell["status"] == "unresolvable" and "depends on" in cell["reason"] for cell in clashing)
    assert all("dora" in engine[0]["reason"].lower() for engine in (vllm, sglang))
    assert all("no effect" in engine[1]["reason"] for engine in (reference, vllm))


def test_old_transformers_releases_change_rope_and_beam_search(run):
    assert steps(run(SPECS / "transformers-history.yaml", "venv")) == [
        ("transformers", "4.32.1", "4.33.0", "fixes", "base", "ticket-router", True),
        ("transformers", "4.35.2", "4.36.0", "breaks", "generation", "ticket-router", True),
    ]


def test_vllms_beams_side_with_the_older_transformers(run):
    matrix = run(SPECS / "vllm-beam-search.yaml", "venv")
    assert [(cell["status"], cell["failed_checks"]) for cell in matrix["cells"]] == [
        ("agree", []),
        ("agree", []),
        ("differs", ["generation"]),
    ]
    assert matrix["cells"][2]["checks"]["generation"]["differing"] == ["ticket-11", "ticket-12"]


def test_a_tokenizer_change_shows_without_torch_and_alike_in_both_runtimes(run, tmp_path):
    (tmp_path / "cases.jsonl").write_text(r'{"prompt": "Steps:\n\n1. Open the box\n\n2. Plug it in"}')
    (tmp_path / "spec.yaml").write_text(f"""
{MODEL}
cases: cases.jsonl
checks: [tokens, text]
reference: {{engine: hf, packages: {{transformers: 5.2.0}}}}
matrix: [{{engine: hf, packages: {{transformers: 5.3.0}}}}]
""")
    for runtime in ("docker", "venv"):
        matrix = run(tmp_path / "spec.yaml", runtime)
        assert steps(matrix) == [("transformers", "5.2.0", "5.3.0", "breaks", "tokens", None, True)]
        assert [cell["checks"]["tokens"]["unlike_tokenizer_file"] for cell in matrix["cells"]] == [[], ["case-1"]]
        assert all("torch" not in cell["packages"] for cell in matrix["cells"])
