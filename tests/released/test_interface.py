"""What a program written against release 0.1.0 relies on: its functions, arguments, flags and JSON.

It passes on that release. Never edit it: a later release's additions get tests of their own.
"""

import contextlib
import dataclasses
import inspect
import json
import re

import pytest

from lora_parity import api

SPEC = """
adapters: {a: good}
checks: [tokens, base, adapter, greedy]
stress: none
cache_limit: 40G
reference: {engine: transformers, packages: {peft: 0.5.0, lib: '1.0'}}
matrix: [{engine: hf, packages: {peft: 0.5.0, lib: ['1.1', '1.2']}, env: {FAULTS: adapter if lib > 1.1}}]
"""
KEYWORDS = {
    "load_spec": ("path", "device runtime checks executor jobs cache_limit"),
    "run": ("spec out", "shard refresh offline listener"),
    "bisect": ("spec out", "package good bad every crash adapter repo listener"),
    "isolate": ("spec out", "good bad narrow listener"),
    "read_results": ("folder", ""),
    "sentences": ("matrix", ""),
}
RUNNING = "out device gpus runtime jobs executor cache-limit refresh json"
FLAGS = {
    "init": "json",
    "plan": "device gpus runtime executor refresh json",
    "build": "device runtime refresh json",
    "run": f"{RUNNING} strict shard offline",
    "bisect": f"{RUNNING} package good bad all exhaustive on check adapter repo wheel-url",
    "isolate": f"{RUNNING} good bad no-bisect on check adapter",
    "report": "out against strict redact keep format json",
    "explain": "json",
    "repro": "out adapter json",
    "doctor": "json",
    "cache": "json",
    "cache prune": "limit all json",
    "schema": "",
    "base-image": "again json",
}
MATRIX = "format tool subject reference tolerances cells boundaries pairs runs groups since apart redacted"
CELL = """id label engine adapter reference axes lock hardware shims date packages settings status failed_checks
    not_measured reason checks loaded evidence cause risks calibrated sources setup follows profile outputs also"""
BOUNDARY = "axis package from to exact change check adapter also_moved cells reason agreeing cause"
SEARCH = "job good bad checks adapters tried pin remove notes package candidates causes changes"


def lacking(document, keys):
    return set(keys.split()) - document.keys()


@pytest.fixture
def printed(command):
    def call(*arguments):
        code, out, error = command(*arguments, "--json")
        assert code == 0, error
        return json.loads(out)

    return call


@pytest.mark.parametrize("name", KEYWORDS)
def test_each_function_takes_its_arguments(name):
    positional, keywords = map(str.split, KEYWORDS[name])
    signature = inspect.signature(getattr(api, name))
    assert list(signature.bind(*positional, **dict.fromkeys(keywords)).arguments)[: len(positional)] == positional


@pytest.mark.parametrize("name", FLAGS)
def test_each_command_takes_its_flags(command, name):
    code, text, _ = command(*name.split(), "--help")
    assert (code, set(FLAGS[name].split()) - set(re.findall(r"--([a-z-]+)", text))) == (0, set())


def test_the_errors_have_their_exit_codes():
    assert [(kind.exit_code, issubclass(kind, api.ParityError)) for kind in (api.InputError, api.JobError)] == [
        (2, True),
        (3, True),
    ]


def test_a_run_from_python(project, tmp_path):
    heard = []

    class Mine:
        def note(self, text):
            heard.append(text)

        @contextlib.contextmanager
        def step(self, title):
            heard.append(title)
            yield heard.append

    spec = api.load_spec(str(project.spec(SPEC)), runtime="venv", jobs=2, cache_limit="1.5Gi")
    assert isinstance(spec, api.Spec) and (len(spec.cases), spec.checks[0]) == (2, "tokens")
    matrix = api.run(spec, str(tmp_path / "out"), listener=Mine())
    assert any("starting" in line for line in heard)
    assert isinstance(matrix, api.Matrix) and matrix.fails and matrix.runs == {"executed": 3, "cached": 0}
    assert (matrix.subject["cases"]["count"], matrix.reference["engine"]) == (2, "hf")

    cell, (boundary,) = matrix.cells[-1], matrix.boundaries
    assert isinstance(cell, api.Cell) and isinstance(boundary, api.Boundary)
    assert (cell.status, cell.failed_checks, cell.settings["dtype"]) == ("differs", ["adapter", "greedy"], "float32")
    finding = cell.checks["adapter"]
    assert (finding.status, finding.figures["mean_abs"], finding.reason) == ("differs", 1, cell.reason)
    assert (cell.checks["greedy"].cause.kind, cell.checks["greedy"].cause.advice) == ("follows", "")
    assert (boundary.before, boundary.after, boundary.change) == ("1.1", "1.2", "breaks")
    assert dataclasses.asdict(dataclasses.replace(cell, label="mine"))["label"] == "mine"
    assert api.sentences(matrix)[0].startswith("lib 1.1 → 1.2 breaks `adapter` for adapter a")
    stored = json.loads((tmp_path / "out/matrix.json").read_text())
    assert api.read_results(tmp_path / "out/matrix.json").to_json() == matrix.to_json() == stored

    found = api.bisect(spec, tmp_path / "bisect", package="lib", good="1.1", bad="1.2")
    assert isinstance(found, api.SearchResult) and found.search.pin == ["lib==1.1"]
    assert (found.boundaries[0].blame.cause, found.search.tried[1].verdict) == ("package", "differs")


def test_the_json_of_each_command(printed, command, project, tmp_path):
    spec = project.spec(SPEC)
    plan = printed("plan", spec)
    assert not lacking(plan, "format subject cells locks runs disk") and plan["runs"] == {"planned": 3, "cached": 0}
    assert not lacking(plan["cells"][0], "id label engine adapter reference axes lock packages settings status reason")
    assert not lacking(printed("build", spec)["runs"][0], "label device lock status reason imported cuda")

    matrix = printed("run", spec, "--out=out")
    cell = matrix["cells"][-1]
    assert (matrix["format"], [cell["id"] for cell in plan["cells"]]) == (1, [cell["id"] for cell in matrix["cells"]])
    assert not lacking(matrix, MATRIX) | lacking(cell, CELL) | lacking(matrix["boundaries"][0], BOUNDARY)
    assert not lacking(cell["checks"]["adapter"], "status reason cause mean_abs max_abs tokens tolerance effect")
    assert not lacking(cell["cause"], "kind text advice")
    assert not lacking(cell["settings"], "dtype device cuda runtime python generation settings options env force")
    record = json.loads((tmp_path / "out" / cell["evidence"]["adapter_scores"]).read_text())
    assert not lacking(record, "outcome items reason lacking loaded warnings imported pieces calls date format")
    assert command("run", spec, "--strict")[0] == 1

    explained = printed("explain", "out", cell["id"])
    assert not lacking(explained, "cell reference worst_cases settings lock warnings") and explained["cell"] == cell
    assert not lacking(explained["worst_cases"][0], "check case position sides")
    assert not lacking(printed("repro", "out", "--out=repro"), "folder cell check cases limit files")
    assert printed("report", "out", "--against=out", "--out=site")["since"]["news"] == []
    assert not lacking(printed("cache"), "path environments bytes")
    assert not lacking(printed("doctor")["can"], "index venv docker cuda hf vllm sglang")
    assert printed("init", "new") == {"spec": "new/matrix.yaml"}

    (tmp_path / "good.txt").write_text("lib==1.1")
    (tmp_path / "bad.txt").write_text("lib==1.2")
    found = printed("isolate", spec, "--good=good.txt", "--bad=bad.txt")
    assert not lacking(found, f"{MATRIX} probes") | lacking(found["search"], SEARCH)
    assert not lacking(found["boundaries"][0], f"{BOUNDARY} figures hidden_by blame command commit")
    assert found["culprits"] == [{"package": "lib", "from": "1.1", "to": "1.2"}]
