"""Large measurements are left in the store, and read when they are compared."""

import json
import shutil
import tracemalloc

import pytest

from lora_parity.core.errors import JobError
from lora_parity.runner import store
from lora_parity.workflows import run

SPEC = """
adapters: {a: good, b: other, c: third}
checks: [tokens, base, adapter, greedy]
stress: none
generation: {max_new_tokens: 4}
matrix:
  - {engine: hf, packages: {peft: 0.5.0}, env: {NUMBER: [1, 2, 3]}}
  - {engine: hf, env: {FAKE: window}}
"""


@pytest.fixture(autouse=True)
def many_cases(project):
    prompts = [f"{number} is late again. " * (20 if number == 33 else 2) for number in range(34)]
    (project.folder / "cases.jsonl").write_text("\n".join(json.dumps({"prompt": prompt}) for prompt in prompts))
    project.adapter("other", shift=2.0)
    project.adapter("third", shift=3.0)


def test_the_results_are_the_same_in_less_memory(run_spec, monkeypatch, tmp_path):
    def measured():
        tracemalloc.start()
        try:
            matrix, peak = run_spec(SPEC), tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
        return (matrix, {path.name: path.read_text() for path in tmp_path.glob("out/evidence/records/*")}), peak

    assert [cell.status for cell in run_spec(SPEC).cells] == 12 * ["agree"] + 3 * ["differs"]
    # Now and then Python grows a table of its own by megabytes, but not twice in a row.
    left, less = min(measured(), measured(), key=lambda result: result[1])
    monkeypatch.setattr(store, "MOST_CHARACTERS_IN_MEMORY", 10**9)
    held, more = measured()
    assert left == held
    assert less < more / 2


def test_records_that_vanish_during_a_job_are_named_and_measured_again(run_spec, monkeypatch, cache):
    make_matrix = run.make_matrix
    with monkeypatch.context() as patch, pytest.raises(JobError, match="removed or damaged during the job"):
        patch.setattr(run, "make_matrix", lambda *given: shutil.rmtree(cache.root / "records") or make_matrix(*given))
        run_spec(SPEC)
    assert run_spec(SPEC).runs == {"executed": 5, "cached": 0}
