"""Whole commands, with a hub and an index on loopback that change between them."""

import json
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import save_file

from support.fixtures import REFERENCE
from support.index import publish


@pytest.fixture(autouse=True)
def repositories(hub, project):
    hub.push("me/model", project.folder / "model")
    project.adapter("good", base_model_name_or_path="me/model")
    hub.push("me/adapter", project.folder / "good")


def quick_check():
    """Runs in a process of its own, so that the hub's client goes by the variables alone."""
    arguments = [sys.executable, "-m", "lora_parity", "check", "me/adapter", "--quick", "--json"]
    done = subprocess.run(arguments, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    problems = json.loads(done.stdout)["problems"]
    return any("NaN" in problem["text"] for problem in problems), done.stderr


def test_check_sees_weights_that_were_pushed_since_and_works_offline(hub, project, monkeypatch):
    assert not quick_check()[0]
    weights = {f"base_model.model.q_proj.lora_{part}.weight": np.full((1, 1), np.nan, np.float32) for part in "AB"}
    save_file(weights, project.folder / "good/adapter_model.safetensors")
    commit = hub.push("me/adapter", project.folder / "good")
    has_nan, notes = quick_check()
    assert has_nan and notes.count(f"me/adapter is at commit {commit[:12]} on the hub.") == 1

    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    hub.asked.clear()
    has_nan, notes = quick_check()
    assert has_nan and not hub.asked
    assert "me/adapter is taken from the cache, since HF_HUB_OFFLINE forbids asking the hub" in notes


def test_a_run_takes_the_new_commit_and_the_new_release_and_then_runs_offline(
    hub, project, command, index_server, monkeypatch, tmp_path
):
    monkeypatch.setenv("UV_CACHE_DIR", str(tmp_path / "uv"))
    entry = "matrix: [{engine: hf, packages: {transformers: 5.0.0, other: '>=1.2'}}]"
    spec = project.spec(f"runtime: venv\nchecks: [adapter]\nadapters: {{a: me/adapter}}\n{REFERENCE}{entry}")

    def run(*flags):
        code, out, error = command("run", spec, "--json", *flags)
        assert code == 0, error
        matrix = json.loads(out)
        commits = {cell["sources"]["adapter"]["revision"] for cell in matrix["cells"]}
        return commits, len(matrix["cells"]), matrix["runs"]["executed"]

    assert run() == ({hub.refs["me/adapter", "main"]}, 2, 2)
    project.adapter("good", shift=2.0)
    commit = hub.push("me/adapter", project.folder / "good")
    publish(index_server, monkeypatch, ("other", "1.3", "2024-10-01", []))
    assert run() == ({commit}, 3, 3)
    hub.asked.clear()
    index_server.asked.clear()
    assert (run("--offline"), hub.asked, index_server.asked) == (({commit}, 3, 0), [], [])


def test_the_fallback_is_run_for_a_repository_that_is_gone_since(hub, project, command):
    fallback = project.spec("runtime: venv\nchecks: [tokens]\n" + REFERENCE).rename(project.folder / "fallback.yaml")
    spec = project.spec("")
    spec.write_text(fallback.read_text().replace("./model", "me/model"))
    assert command("plan", spec)[0] == 0
    hub.status = 404
    code, _, error = command("run", spec, "--fallback", fallback)
    assert code == 0 and "me/model can't be fetched from the hub, so fallback.yaml is run" in error


@pytest.mark.usefixtures("run_spec")
def test_check_takes_a_release_that_has_come_out_since(command, index_server, monkeypatch, tmp_path):
    monkeypatch.setenv("UV_CACHE_DIR", str(tmp_path / "uv"))

    def measured_release():
        code, out, error = command("check", "me/adapter", "--engine=vllm", "--runtime=venv", "--json")
        assert code == 0, error
        release = json.loads(out)["cells"][1]["packages"]["vllm"]
        assert f"The newest vllm is {release}." in error
        return release

    assert measured_release() == "1.2.0"
    publish(index_server, monkeypatch, ("vllm", "1.3.0", "2025-06-01", ["transformers"]))
    assert measured_release() == "1.3.0"
