import json
import re

import pytest

from lora_parity import __version__
from lora_parity.spec.load import load_spec


def test_run_exits_with_0_whatever_it_finds_unless_strict(command, project, tmp_path):
    spec = project.spec("reference: {engine: hf}\nmatrix: [{engine: hf, env: {FAKE: bos}}]")
    code, out, err = command("run", spec, "--json")
    assert code == 0
    assert json.loads(out) == json.loads((tmp_path / "lora-parity-results/matrix/matrix.json").read_text())
    assert "Using venvs, not Docker: no Docker engine answers" in err
    assert "\x1b" not in err and "\r" not in err
    code, out, _ = command("run", spec, "--strict", "--out", "here")
    assert code == 1
    assert out.endswith("1 cell against the reference, transformers: 1 differs.\n")
    assert "| DIFFERS " in (tmp_path / "here/matrix.md").read_text()
    assert "0 runs to do, 2 cached" in command("plan", spec)[1]


@pytest.mark.parametrize("name", ["run", "plan"])
def test_a_wrong_spec_exits_with_2_before_anything_is_fetched(command, project, index_server, name):
    spec = project.spec("reference: {engine: hf, packages: {peft: 0.4.0}}\nmatrix: [{engine: slang}]")
    index_server.asked.clear()
    assert command(name, spec) == (2, "", f"{spec}:4: unknown engine `slang`. Did you mean `sglang`?\n")
    assert index_server.asked == []


@pytest.mark.parametrize(("flag", "cause"), [("--runtime=docker", "no Docker engine"), ("--device=cuda", "no NVIDIA")])
def test_a_job_that_this_machine_cannot_do_exits_with_3(command, project, flag, cause):
    code, _, err = command("run", project.spec("reference: {engine: hf}"), flag)
    assert code == 3
    assert cause in err


def test_init_writes_a_whole_spec_and_replaces_nothing(command, tmp_path):
    assert command("init", "new")[0] == 0
    assert list(load_spec(tmp_path / "new/matrix.yaml").subject.adapters) == ["ticket-router", "alpha-pattern"]
    (tmp_path / "new/matrix.yaml").write_text("mine")
    assert command("init", "new")[0] == 2
    assert (tmp_path / "new/matrix.yaml").read_text() == "mine"


def test_doctor_says_what_is_missing(command):
    code, out, _ = command("doctor", "--json")
    found = json.loads(out)
    assert (code, found["device"], found["runtime"]) == (0, "cpu", "venv")
    assert [found["can"][part]["ok"] for part in ("index", "docker", "cuda")] == [True, False, False]


def test_each_commands_help_has_an_example(command):
    names = re.findall(r"^  ([a-z-]+) ", command("--help")[1].partition("Commands:")[2], re.MULTILINE)
    assert len(names) > 10
    for name in [*names, "cache prune"]:
        assert f"Example: lora-parity {name}" in command(*name.split(), "--help")[1]
    assert command("--version")[1] == f"lora-parity {__version__}\n"


def test_a_shell_is_offered_completions(command, monkeypatch):
    for name, value in {
        "_LORA_PARITY_COMPLETE": "complete_bash",
        "COMP_WORDS": "x run --sh",
        "COMP_CWORD": "2",
    }.items():
        monkeypatch.setenv(name, value)
    assert command()[1].split() == ["--shard"]


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("--jobs=0", "`jobs`"),
        ("--shard=3/2", "no shard 3 of 2"),
        ("--shard=1", "like 2/4"),
        ("--cache-limit=x", "size"),
    ],
)
def test_a_wrong_flag_exits_with_2(command, project, flag, cause):
    code, _, error = command("run", project.spec("reference: {engine: hf}"), flag)
    assert (code, cause in error) == (2, True)
