"""Real venvs that the tool didn't make, with the fake engine in them; and `check`."""

import json
import os

import pytest
import yaml

from lora_parity import api
from support.environments import install, snapshot, venv


@pytest.fixture
def python(project):
    project.adapter("lora", r=1, lora_alpha=16, base_model_name_or_path="model", peft_version="0.5.0")
    return venv(project.folder / "my venv", "vllm==1.0.0")


def test_it_is_left_as_it_was_and_measured_again_after_an_upgrade(run_spec, project, python):
    text, before = (
        "adapters: {a: lora}\nmatrix: [{engine: vllm, environment: {python: my venv}}]",
        snapshot(python.parents[1]),
    )
    cell = run_spec(text).cells[1]
    assert (cell.label, cell.status, cell.packages["transformers"]) == ("vllm 1.0.0", "agree", "5.0.0")
    assert snapshot(python.parents[1]) == before
    assert run_spec(text).runs == {"executed": 0, "cached": 2}
    install(python, "vllm==1.1.0")
    cell = run_spec(text).cells[1]
    assert (cell.label, cell.status) == ("vllm 1.1.0", "differs")


def test_an_edit_to_an_editable_install_measures_again(run_spec, project, python):
    (source := project.folder / "my fork").mkdir()
    info = next(python.parents[1].glob("lib/*/site-packages/hub-*.dist-info"))
    (info / "direct_url.json").write_text(json.dumps({"url": source.as_uri(), "dir_info": {"editable": True}}))
    text = "matrix: [{engine: vllm, environment: {python: my venv/bin/python}}]"
    run_spec(text)
    (source / "notes.txt").write_text("This is no code.")
    assert run_spec(text).runs["executed"] == 0
    (source / "layers.py").write_text("SCALE = 2")
    assert run_spec(text).runs["executed"] == 1


def test_a_list_is_an_axis_and_the_reference_can_have_one(run_spec, project, python):
    venv(project.folder / "nightly", "vllm==1.1.0")
    venv(project.folder / "training", "transformers==5.0.0", "torch", "peft==0.5.0")
    text = "adapters: {a: lora}\nmatrix: [{engine: vllm, environment: [{python: my venv}, {python: nightly}]}]"
    (boundary,) = run_spec(text, "reference: {engine: hf, environment: {python: training}}\n").boundaries
    assert (boundary.axis, boundary.before, boundary.after, boundary.change) == (
        "environment",
        "my venv",
        "nightly",
        "breaks",
    )
    assert "vllm" in boundary.also_moved


@pytest.mark.parametrize(
    ("entry", "said"),
    [
        ("engine: sglang, environment: {python: my venv}", "`my venv` has no sglang"),
        ("engine: hf, environment: {python: my venv}", "has no peft"),
        ("engine: vllm, environment: {python: old}", "takes Python 3.9 or later: SyntaxError"),
        ("engine: vllm, environment: {python: absent}", "is not there"),
        ("engine: vllm, environment: {python: cases.jsonl}", "is not a program"),
        ("engine: vllm, environment: {python: my venv, image: x}", "an environment is"),
        ("engine: vllm, environment: {python: my venv}, packages: {vllm: 1.0.0}", "`packages` can't go with"),
    ],
)
def test_one_that_cant_run_its_entry_is_an_error_before_any_run(run_spec, project, python, cache, entry, said):
    (project.folder / "old").write_text("#!/bin/sh\necho 'SyntaxError: future feature annotations is not defined'")
    (project.folder / "old").chmod(0o755)
    with pytest.raises(api.InputError, match=said):
        run_spec(f"adapters: {{a: lora}}\nmatrix: [{{{entry}}}]")
    assert not (cache.root / "records").exists()


def test_isolate_takes_interpreters(command, project):
    ends = [venv(project.folder / name, f"lib=={pin}", "other==1.0") for name, pin in (("a", "1.0"), ("b", "1.5"))]
    entry = "{engine: hf, packages: {transformers: 5.0.0}, env: {FAULTS: 'base if lib >= 1.4'}}"
    spec = project.spec(f"checks: [base]\nmatrix: [{entry}]")
    code, out, _ = command("isolate", spec, "--good", ends[0], "--bad", ends[1].parents[1], "--no-bisect", "--json")
    assert (code, json.loads(out)["search"]["causes"][0]["culprits"]) == (0, ["lib"])


@pytest.fixture
def check(command, project, python, run_spec, monkeypatch):
    for name in ("VIRTUAL_ENV", "CONDA_PREFIX"):
        monkeypatch.delenv(name, raising=False)
    return lambda *arguments: command("check", project.folder / "lora", *arguments)


def spec_in(folder):
    return yaml.safe_load((folder / "check.yaml").read_text())


def test_check_takes_the_active_environment_and_ends_with_the_next_command(
    check, python, monkeypatch, tmp_path, command
):
    install(python, "vllm==1.1.0")
    monkeypatch.setenv("VIRTUAL_ENV", os.fspath(python.parents[1]))
    code, out, errors = check("--out=mine", "--strict")
    assert (code, out.startswith("Your server will not answer as your trainer did: ")) == (1, True)
    assert "The verdict is on vllm-server 1.1.0, started as:" in out
    assert "not measured here" in errors
    assert out.splitlines()[-1].startswith("Next, for the evidence: lora-parity explain mine vllm-server-1.1.0-lora-")
    assert spec_in(tmp_path / "mine")["reference"]["packages"] == {"peft": "0.5.0"}
    assert json.loads(command("run", "mine/check.yaml", "--json")[1])["runs"] == {"executed": 0, "cached": 2}


@pytest.mark.parametrize(
    ("flags", "labels"),
    [([], ["vllm-server 1.2.0", "sglang-server 1.0.0"]), (["--engine=vLLM==1.0.0"], ["vllm-server 1.0.0"])],
)
def test_check_takes_the_flags_or_the_newest_engines(check, flags, labels):
    cells = json.loads(check("--json", *flags)[1])["cells"]
    assert [(cell["label"], cell["status"]) for cell in cells[1:]] == [(label, "agree") for label in labels]


def test_check_replaces_no_spec_that_the_user_has_taken_over(check, tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/check.yaml").write_text("model: mine")
    assert (check("--out=mine", "--engine=vllm")[0], spec_in(tmp_path / "mine")) == (2, {"model": "mine"})


def test_quick_needs_no_environment_and_never_says_agree(check, project, cache):
    project.adapter("lora", r=1, lora_alpha=16, alpha_pattern={"q_proj": 4})
    result, text = json.loads(check("--quick", "--json")[1]), check("--quick")[1]
    known = {(row["engine"], row["version"], row["feature"], row["status"], row["fixed_in"]) for row in result["known"]}
    assert (result["measured"], result["problems"]) == (False, [])
    assert ("vllm", "0.31.0", "alpha_pattern", "differs", "0.32.0") in known
    assert "- alpha_pattern: other answers in vllm 0.27.1 and 0.31.0; no longer in 0.32.0." in text
    assert ("agree" in text + json.dumps(result), (cache.root / "venvs").exists()) == (False, False)
    assert "Give it with --model" in check()[2]


def test_an_overlay_has_only_what_the_environment_lacks_and_takes_its_torch(run_spec, python, cache, index_server):
    before = snapshot(python.parents[1])
    index_server.asked.clear()
    reference = "reference: {engine: hf, packages: {peft: 0.5.0}, environment: {python: my venv}}\n"
    text = "adapters: {a: lora}\nmatrix: [{engine: vllm, environment: {python: my venv}}]"
    trainer, server = run_spec(text, reference).cells
    # As of peft 0.5.0, torch 2.5.0 was not out. The server's transformers is not taken.
    assert (trainer.packages["torch"], trainer.packages["transformers"]) == ("2.5.0", "4.40.0")
    assert (server.status, server.packages["transformers"]) == ("agree", "5.0.0")
    assert [path for path in index_server.asked if "torch" in path or "nvidia" in path] == []
    assert snapshot(python.parents[1]) == before

    (overlay,) = cache.root.glob("venvs/*")
    laid_over = {path.name.partition("-")[0] for path in overlay.glob("*.dist-info")}
    assert {"transformers", "peft"} <= laid_over and not laid_over & {"torch", "fake_engine"}
    (overlay / "transformers.py").unlink()
    assert run_spec(text + "\ngeneration: {max_new_tokens: 1}", reference).cells[0].status == "agree"
    assert (overlay / "transformers.py").exists()
    assert [listed["packages"]["peft"] for listed in api.prune_cache(0)["removed"]] == ["0.5.0"]
    assert not overlay.exists()


def test_check_lays_its_reference_over_the_servers_environment_unless_that_fails(run_spec, command, project, python):
    def reference_of_check():
        code, out, errors = command("check", project.folder / "lora", "--python", python, "--json", "--runtime=venv")
        assert code == 0, errors
        return json.loads(out)["cells"][0], errors

    cell, errors = reference_of_check()
    assert (cell["axes"]["environment"], cell["status"], "torch" in errors) == (str(python), "agree", False)

    engine = next(python.parents[1].glob("lib/*/site-packages/fake_engine.py"))
    engine.write_text(engine.read_text() + "\nif version('transformers') == '4.40.0': os._exit(1)\n")
    install(python, "idle==1.0")
    cell, errors = reference_of_check()
    assert ("environment" in cell["axes"], cell["status"]) == (False, "agree")
    assert "The reference fails on your environment's torch, so it gets one of its own" in errors
