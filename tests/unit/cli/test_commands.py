import json
import re

import pytest
import typer

from lora_parity import __version__
from lora_parity.cli import app
from lora_parity.cli.help import COMMAND_GROUPS, OTHER_OPTIONS
from lora_parity.core.resources import SPECS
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
    anchor = re.search(r"The manual explains the cause at docs/reference/causes.md#(\w+)\n", out)[1]
    assert anchor == json.loads((tmp_path / "here/matrix.json").read_text())["cells"][1]["cause"]["code"]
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
    diagnosis = json.loads(out)
    assert (code, diagnosis["device"], diagnosis["runtime"]) == (0, "cpu", "venv")
    assert [diagnosis["can"][part]["ok"] for part in ("index", "docker", "cuda")] == [True, False, False]


def test_each_commands_help_has_an_example(command):
    names = re.findall(r"^  ([a-z-]+) ", command("--help")[1].partition("Check one adapter:")[2], re.MULTILINE)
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


def test_a_pipe_gets_one_line_for_each_run_and_each_finding_once_and_the_log_only_if_asked(command, project):
    entries = "[{engine: hf, packages: {lib: ['1.0', '1.1', '1.2']}, env: {FAULTS: adapter if lib > 1.0}}]"
    project.adapter("good", r=8, lora_alpha=16)
    spec = project.spec(f"runtime: venv\nadapters: {{a: good}}\nreference: {{engine: hf}}\nmatrix: {entries}")
    _, out, error = command("run", spec)
    newest, *runs = error.splitlines()[:-2]
    assert newest == "The newest transformers is 5.1.0."
    assert [re.sub(r".*: (\w+) in \d+ s", r"\1", line) for line in runs] == ["measured"] * 4
    boundary, cells, _ = re.findall("^- (.*)", out, re.MULTILINE)
    assert boundary.startswith("lib 1.0 → 1.1 breaks `adapter`") and ". " not in boundary
    assert re.findall(r"lib=([\d.]+)", cells) == ["1.1", "1.2"] and cells.count(". ") == 1
    assert out.count("scales the adapter by about 2") == 1
    logged = command("--verbose", "run", project.spec("reference: {engine: hf, env: {NEW: 1}}"))[2]
    assert re.search(r"(?m)^[\d:]{8} transformers: starting: done", logged)


def test_a_model_that_the_hub_does_not_give_is_told_in_one_line_and_the_fallback_is_run(command, project):
    fallback = project.spec("runtime: venv\nreference: {engine: hf}").rename(project.folder / "fallback.yaml")
    spec = project.spec("")
    spec.write_text(fallback.read_text().replace("./model", "owner/model"))
    assert command("run", spec, "--offline")[0] == 3
    command("run", fallback)
    code, out, error = command("run", spec, "--offline", "--fallback", fallback)
    assert (code, out.split(",")[0].strip()) == (0, "./model")
    assert error.startswith(
        "owner/model can't be fetched from the hub, so fallback.yaml is run in place of matrix.yaml.\n"
    )


def test_the_embedded_spec_is_the_default_matrix_on_a_small_model(command, tmp_path):
    assert command("init", "new", "--embedded")[0] == 0
    embedded, default = load_spec(tmp_path / "new/matrix.yaml"), load_spec(SPECS / "default.yaml")
    differing = {"model": True, "adapters": {"ticket-router"}}
    assert (embedded.file.model_dump(exclude=differing), embedded.cases) == (
        default.file.model_dump(exclude=differing),
        default.cases,
    )
    assert sum(file.stat().st_size for file in (tmp_path / "new/embedded").rglob("*")) < 3_000_000


def test_the_help_has_every_command_and_the_options_of_check_under_a_job(command):
    grouped = [name for names in COMMAND_GROUPS.values() for name in names]
    assert sorted(grouped) == sorted(typer.main.get_command(app).commands)
    help_text = command("check", "--help")[1]
    assert re.search(r"^Your server:\n  --serve ", help_text, re.MULTILINE)
    assert re.findall(r"^  (--[\w-]+)", help_text.partition(f"{OTHER_OPTIONS}:")[2], re.MULTILINE) == ["--help"]
