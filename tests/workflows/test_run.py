"""The orchestrator from spec to report, with real uv, venvs and processes, and with a fake engine."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time

import pytest

from lora_parity.core.errors import InputError, JobError
from lora_parity.reports.markdown import markdown_report
from lora_parity.reports.sentences import sentences
from lora_parity.reports.terminal import terminal_report
from lora_parity.spec.load import load_spec
from lora_parity.workflows.plan import plan
from lora_parity.workflows.run import run
from support.fixtures import REFERENCE


def statuses(matrix):
    return {(cell.label, cell.adapter): cell.status for cell in matrix.cells if not cell.reference}


def test_a_matrix_names_the_boundary_and_a_rerun_starts_nothing(run_spec, tmp_path, cache, index_server, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "secret")
    text = "adapters: {a: good}\nmatrix: [{engine: vllm, packages: {vllm: [1.0.0, 1.1.0]}}]"
    matrix = run_spec(text)
    written = json.loads((tmp_path / "out/matrix.json").read_text())
    assert (written["format"], written["runs"]) == (1, {"executed": 3, "cached": 0})
    assert [cell["failed_checks"] for cell in written["cells"]] == [[], [], ["adapter", "greedy"]]
    assert written["cells"][2]["checks"]["adapter"]["mean_abs"] == 0.5
    (boundary,) = written["boundaries"]
    expected = {"axis": "packages.vllm", "from": "1.0.0", "to": "1.1.0", "exact": True, "change": "breaks"}
    assert boundary.items() >= (expected | {"check": "adapter", "also_moved": ["transformers"]}).items()
    assert sentences(matrix)[0].startswith("vllm 1.0.0 → 1.1.0 breaks `adapter` for adapter a:")
    evidence = {name: (tmp_path / "out" / path).read_text() for name, path in written["cells"][2]["evidence"].items()}
    assert "vllm==1.1.0" in evidence["lock"]
    assert json.loads(evidence["greedy"])["imported"] == ["fake-engine"]
    assert "HF_HUB_OFFLINE" in evidence["log"] and "HF_TOKEN" not in evidence["log"]

    shutil.rmtree(cache.root / "venvs")
    index_server.asked.clear()
    again = run_spec(text)
    assert (again.runs, again.cells) == ({"executed": 0, "cached": 3}, matrix.cells)
    assert not index_server.asked and not (cache.root / "venvs").exists()


def test_records_follow_content_and_not_names(run_spec, project, cache):
    def stored():
        return len(list((cache.root / "records").iterdir()))

    first = run_spec("adapters: {a: good}")
    before = stored()
    project.adapter("copy")
    assert run_spec("adapters: {renamed: copy}").runs["executed"] == 0
    project.adapter("copy", shift=2.0)
    assert run_spec("adapters: {a: good, b: copy}").cells[0].id == first.cells[0].id
    assert stored() == before + 9  # The new adapter's scores, 5 of them on stress cases; `greedy`; and 2 for `batch`.
    next((cache.root / "records").iterdir()).write_text("{damaged")
    mended = run_spec("adapters: {a: good, b: copy}")
    assert (mended.runs["executed"], [cell.status for cell in mended.cells]) == (1, ["agree", "agree"])


def test_no_failure_stops_the_other_cells_and_only_refusals_are_kept(run_spec, project):
    for behaviour in ("kill", "refuse", "refused everywhere"):
        project.adapter(behaviour, behaviour=behaviour)
    text = """
adapters: {kill: kill, refuse: refuse, nowhere: refused everywhere, good: good}
matrix:
  - {engine: sglang, env: {FAKE: no-start}}
  - {engine: [vllm, sglang], packages: {vllm: 1.0.0, sglang: 1.0.0}}
  - {engine: vllm, cuda: 12.1, packages: {vllm: 1.2.0}}
  - {engine: vllm, packages: {vllm: 1.0.0}}
"""
    matrix = run_spec(text)
    assert [cell.status for cell in matrix.cells] == [
        *("agree", "agree", "unsupported", "agree"),
        *["crashed"] * 4,
        *["unresolvable"] * 8,
        *["skipped"] * 4,
        *("crashed", "unsupported", "unsupported", "agree"),
    ]
    assert matrix.cells[4].reason == "ImportError: this release is broken"
    assert "killed by SIGKILL" in matrix.cells[-4].reason
    assert matrix.cells[-3].not_measured == ["adapter", "greedy", "batch"]
    assert run_spec(text).runs == {"executed": 2, "cached": 1}


def test_a_hung_engine_times_out_and_is_ended(run_spec, project, tmp_path):
    project.adapter("hang", behaviour="hang")
    matrix = run_spec("timeout: 1.5\nadapters: {hang: hang, good: good}\nmatrix: [{engine: sglang}]")
    assert statuses(matrix) == {("sglang", "hang"): "timeout", ("sglang", "good"): "agree"}
    log = (tmp_path / "out" / matrix.cells[-1].evidence["log"]).read_text()
    with pytest.raises(ProcessLookupError):
        os.kill(int(re.search(r"hanging in process (\d+)", log)[1]), 0)


def test_a_pair_is_named(run_spec):
    packages = "{torch: 2.5.0, transformers: [5.0.0, 5.1.0], peft: [0.5.0, 0.6.0]}"
    matrix = run_spec(f"adapters: {{a: good}}\nmatrix: [{{engine: hf, packages: {packages}}}]")
    assert sentences(matrix)[0].startswith("peft 0.6.0 and transformers 5.1.0 break `adapter` for adapter a only")


def test_other_prompt_ids_pollute_no_later_check(run_spec, project):
    (project.folder / "cases.jsonl").write_text('{"prompt": "x"}\n' * 40)
    cell = run_spec("generation: {max_new_tokens: 1}\nmatrix: [{engine: sglang, env: {FAKE: bos}}]").cells[-1]
    assert (cell.adapter, cell.failed_checks) == (None, ["tokens"])
    assert cell.checks["tokens"].figures["own_output"] == {f"case-{number}": "C" for number in range(1, 41)}


def test_users_text_stays_text(run_spec, project):
    project.adapter("idle", shift=0.0)
    matrix = run_spec('adapters: {"<b>|*x*\\e[2J": idle}')
    assert "\x1b" not in terminal_report(matrix) + markdown_report(matrix)
    assert r"| \<b\>\|\*x\*\\x1b\[2J |" in markdown_report(matrix)
    assert re.fullmatch(r"[\w.-]+", matrix.cells[0].id)


def test_a_reference_that_cannot_run_ends_the_job(project, tmp_path):
    spec = load_spec(project.spec("reference: {engine: hf, env: {FAKE: no-start}}"))
    with pytest.raises(JobError, match=r"matrix.yaml:3: the reference.*this release is broken\nIts log is"):
        run(spec, tmp_path / "out")


def test_results_never_replace_other_files(run_spec, tmp_path):
    (tmp_path / "out/evidence").mkdir(parents=True)
    with pytest.raises(InputError, match="is not from lora-parity"):
        run_spec("")


def test_plan_builds_nothing_and_knows_what_is_cached(run_spec, project, cache):
    text = REFERENCE + "matrix: [{engine: sglang}, {engine: vllm, packages: {vllm: 1.0.0, torch: 2.1.0}}]"
    before = plan(load_spec(project.spec(text)))
    assert [cell["status"] for cell in before["cells"]] == ["planned", "planned", "unresolvable"]
    assert before["disk"]["needed_bytes"] > 0 and not (cache.root / "venvs").exists()
    matrix = run_spec("")
    after = plan(load_spec(project.spec(text)))
    assert [cell["status"] for cell in after["cells"]] == ["cached", "planned", "unresolvable"]
    assert after["cells"][0]["id"] == matrix.cells[0].id


def test_an_interruption_exits_with_130_and_ends_the_engine(project, tmp_path, cache):
    project.adapter("hang", behaviour="hang")
    spec = project.spec("adapters: {a: hang}\nreference: {engine: hf, env: {FAKE: everywhere}}")
    with subprocess.Popen([sys.executable, "-m", "lora_parity", "run", spec, "--out", tmp_path / "out"]) as process:
        found = None
        while found is None and process.poll() is None:
            time.sleep(0.05)
            found = re.search(r"process (\d+)", "".join(log.read_text() for log in cache.root.glob("logs/*")))
        process.send_signal(signal.SIGTERM)
    assert process.returncode == 130
    with pytest.raises(ProcessLookupError):
        os.kill(int(found[1]), 0)
