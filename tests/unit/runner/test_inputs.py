"""Models that don't fit, and the plan for a miniature. tests/integration makes and runs real ones."""

import json

import pytest

from lora_parity import api
from lora_parity.models.fetch import Sources
from lora_parity.reports.terminal import plan_text
from support.fixtures import REFERENCE

CONFIG = {"model_type": "qwen3", "architectures": ["Qwen3ForCausalLM"], "hidden_size": 5120, "head_dim": 128}
CONFIG |= {"num_attention_heads": 64, "num_hidden_layers": 64}


@pytest.fixture
def spec(project):
    (project.folder / "model/config.json").write_text(json.dumps(CONFIG))
    return lambda text="", **flags: api.load_spec(project.spec(REFERENCE + "adapters: {a: good}\n" + text), **flags)


@pytest.fixture
def huge(project, monkeypatch):
    with (project.folder / "model/model.safetensors").open("wb") as file:
        file.truncate(10**13)
    own = Sources._hash
    monkeypatch.setattr(
        Sources, "_hash", lambda self, file: pytest.fail("hashed") if file.stem == "model" else own(self, file)
    )


def test_a_model_that_wont_fit_is_not_hashed(spec, huge, tmp_path):
    with pytest.raises(api.JobError, match=r"matrix\.yaml:1: `\./model` won't fit.* in float32.*--miniature"):
        api.run(spec(), tmp_path / "out")
    (cell,) = api.plan(spec())["cells"]
    assert (cell["status"], "--miniature" in cell["reason"]) == ("not_run", True)
    assert api.plan(spec(miniature=True))["cells"][0]["status"] == "planned"


def test_a_folder_without_weights_needs_a_miniature(spec, tmp_path):
    with pytest.raises(api.InputError, match=r"holds no weights.*--miniature"):
        api.run(spec(), tmp_path / "out")
    assert api.plan(spec(checks=["tokens"]))["cells"][0]["status"] == "planned"


def test_its_plan_says_what_is_shrunk_and_leaves_the_task_out(spec, project, cache):
    (project.folder / "cases.jsonl").write_text('{"prompt": "first", "expected": "yes"}\n')
    found = api.plan(spec("miniature: true"))
    small = found["subject"]["miniature"]
    assert (small["architecture"], small["shrunk"]["num_hidden_layers"]) == ("Qwen3ForCausalLM", [64, 2])
    assert ("task" in found["subject"]["checks"], (cache.root / "venvs").exists()) == (False, False)
    assert "can't show faults in the real weights" in plan_text(found)
    with pytest.raises(api.InputError, match="`task` can't be measured"):
        spec(miniature=True, checks=["task"])


@pytest.mark.parametrize(
    "entry",
    [
        "{engine: hf, adapters: {a: other}}",
        "{engine: hf, model: ./copy}",
        "{engine: openai, url: 'http://127.0.0.1:1/v1'}",
    ],
)
def test_a_run_that_differs_in_its_weights_is_skipped_and_never_agrees(spec, project, entry):
    project.adapter("other")
    (project.folder / "copy").symlink_to("model", target_is_directory=True)
    cell = api.plan(spec(f"matrix: [{entry}]", miniature=True))["cells"][1]
    assert (cell["status"], "miniature" in cell["reason"]) == ("skipped", True)


def test_an_adapter_that_cant_be_read_has_no_miniature(spec, project):
    (project.folder / "good/adapter_model.safetensors").rename(project.folder / "good/adapter_model.bin")
    with pytest.raises(api.JobError, match=r"no file that torch\.save wrote"):
        api.plan(spec(miniature=True))


def test_a_reference_that_cant_be_installed_ends_the_job_with_the_reason(project, tmp_path):
    text = "adapters: {a: good}\nminiature: true\nmatrix: [{engine: hf}]\n"
    text += "reference: {engine: hf, packages: {torch: 99.0}}"
    with pytest.raises(api.JobError, match="unresolvable"):
        api.run(api.load_spec(project.spec(text)), tmp_path / "out")
