"""Engines whose servers come from conda-forge or are the user's own, with real uv and rattler on loopback."""

import json
import shutil
import sys

import pytest

from lora_parity import api
from lora_parity.core.engines import ENGINES, Engine
from lora_parity.core.errors import InputError
from lora_parity.core.events import LogListener
from lora_parity.core.packages import LLAMA_CPP, OLLAMA
from lora_parity.envs.index import Index
from lora_parity.envs.programs.converters import FURTHER_REQUIREMENTS
from lora_parity.envs.runtimes import ledger
from lora_parity.reports.locks import FolderEvidence, requirement_lines
from lora_parity.runner.local import LocalExecutor
from lora_parity.runner.planner import make_plan
from lora_parity.spec.pins import read_pins
from support import engine_with_programs
from support.added_engines import added_to_harness
from support.conda_channel import MKL_BYTES, publish_programs, server_script
from support.fixtures import REFERENCE
from support.gpus import plant_gpus
from support.index import publish

SPEC = "checks: [base]\nstress: none\n"


@pytest.fixture(autouse=True)
def added(monkeypatch, tmp_path, index_server):
    publish_programs(index_server, monkeypatch)
    with added_to_harness(engine_with_programs, tmp_path, monkeypatch) as mine:
        monkeypatch.setitem(ENGINES, "llama.cpp", Engine(mine, LLAMA_CPP, serving=True))
        monkeypatch.setitem(ENGINES, "ollama", Engine(mine, OLLAMA, serving=True))
        yield


@pytest.fixture
def spec_of(project):
    return lambda *entries, more="": project.spec(f"{REFERENCE}{SPEC}matrix: [{', '.join(entries)}]\n{more}")


@pytest.fixture
def planned(spec_of, cache):
    """Returns the runs of some entries, as a new command would plan them."""

    def plan(*entries, more=""):
        spec = api.load_spec(spec_of(*entries, more=more))
        new_cache = cache.default()
        executor = LocalExecutor(spec.file, new_cache, LogListener())
        return make_plan(spec, new_cache, executor, LogListener()).runs[1:]

    return plan


def log_of(cell, tmp_path):
    return (tmp_path / "out" / cell.evidence["log"]).read_text()


def own_server(folder, text, name="llama-server"):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / name).write_text(text)
    (folder / name).chmod(0o755)


def test_each_release_runs_its_own_server_and_all_share_one_venv(run_spec, cache, tmp_path):
    _, *cells = run_spec(
        SPEC
        + """matrix:
          - {engine: llama.cpp, packages: {llama.cpp: [8200, 8300]}, env: {WRONG_IF: server >= 8300}}
          - {engine: ollama, packages: {llama-cpp-python: 0.3.1}}"""
    ).cells
    assert [cell.status for cell in cells] == ["agree", "differs", "agree"]
    assert [cell.label for cell in cells[:2]] == ["llama.cpp 8200", "llama.cpp 8300"]
    assert "found: server 8200, converter 0.3.3" in log_of(cells[0], tmp_path)
    assert "found: server 0.24.0, converter 0.3.1" in log_of(cells[2], tmp_path)
    # A conda package has a `python` too.
    (python_line,) = [line for line in log_of(cells[0], tmp_path).splitlines() if line.startswith("python:")]
    assert "/venvs/" in python_line
    assert len(list(cache.root.glob("venvs/*"))) == 2
    copies_of_mkl = list(cache.root.glob("programs/*/lib/libmkl.so"))
    assert len(copies_of_mkl) == 2
    assert not list(cache.root.glob("converters/*/src"))

    lock_file = tmp_path / "out" / cells[0].evidence["lock"]
    for_pip = [line for line in lock_file.read_text().splitlines() if not line.startswith("#")]
    assert "transformers==5.1.0" in for_pip and not any("llama" in line for line in for_pip)
    assert "/llama.cpp-8200-cpu_mkl_0.tar.bz2 sha256:" in lock_file.read_text()
    pins = FolderEvidence(tmp_path / "out").pins(cells[0])
    assert pins == read_pins(lock_file).pins
    assert (pins["llama.cpp"], pins["llama-cpp-python"]) == ("8200", "0.3.3")
    assert "# Not for pip: llama.cpp==8200\n" in requirement_lines(pins)


def test_the_converters_digest_follows_the_converter_and_not_the_server(planned):
    runs = planned(
        "{engine: llama.cpp, packages: {Llama-CPP: '>=8400', llama-cpp-python: [0.3.2, 0.3.3]}}", "{engine: ollama}"
    )
    locks = [run.lock for run in runs]
    assert [lock.pins.get("llama.cpp") for lock in locks] == ["8400", "8400", "8500", "8500", None]
    assert len({lock.digest for lock in locks}) == 5
    assert len({lock.python_side().digest for lock in locks}) == 1
    older, newest, *others = [lock.converter_digest for lock in locks]
    assert older != newest and others == [older, newest, newest]

    swapped = locks[0].swapped(locks[3], ["llama.cpp"])
    assert swapped.digest == locks[2].digest


def test_only_the_converter_that_needs_a_further_package_gets_it(planned, monkeypatch):
    monkeypatch.setitem(FURTHER_REQUIREMENTS, ("llama-cpp-python", "0.3.2"), ("other",))
    runs = planned("{engine: ollama, packages: {llama-cpp-python: [0.3.1, 0.3.2, 0.3.3]}}")
    assert ["other" in run.lock.pins for run in runs] == [False, True, False]


def test_a_release_that_cannot_be_had_says_why(planned, cache):
    assert Index(cache).newest("llama.cpp") == "8500"
    missing, too_new = planned("{engine: llama.cpp, packages: {llama.cpp: [8250, 8000]}}")
    assert (missing.failure.status, too_new.failure.status) == ("unresolvable", "unresolvable")
    assert missing.failure.reason == "conda-forge has no CPU build of llama.cpp 8250. Nearest: 8200 and 8300."
    assert "__glibc" in too_new.failure.reason


def test_a_gpu_gets_the_cuda_build_of_a_release_that_has_one(planned, tmp_path, monkeypatch):
    plant_gpus(tmp_path, monkeypatch, used=[0])
    runs = planned("{engine: llama.cpp, packages: {llama.cpp: [8400, 8500]}}")
    builds = [run.lock.programs["llama.cpp"].builds[0].build for run in runs]
    assert builds == ["cuda121_0", "cpu_mkl_0"]


def test_for_other_engines_ollama_is_the_python_client(planned, index_server, monkeypatch):
    publish(index_server, monkeypatch, ("ollama", "0.4.7", "2024-01-01", []))
    index_server.asked.clear()
    (run,) = planned("{engine: hf, packages: {ollama: 0.4.7}}")
    assert "\nollama==0.4.7\n" in run.lock.text()
    assert not any(path.startswith("/conda") for path in index_server.asked)


@pytest.mark.parametrize("damaged", ["llama.cpp-8500-cpu_mkl_0.tar.bz2", "llama_cpp_python-0.3.3.tar.gz"])
def test_a_download_with_another_hash_is_refused_and_not_blamed(damaged, run_spec, index_server, monkeypatch):
    (path,) = [path for path in index_server.pages if path.endswith(damaged)]
    other_release = path.replace("8500", "8400").replace("0.3.3", "0.3.2")
    with monkeypatch.context() as damage:
        damage.setitem(index_server.pages, path, index_server.pages[other_release])
        cell = run_spec(SPEC + "matrix: [{engine: llama.cpp}]").cells[1]
    assert cell.status == "not_run" and "127.0.0.1" not in cell.reason
    assert run_spec(SPEC + "matrix: [{engine: llama.cpp}]").cells[1].status == "agree"


def test_a_converter_from_before_adapters_is_not_run(run_spec):
    cell = run_spec(SPEC + "matrix: [{engine: ollama, packages: {llama-cpp-python: 0.2.0}}]").cells[1]
    assert cell.status == "not_run" and "0.2.0 has no convert_lora_to_gguf.py" in cell.reason


def test_a_channel_that_does_not_answer_is_named(command, spec_of, index_server, monkeypatch):
    monkeypatch.setenv("CONDA_CHANNEL_ALIAS", index_server.url.replace("/simple", "/conda"))
    for path in index_server.pages:
        if path.startswith("/conda"):
            monkeypatch.setitem(index_server.failing, path, 403)
    code, _, error = command("plan", spec_of("{engine: ollama, packages: {ollama: 0.24.0}}"))
    assert code == 3 and "conda-forge did not answer for ollama" in error


def test_after_build_it_runs_offline_and_pruning_keeps_what_is_shared(command, spec_of, cache, index_server):
    spec = spec_of("{engine: llama.cpp, packages: {llama.cpp: [8200, 8300]}}")

    def needed_bytes():
        return json.loads(command("plan", spec, "--json")[1])["disk"]["needed_bytes"]

    assert needed_bytes() > 0
    built = json.loads(command("build", spec, "--json")[1])
    assert [run["status"] for run in built["runs"]] == ["built"] * 3
    assert needed_bytes() == 0
    assert ledger.bytes_in([cache.root / "programs", cache.root / "conda"]) < 2 * MKL_BYTES

    # A deleted server is installed again from the packages that the cache has.
    next(cache.root.glob("programs/*/bin/llama-server")).unlink()
    index_server.asked.clear()
    cells = json.loads(command("run", spec, "--offline", "--json")[1])["cells"]
    assert [cell["status"] for cell in cells[1:]] == ["agree", "agree"] and index_server.asked == []

    older = next(entry for entry in ledger.entries(cache) if entry.pins.get("llama.cpp") == "8200")
    assert ledger.evict(cache, older)
    unpacked = sorted(folder.name for folder in cache.root.glob("conda/*") if folder.is_dir())
    assert unpacked == ["llama.cpp-8300-cpu_mkl_0", "mkl-2026.0-0"]
    assert [len(list(cache.root.glob(f"{kind}/*"))) for kind in ("programs", "converters", "venvs")] == [1, 1, 2]

    assert command("cache", "prune", "--all")[0] == 0
    assert ledger.bytes_in(cache.root / kind for kind in ("programs", "converters", "conda")) < 1000
    assert [run["status"] for run in json.loads(command("build", spec, "--json")[1])["runs"]] == ["built"] * 3


def test_offline_a_server_that_was_only_planned_is_not_run(command, spec_of, index_server):
    command("build", spec_of("{engine: ollama, packages: {ollama: 0.9.0}}"))
    spec = spec_of("{engine: ollama, packages: {ollama: 0.24.0}}")
    command("plan", spec)
    index_server.asked.clear()
    cell = json.loads(command("run", spec, "--offline", "--json")[1])["cells"][1]
    assert cell["status"] == "not_run" and "--offline forbids" in cell["reason"] and index_server.asked == []


@pytest.mark.parametrize(
    ("package", "good", "bad", "wrong_if", "boundary"),
    [
        ("llama.cpp", "8100", "8500", "server >= 8400", ("8300", "8400")),
        ("llama-cpp-python", "0.3.1", "0.3.3", "converter > '0.3.1'", ("0.3.1", "0.3.2")),
    ],
)
def test_bisect_searches_a_server_or_its_converter(package, good, bad, wrong_if, boundary, command, spec_of, cache):
    spec = spec_of(f'{{engine: llama.cpp, env: {{WRONG_IF: "{wrong_if}"}}}}')
    code, out, error = command("bisect", spec, "--package", package, "--good", good, "--bad", bad, "--json")
    assert code == 0, error
    (step,) = json.loads(out)["boundaries"]
    assert (step["package"], step["from"], step["to"], step["also_moved"]) == (package, *boundary, [])
    assert len(list(cache.root.glob("venvs/*"))) == 2


def test_isolate_tells_the_converter_from_the_server(command, spec_of, tmp_path):
    (tmp_path / "good.txt").write_text("llama.cpp==8100\nllama-cpp-python==0.3.1\n")
    (tmp_path / "bad.txt").write_text("llama.cpp==8500\nllama-cpp-python==0.3.3\n")
    spec = spec_of("{engine: llama.cpp, env: {WRONG_IF: \"converter == '0.3.3'\"}}")
    code, out, error = command("isolate", spec, "--good", "good.txt", "--bad", "bad.txt", "--json")
    assert code == 0, error
    result = json.loads(out)
    verdicts = {change["package"]: change["verdict"] for change in result["search"]["changes"]}
    assert (verdicts["llama-cpp-python"], verdicts["llama.cpp"]) == ("culprit", "cleared")
    assert [(step["from"], step["to"]) for step in result["boundaries"]] == [("0.3.2", "0.3.3")]


def test_the_users_own_server_runs_without_conda_forge(run_spec, project, index_server, tmp_path):
    own_server(project.folder / "build/bin", server_script("9300"))
    index_server.asked.clear()
    cell = run_spec(SPEC + "matrix: [{engine: llama.cpp, environment: {programs: build}}]").cells[1]
    assert (cell.label, cell.status, cell.packages["llama.cpp"]) == ("llama.cpp 9300", "agree", "9300")
    assert "found: server 9300, converter 0.3.3" in log_of(cell, tmp_path)
    assert not any(path.startswith("/conda") for path in index_server.asked)
    api.prune_cache(0)
    assert (project.folder / "build/bin/llama-server").exists()


def test_a_search_keeps_the_users_server_unless_that_is_what_it_searches(command, spec_of, project):
    own_server(project.folder / "own", server_script("9300"))
    wrong_if = "converter == '0.3.3' if server == 9300 else server >= 8300"
    spec = spec_of(f'{{engine: llama.cpp, environment: {{programs: own}}, env: {{WRONG_IF: "{wrong_if}"}}}}')

    def first_bad(package, good, bad):
        _, out, _ = command("bisect", spec, "--package", package, "--good", good, "--bad", bad, "--json")
        return json.loads(out)["boundaries"][0]["to"]

    assert first_bad("llama-cpp-python", "0.3.2", "0.3.3") == "0.3.3"
    assert first_bad("llama.cpp", "8200", "8300") == "8300"


def test_the_lock_follows_the_content_of_the_users_programs(planned, project):
    def lock(path):
        return planned(f"{{engine: llama.cpp, environment: {{programs: {path}}}}}")[0].lock

    own_server(project.folder / "one", server_script("1"))
    shutil.copytree(project.folder / "one", project.folder / "copy")
    first = lock("one")
    assert first.pins["llama.cpp"] == "0+gabc1234"
    assert lock("copy/llama-server").digest == first.digest
    assert str(project.folder) not in first.text()
    (project.folder / "one/libllama.so").write_text("built again")
    rebuilt = lock("one")
    assert rebuilt.digest != first.digest and rebuilt.converter_digest == first.converter_digest


def test_the_users_ollama_is_asked_for_its_version_at_a_closed_port(planned, project, monkeypatch, index_server):
    monkeypatch.setenv("OLLAMA_HOST", f"127.0.0.1:{index_server.server_port}")
    script = f"""#!{sys.executable}
import os, socket
host, port = os.environ["OLLAMA_HOST"].split(":")
reached = socket.socket().connect_ex((host, int(port))) == 0
print("ollama version is 0.1.0" if reached else "Warning: client version is 0.30.2-rc1")
"""
    own_server(project.folder, script, name="ollama")
    (run,) = planned("{engine: ollama, environment: {programs: ollama}}")
    assert run.lock.pins["ollama"] == "0.30.2"


@pytest.mark.parametrize(
    ("entry", "more", "message"),
    [
        ("engine: hf, environment: {programs: own}", "", "whose only engine is `llama.cpp` or `ollama`"),
        ("engine: ollama, environment: {image: mine}", "", "Give your ollama as `{programs: PATH}`"),
        ("engine: ollama, environment: {programs: own}", "", "has no program ollama"),
        ("engine: ollama, environment: {programs: own/llama-server}", "", "this engine needs ollama"),
        ("engine: llama.cpp, environment: {programs: absent}", "", "is not there"),
        ("engine: llama.cpp, environment: {programs: broken}", "", "said `libllama.so: cannot open`"),
        ("engine: llama.cpp, environment: {programs: own}, packages: {llama.cpp: 8200}", "", "can't be pinned too"),
        ("engine: llama.cpp, environment: {programs: own}", "runtime: docker", "takes `--runtime venv`"),
        ("engine: llama.cpp, environment: {programs: own}", "executor: ray", "can't be run on a cluster"),
        ("engine: llama.cpp, packages: {llama.cpp: 'git+file:///x@main'}", "", "builds no commit of llama.cpp"),
    ],
)
def test_what_cannot_work_is_refused_with_its_line(entry, more, message, planned, project):
    own_server(project.folder / "own", server_script("9300"))
    own_server(project.folder / "broken", "#!/bin/sh\necho 'libllama.so: cannot open' >&2\nexit 127\n")
    with pytest.raises(InputError, match=r"matrix\.yaml:6: ") as refusal:
        planned(f"{{{entry}}}", more=more)
    assert message in str(refusal.value)
