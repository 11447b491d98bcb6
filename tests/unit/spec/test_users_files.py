"""Specs, adapters, limits and machines that are not the developers' own."""

import dataclasses
import json

import jsonschema
import numpy as np
import pytest
import yaml
from safetensors.numpy import save_file

from lora_parity.core.errors import InputError
from lora_parity.core.resources import SPECS
from lora_parity.envs import runtimes
from lora_parity.models.inspection import inspect
from lora_parity.spec.load import load_spec
from lora_parity.spec.pins import read_pins
from lora_parity.spec.validation import json_schema
from lora_parity.spec.variants import expand
from lora_parity.workflows.plan import plan

SPELLED = """
adapters: {a: ~/my project/good}
cache_limit: 1.5 GiB
stress: off
reference: &first {engine: transformers, dtype: bf16, cuda: cu121, python: 3.10, env: {A: on}}
matrix: [{<<: *first, packages: {transformers: 4.40, torch: [2.10], vllm: v0.31.0}}]
"""


def test_a_spec_means_what_was_meant(project, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    project.spec(SPELLED)
    spec = load_spec("~/my project/matrix.yaml")
    assert (spec.subject.adapters["a"].folder, spec.file.cache_limit) == (project.folder / "good", 3 << 29)
    assert spec.matrix[0].entry.named() == {
        "python": ["3.10"],
        "cuda": ["12.1"],
        "dtype": ["bfloat16"],
        "env.A": ["on"],
        "packages.transformers": ["4.40"],
        "packages.torch": ["2.10"],
        "packages.vllm": ["0.31.0"],
    }


def test_the_schema_is_current_takes_every_ready_spec_and_finds_mistakes():
    schema = json.loads((SPECS / "spec.schema.json").read_text())
    assert schema == json_schema(), "lora-parity schema > matrix/specs/spec.schema.json"
    validator, head = jsonschema.Draft202012Validator(schema), "model: m\ncases: c\n"
    for text in [head + SPELLED, *(path.read_text() for path in SPECS.glob("*.yaml"))]:
        validator.validate(yaml.safe_load(text))
    for wrong in ("matrics: []", "matrix: [{engine: slang}]", "reference: {engine: hf, dtype: [fp8]}", "jobs: 0"):
        assert not validator.is_valid(yaml.safe_load(head + wrong)), wrong


def bomb(line):
    return "a0: &a0 {}\n" + "".join(line % (n + 1, n + 1, ", ".join([f"*a{n}"] * 9)) for n in range(12))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("#" * 1_000_001, "may have 1 MB"),
        (bomb("a%d: &a%d [%s]\n"), "may hold 100,000 values"),
        (bomb("a%d: &a%d {<<: [%s]}\n"), "may hold 100,000 values"),
        ("a: " + "[" * 40 + "]" * 40, "nested 30 deep"),
        ("a: &a {<<: *a}", "nested 30 deep"),
        ("cache_limit: 40", "`40` is not a size"),
        ("cache_limit: 1,5GB", "`1,5GB` is not a size"),
        ("cache_limit: 40 gigs", "`40 gigs` is not a size"),
    ],
    ids=lambda text: text[:16],
)
def test_a_spec_beyond_a_limit_is_refused(project, text, cause):
    with pytest.raises(InputError, match=cause):
        load_spec(project.spec(text))


def test_cells_are_counted_over_entries_and_adapters_before_any_is_made(project):
    entry = f"{{engine: hf, env: {{A: {[*range(200)]}, B: {[*range(200)]}}}}}"
    spec = load_spec(project.spec(f"adapters: {{a: good, b: good}}\nmatrix:\n- {entry}\n- {entry}"))
    with pytest.raises(InputError, match=r"matrix.yaml:6: with this entry, the matrix has more than 100,000 cells"):
        expand(spec, spec.matrix[0], None)


def test_large_files_of_cases_and_pins_are_refused_unread(project):
    with (project.folder / "cases.jsonl").open("wb") as file:
        file.truncate(500_000_001)
    with pytest.raises(InputError, match="may have 500 MB"):
        load_spec(project.spec(""))
    with pytest.raises(InputError, match="may have 16 MB"):
        read_pins(project.folder / "cases.jsonl")


@pytest.mark.parametrize(
    ("made", "taken"),
    [
        (["checkpoint-90", "checkpoint-1000"], "out/checkpoint-1000"),
        (["checkpoint-9/adapter_model", "checkpoint-10/adapter_model"], "out/checkpoint-10/adapter_model"),
        ([".", "checkpoint-5"], "out"),
        (["named"], "out/named"),
        (["final", "checkpoint-5"], None),
    ],
)
def test_an_adapter_is_found_inside_a_trainers_folder(project, made, taken):
    for name in made:
        (project.folder / "out" / name).mkdir(parents=True, exist_ok=True)
        project.adapter(f"out/{name}")
    if taken is None:
        with pytest.raises(InputError, match="holds several adapters: checkpoint-5, final"):
            load_spec(project.spec("adapters: {a: out}"))
    else:
        spec = load_spec(project.spec("adapters: {a: out}"))
        assert (spec.subject.adapters["a"].folder, len(spec.notes)) == (project.folder / taken, taken != "out")


def test_added_tokens_are_told_and_are_no_fault(project):
    adapter, model = project.folder / "good", project.folder / "model"
    (model / "config.json").write_text('{"vocab_size": 6}')
    save_file({"model.embed_tokens.weight": np.ones((6, 4), np.float32)}, model / "model.safetensors")
    (adapter / "adapter_config.json").write_text('{"r": 2}')
    shapes = {"lora_embedding_A": (2, 8), "lora_embedding_B": (4, 2)}
    tensors = {
        f"base_model.model.model.embed_tokens.{key}": np.ones(shape, np.float32) for key, shape in shapes.items()
    }
    save_file(tensors, adapter / "adapter_model.safetensors")
    inspection = inspect(adapter, model, None)
    assert (inspection["problems"], inspection["notes"][0][:36]) == ([], "it has 8 tokens and the model 6, so ")


def test_on_arm_what_has_no_wheel_is_skipped_and_a_conflict_stays_one(project, monkeypatch):
    host = runtimes.host_machine
    monkeypatch.setattr(runtimes, "host_machine", lambda: dataclasses.replace(host(), arch="aarch64"))
    entries = "[{engine: hf, packages: {linux-only: '1.0'}}, {engine: vllm, packages: {vllm: 1.0.0, torch: 2.1.0}}]"
    cells = plan(load_spec(project.spec(f"reference: {{engine: hf}}\nmatrix: {entries}")))["cells"]
    assert [cell["status"] for cell in cells] == ["planned", "skipped", "unresolvable"]
    assert "no wheels for Linux on aarch64. Run it on Linux on x86-64" in cells[1]["reason"]


@pytest.mark.parametrize("host", ["ssh://me@builder.invalid", "tcp://builder.invalid:2376"])
def test_a_remote_docker_engine_is_not_asked(command, project, monkeypatch, host):
    monkeypatch.setenv("DOCKER_HOST", host)
    _, out, error = command("plan", project.spec("reference: {engine: hf}"))
    assert "Runtime: venv" in out and "Using venvs, not Docker: DOCKER_HOST names another machine" in error
