"""What goes wrong around a run, with real processes and a fake engine."""

import json
import os
import shlex
import socket
import subprocess

import pytest

from lora_parity.core.errors import JobError
from support.fixtures import REFERENCE
from support.processes import COMMAND, alive, eventually, logged, signalled

LIGHT = "adapters: {a: good}\nchecks: [base, adapter]\nstress: none\n"
SPEC = f"""{LIGHT}
reference: {{engine: hf, env: {{FAKE: worker}}}}
matrix: [{{engine: hf, packages: {{lib: '1.0'}}, env: {{FAKE: worker}}}}]
"""
#: A function, and the call of it after which the signal comes.
POINTS = {
    "resolving": ("envs.uv", "Uv.compile", 1),
    "building": ("envs.uv", "Uv.install", 1),
    "running": ("runner.process", "LocalProcess.ask", 3),
    "writing": ("results.folder", "_write_evidence", 1),
}


def records(cache):
    return {path.name: path.read_bytes() for path in cache.root.glob("records/*.json")}


def engines(cache):
    return [pid for pair in logged(cache, r"worker (\d+) of process (\d+)") for pid in pair]


@pytest.mark.parametrize(("signal", "code"), [("SIGINT", 130), ("SIGKILL", -9)])
@pytest.mark.parametrize("phase", POINTS)
def test_after_a_signal_the_same_command_resumes(command, project, cache, tmp_path, phase, signal, code):
    arguments = ["run", project.spec(SPEC), "--runtime=venv", "--out", tmp_path / "out", "--json"]
    ended = signalled(signal, POINTS[phase], *arguments)
    assert (ended.returncode, "Traceback" in ended.stderr) == (code, False)
    finished, started = records(cache), engines(cache)
    assert len(finished) >= 2 * (phase in ("running", "writing"))
    if (phase, signal) == ("running", "SIGKILL"):
        assert any(map(alive, started))
    else:
        eventually(lambda: not any(map(alive, started)))

    code, out, _ = command(*arguments)
    assert (code, [cell["status"] for cell in json.loads(out)["cells"]]) == (0, ["agree", "agree"])
    assert records(cache).items() >= finished.items()
    eventually(lambda: not any(map(alive, started + engines(cache))), 5)
    left = [*cache.root.glob("venvs/.*"), *cache.root.glob("started/*"), *tmp_path.glob("out/.*")]
    assert left == []


def test_ctrl_c_ends_the_engines_of_all_threads(project, cache):
    project.adapter("hang", behaviour="hang")
    text = "adapters: {a: hang}\njobs: 2\nmatrix: [{engine: hf, env: {FAKE: [1, 2, 3]}}]"
    with subprocess.Popen([*COMMAND, "run", project.spec(REFERENCE + text)], cwd=project.folder) as process:
        try:
            hanging = eventually(lambda: len(found := logged(cache, r"hanging in process (\d+)")) == 2 and found)
        finally:
            process.terminate()
    assert (process.returncode, [alive(pid) for pid in hanging]) == (130, [False, False])


def test_two_invocations_on_one_cache_do_each_run_once(project, tmp_path):
    spec = project.spec(SPEC)
    both = [
        subprocess.Popen([*COMMAND, "run", spec, "--json", "--out", tmp_path / out], stdout=subprocess.PIPE)
        for out in "ab"
    ]
    one, other = (json.loads(process.communicate()[0]) for process in both)
    assert one["cells"] == other["cells"] and {cell["status"] for cell in one["cells"]} == {"agree"}
    assert one["runs"]["executed"] + other["runs"]["executed"] == 2


def test_a_record_that_is_still_json_but_changed_is_measured_again(run_spec, cache):
    first = run_spec(LIGHT + "matrix: [{engine: sglang}]")
    path = next(path for path in cache.root.glob("records/*") if '"logprobs": [-1' in path.read_text())
    path.write_text(path.read_text().replace('"logprobs": [-1', '"logprobs": [-2'))
    again = run_spec(LIGHT + "matrix: [{engine: sglang}]")
    assert (again.runs["executed"], [c.checks for c in again.cells]) == (1, [c.checks for c in first.cells])


@pytest.mark.parametrize("lost", ["bin/python", "lib/*/*/fake_engine.py", "lib/*/*/fake_engine-*/RECORD"])
def test_a_damaged_venv_is_mended(run_spec, project, cache, lost):
    run_spec(LIGHT)
    next(cache.root.glob(f"venvs/*/{lost}")).unlink()
    project.adapter("good", shift=3.0)
    assert [cell.status for cell in run_spec(LIGHT).cells] == ["agree"]


def test_an_index_that_is_down_is_no_verdict(run_spec, index_server, monkeypatch, tmp_path):
    monkeypatch.setenv("UV_CACHE_DIR", str(tmp_path / "uv"))
    text = LIGHT + "matrix: [{engine: sglang, packages: {sglang: 1.0.0}}]"
    with socket.socket() as closed, monkeypatch.context() as down:
        closed.bind(("127.0.0.1", 0))
        down.setenv("UV_DEFAULT_INDEX", f"http://127.0.0.1:{closed.getsockname()[1]}/simple")
        with pytest.raises(JobError, match="The package index did not answer"):
            run_spec(text)
    run_spec(LIGHT)
    for path in ("/simple/transformers/", "/files/sglang-1.0.0-py3-none-any.whl"):
        monkeypatch.setenv("UV_CACHE_DIR", str(tmp_path / str(len(path))))
        with monkeypatch.context() as failing:
            failing.setitem(index_server.failing, path, 503)
            assert run_spec(text).cells[1].status == "not_run"
    assert run_spec(text).cells[1].status == "agree"


def test_a_hub_that_is_down_ends_the_job_and_nothing_is_kept(project, cache):
    spec = project.spec(REFERENCE)
    spec.write_text(spec.read_text().replace("./model", "owner/model"))
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{closed.getsockname()[1]}", "HF_HUB_OFFLINE": "0"}
        done = subprocess.run([*COMMAND, "plan", spec], env=os.environ | hub, capture_output=True, text=True)
    assert (done.returncode, list(cache.root.glob("hub/*"))) == (3, [])
    assert "`owner/model` could not be fetched from the hub" in done.stderr


def test_an_engine_that_meets_a_full_disk_is_not_run_and_not_kept(run_spec, project):
    project.adapter("full", behaviour="full disk")
    for _ in range(2):
        cell = run_spec("adapters: {a: full}\nchecks: [adapter]\nmatrix: [{engine: sglang}]").cells[1]
        assert (cell.status, cell.reason[:16]) == ("not_run", "the disk is full")


def test_a_full_disk_is_named_and_the_command_resumes_once_there_is_room(project, cache, tmp_path):
    cache.root.mkdir()
    project.adapter("other", shift=2.0)
    one = shlex.quote(str(project.spec(SPEC).rename(project.folder / "one.yaml")))
    two = shlex.quote(str(project.spec(SPEC.replace("a: good", "a: good, b: other"))))
    run = f"{shlex.join(COMMAND)} run --runtime venv --strict --out {tmp_path}/out"
    script = f"""
    mount -t tmpfs -o size=32m none {cache.root} && {run} {one} || exit
    ls {cache.root}/records >before; cat /dev/zero >{cache.root}/filler
    {run} {two} 2>full; echo $? >code; ls {cache.root}/records >after
    rm {cache.root}/filler; {run} {two}
    """
    subprocess.run(["unshare", "--map-root-user", "--mount", "sh", "-c", script], cwd=tmp_path, check=True)
    before, after, code, said = ((tmp_path / name).read_text() for name in ("before", "after", "code", "full"))
    assert (before, code, "The disk is full" in said, "Traceback" in said) == (after, "3\n", True, False)


def test_a_specs_text_reaches_no_shell_and_a_pickled_adapter_is_not_run(run_spec, project, cache, tmp_path):
    mark = tmp_path / "ran"
    text = f"$(touch {mark}); `touch {mark}`"
    (project.folder / "good/adapter_model.safetensors").unlink()
    (project.folder / "good/adapter_model.bin").write_bytes(f"cos\nmkdir\n(V{mark}\ntR.".encode())
    entry = {
        "engine": "hf",
        "packages": {"peft": "0.5.0"},
        "env": {"FAKE": "confined", "VALUE": text},
        "options": {"hf": {text: text}},
    }
    matrix = run_spec(f"adapters: {{{json.dumps(text)}: good}}\nmatrix: [{json.dumps(entry)}]")
    assert (matrix.cells[1].cause.code, mark.exists()) == ("adapter_unreadable", False)
    assert logged(cache, "value: (.*)") == [f"{text} { {text: text} }"]


def test_a_case_that_is_too_long_is_named(command, project):
    (project.folder / "model/config.json").write_text('{"max_position_embeddings": 40}')
    code, _, error = command("run", project.spec(REFERENCE))
    assert code == 2
    assert "matrix.yaml:2: too long for the model's 40 positions, with 32 new tokens: case-2 (10 tokens)." in error
