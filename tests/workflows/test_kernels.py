"""Which kernels a run takes, and what is said of interpreted ones. tests/integration runs the real ones."""

import dataclasses

import pytest

from lora_parity import api
from lora_parity.envs.quirks import Quirks
from lora_parity.reports.terminal import plan_text, terminal_report
from lora_parity.runner.kernels import interpreted
from support.fixtures import REFERENCE

HEAD = "adapters: {a: good}\nstress: none\n"


@pytest.fixture
def spec(project, monkeypatch):
    """The fake engine needs no shims."""
    applying = Quirks.applying
    monkeypatch.setattr(
        Quirks, "applying", lambda *given: [dataclasses.replace(r, shims=(), kernels=False) for r in applying(*given)]
    )
    return lambda text: api.load_spec(project.spec(REFERENCE + HEAD + text))


def chosen(found):
    return [(cell["settings"]["kernels"], cell["settings"]["dtype"], cell["status"]) for cell in found["cells"][1:]]


def test_left_out_it_is_native_where_that_can_run_the_model(spec, project):
    text = "matrix: [{engine: sglang}, {engine: vllm}]"
    assert chosen(api.plan(spec(text))) == [("native", "float32", "planned")] * 2
    (project.folder / "model/config.json").write_text('{"text_config": {"num_experts": 4}}')
    assert chosen(api.plan(spec(text))) == [("triton", "float16", "planned")] * 2


def test_what_is_asked_for_is_never_replaced(spec):
    found = api.plan(
        spec("matrix: [{engine: vllm, settings: {kernels: [native, triton]}, dtype: [float16, bfloat16]}]")
    )
    assert sorted(chosen(found)) == [
        ("native", "bfloat16", "planned"),
        ("native", "float16", "planned"),
        ("triton", "bfloat16", "skipped"),
        ("triton", "float16", "planned"),
    ]
    assert "runs in float16, not bfloat16" in found["cells"][-1]["reason"]
    assert "GPU kernels, interpreted, for roughly 2 minutes." in plan_text(found)


def test_it_agrees_only_if_a_lora_kernel_ran_and_the_interpreters_failure_is_no_crash(spec, tmp_path):
    entry = "{engine: sglang, settings: {kernels: triton}, env: {FAKE: [kernels, none, interpreter, no-start]}}"
    matrix = api.run(spec(f"matrix: [{entry}]"), tmp_path / "out")
    ran, idle, failed, unstarted = matrix.cells[1:]
    assert (unstarted.status, "this release is broken" in unstarted.reason) == ("skipped", True)
    assert (ran.status, ran.loaded["kernels"]) == ("agree", ["_lora_kernel", "other_kernel"])
    assert (idle.status, "no LoRA kernel ran" in idle.reason) == ("inconclusive", True)
    assert (failed.status, failed.cause, "says nothing of the engine" in failed.reason) == ("skipped", None, True)
    assert "GPU kernels, interpreted: sglang" in terminal_report(matrix)
    assert api.read_results(tmp_path / "out") == matrix


def test_a_full_size_model_gets_fewer_cases_unless_the_spec_says_how_many(spec, project, monkeypatch, tmp_path):
    monkeypatch.setattr(interpreted, "FULL_SIZE", 0)
    (project.folder / "cases.jsonl").write_text("".join(f'{{"prompt": "{n} is the case"}}\n' for n in range(9)))
    text = "matrix: [{engine: sglang, settings: {kernels: [native, triton]}, env: {FAKE: kernels}}]\n"
    matrix = api.run(spec(text), tmp_path / "out")
    assert [(c.status, c.checks["tokens"].figures["cases"], c.not_measured) for c in matrix.cells[1:]] == [
        ("agree", 9, []),
        ("agree", 4, ["batch"]),
    ]
    assert "only the first 4 cases were taken" in terminal_report(matrix)
    assert api.run(spec(text + "max_cases: 9"), tmp_path / "out").cells[2].checks["tokens"].figures["cases"] == 9
