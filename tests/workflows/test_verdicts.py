"""Calibration, trials, stress cases and `explain` as whole jobs, with the fake engine."""

import json
import shutil

import pytest

from lora_parity.reports.markdown import markdown_report
from lora_parity.reports.sentences import sentences
from lora_parity.reports.terminal import terminal_report
from lora_parity.workflows.judging import Judging
from support import matrices

HALVED = "adapters: {a: lora}\nmatrix: [{engine: vllm, packages: {vllm: [1.0.0, 1.1.0]}}]\n"


@pytest.fixture(autouse=True)
def longer_cases(project):
    project.adapter("lora", r=1, lora_alpha=16)
    (project.folder / "cases.jsonl").write_text('{"prompt": "one <b>\\u001b[2J", "expected": "x"}\n{"prompt": "two"}\n')


def test_half_precision_is_judged_by_the_references_own_noise(run_spec):
    matrix = run_spec("adapters: {a: lora}\nmatrix: [{engine: sglang, dtype: [float16, bfloat16]}]")
    assert [(cell.status, cell.calibrated) for cell in matrix.cells] == [("agree", True)] * 3
    assert [cell.checks["base"].figures["tolerance"]["max_abs"] for cell in matrix.cells] == [0.005, 0.016, 0.16]
    noise = {"adapter": "a", "against": "float32", "mean_abs": 0.04, "max_abs": 0.04}
    assert (matrix.tolerances["bfloat16"]["noise"], matrix.runs) == ([noise], {"executed": 3, "cached": 0})


@pytest.mark.parametrize(
    ("fits", "engine", "source"), [(True, "hf", "measured"), (False, "hf", "spread"), (False, "sglang", "default")]
)
def test_a_reference_in_half_precision_is_calibrated_as_well_as_can_be(run_spec, monkeypatch, fits, engine, source):
    monkeypatch.setattr(Judging, "has_float32", lambda _: fits)
    text = "matrix: [{engine: sglang, dtype: bfloat16, env: {X: 1}}]"
    matrix = run_spec(text, f"reference: {{engine: {engine}, dtype: bfloat16}}\n")
    assert matrix.cells[1].checks["base"].figures["tolerance"]["source"] == source
    assert matrix.cells[1].calibrated != any(line.startswith("Uncalibrated") for line in sentences(matrix))
    assert matrix.cells[1].calibrated == (source != "default")


def test_a_scale_is_named_by_trial_and_changing_a_tolerance_starts_no_engine(run_spec):
    loose = run_spec(HALVED + "tolerances: {fp32: {mean_abs: 9, max_abs: 9, slope: 9}}")
    assert [cell.status for cell in loose.cells] == ["agree"] * 3
    matrix = run_spec(HALVED)
    assert matrix.runs == run_spec(HALVED + "tolerances: {fp32: {mean_abs: 1e-9}}").runs == {"executed": 0, "cached": 3}
    assert matrix.cells[2].cause.text.startswith("this run scales the adapter by about 0.5;")
    assert matrix.boundaries[0].cause.text.startswith("vllm 1.1.0 scales the adapter by about 0.5;")


def test_a_stress_case_is_a_latent_risk_unless_the_spec_is_strict(run_spec):
    text = "matrix: [{engine: sglang, env: {FAKE: [none, window]}}]\n"
    assert not run_spec(text).cells[2].risks
    matrix = run_spec(text + "stress: all")
    cell = matrix.cells[2]
    assert (cell.status, matrix.boundaries) == ("agree", [])
    assert [(risk.case, risk.check) for risk in cell.risks] == [
        ("past-256-tokens", "base"),
        ("past-1024-tokens", "base"),
    ]
    assert "begins at position 256" in markdown_report(matrix).partition("Latent risks")[2]
    (line,) = (line for line in terminal_report(matrix).splitlines() if "risk" in line)
    assert "`base` on past-256-tokens and past-1024-tokens" in line
    strict = run_spec(text + "stress: {cases: all, strict: true}")
    assert (strict.cells[2].failed_checks, strict.cells[2].cause.kind) == (["base"], "position")
    assert (strict.boundaries[0].check, strict.runs["executed"]) == ("base", 0)


def test_a_stress_case_that_the_model_has_no_room_for_is_left_out(run_spec, project):
    (project.folder / "model/config.json").write_text('{"max_position_embeddings": 1024}')
    evidence = run_spec("stress: all").cells[0].evidence
    assert [name for name in evidence if "past" in name and "scores" in name] == ["stress/past-256-tokens/base_scores"]


def test_sampling_and_a_choice_task(run_spec, project):
    (project.folder / "cases.jsonl").write_text('{"question": "Which?", "choices": ["z", "a"], "answer": 1}')
    matrix = run_spec("checks: [sampling, task]\nmatrix: [{engine: sglang}, {engine: sglang, generation: {top_k: 2}}]")
    assert [cell.failed_checks for cell in matrix.cells] == [[], [], ["sampling"]]
    assert (matrix.cells[2].cause.kind, matrix.cells[1].checks["task"].figures["accuracy"]) == ("settings", 1)


def test_an_adapters_problem_is_told_before_any_run(project, command, tmp_path):
    (project.folder / "lora/adapter_model.safetensors").write_bytes(b"")
    spec = project.spec("adapters: {a: lora}\nreference: {engine: hf, env: {FAKE: no-start}}")
    code, _, error = command("--verbose", "run", spec)
    assert code == 3
    assert error.index("Adapter a: the adapter's adapter_model.safetensors holds no") < error.index("starting")
    assert "holds no weights" in command("plan", spec)[2]


def test_explain_needs_only_the_result_folder(run_spec, command, tmp_path, cache):
    run_spec(HALVED)
    shutil.rmtree(cache.root)
    code, text, _ = command("explain", "out", "vllm-1.1")
    assert (code, "\x1b" in text) == (0, False)
    for part in ("Diagnosis: this run scales", "slope 0.50", "o[[n]]e <b>\\x1b[2", "top tokens, this run"):
        assert part in text
    found = json.loads(command("explain", "out", "--json")[1])
    assert {"name": "transformers", "reference": "5.0.0", "cell": "5.1.0"} in found["lock"]
    assert found["warnings"] == {"reference": [], "cell": ["this is not transformers"]}
    code, _, error = command("explain", "out", "vllm")
    assert (code, error.count("vllm-1.")) == (2, 2)


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        ({"format": 2}, "has format 2"),
        ({"cells": [{"id": "x"}]}, "is damaged"),
        ({"cells": []}, "is not a result"),
        ({"cells": [matrices.cell("0.1", id="x", evidence={"a": "../a.json"}).to_json()]}, "outside the folder"),
        ({"cells": [matrices.cell("0.1", id="x", evidence={"a": "evidence/a.json"}).to_json()]}, "a.json is missing"),
    ],
)
def test_explain_says_what_is_wrong_with_a_folder(command, tmp_path, edit, cause):
    (tmp_path / "matrix.json").write_text(json.dumps(matrices.matrix(matrices.cell("0.1")).to_json() | edit))
    code, _, error = command("explain", ".", "x")
    assert (code, cause in error) == (2, True), error


def test_only_the_stress_case_that_ends_an_engine_is_blamed_for_it(run_spec):
    cell = run_spec("adapters: {a: lora}\nstress: all\nmatrix: [{engine: sglang, env: {FAKE: long}}]").cells[1]
    assert [(risk.case, risk.check) for risk in cell.risks if risk.code == "engine_ended"] == [
        ("past-256-tokens", "adapter")
    ]


def test_a_reference_that_a_stress_case_ends_still_answers_trials(run_spec):
    reference = "reference: {engine: hf, packages: {transformers: 5.0.0, peft: 0.5.0}, env: {FAKE: long}}\n"
    cell = run_spec(HALVED + "stress: all", reference).cells[2]
    assert (cell.cause.code, cell.cause.fields["factor"]) == ("adapter_scaled", 0.5)
