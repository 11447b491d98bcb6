"""Making a miniature's files, with a stand-in for the program that needs transformers."""

import json
from pathlib import Path

import pytest
from safetensors.numpy import load_file

from lora_parity import api
from lora_parity.core.events import LogListener
from lora_parity.runner import open_executor
from lora_parity.runner.planner import make_plan
from lora_parity.runner.subjects import miniature_layout
from lora_parity.runner.subjects.miniature import real_shapes
from support.fixtures import REFERENCE

LAYOUT = {
    "config": {"model_type": "llama", "hidden_size": 4, "num_hidden_layers": 2},
    "architecture": "WorkedOut",
    "shrunk": {"hidden_size": [64, 4]},
    "real": {"q_proj.weight": [1, 1], "norm.weight": [64]},
    "small": {"q_proj.weight": [1, 1], "norm.weight": [4]},
    "stored": {"q_proj.weight": {"shape": [1, 1], "fill": 0}, "norm.weight": {"shape": [4], "fill": 1}},
}


@pytest.fixture
def subject(project, cache, monkeypatch):
    monkeypatch.setattr(miniature_layout, "build_environment", lambda *_: None)
    (project.folder / "model/config.json").write_text(json.dumps(LAYOUT["config"] | {"hidden_size": 64}))
    project.adapter("good", peft_type="LORA", r=1, lora_alpha=1)
    spec = api.load_spec(project.spec(REFERENCE + "adapters: {a: good}\n"), miniature=True)
    with open_executor(spec.file, cache, LogListener()) as executor:
        yield make_plan(spec, cache, executor, LogListener()).runs[0].subject


def test_one_layout_serves_the_model_its_adapter_and_the_results(subject, project, cache, monkeypatch):
    starts = []

    def write_layout(plan, lock, program, timeout):
        real, options, folder = program.arguments
        starts.append((Path(real), json.loads(options)["trust_remote_code"]))
        (Path(folder) / "layout.json").write_text(json.dumps(LAYOUT))

    monkeypatch.setattr(miniature_layout, "run_to_end", write_layout)
    assert subject.facts()["miniature"]["architecture"] == "llama"
    assert load_file(subject.model.folder() / "model.safetensors")["norm.weight"].shape == (4,)
    assert len(load_file(subject.adapters["a"].folder() / "adapter_model.safetensors")) == 2
    assert subject.facts() == {"miniature": {"architecture": "WorkedOut", "shrunk": LAYOUT["shrunk"]}}
    assert real_shapes(cache, subject.model) == LAYOUT["real"]
    assert starts == [(project.folder / "model", False)]


def test_a_layout_that_cant_be_worked_out_blames_this_tool(subject, monkeypatch):
    monkeypatch.setattr(miniature_layout, "run_to_end", lambda *_: "it crashed")
    with pytest.raises(api.JobError, match=r"matrix\.yaml:1: this tool could not make a miniature.*it crashed"):
        subject.model.folder()
