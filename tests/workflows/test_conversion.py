"""An engine that converts its files first is added with one module and one row."""

import pytest

from lora_parity.core.engines import ENGINES, Engine
from lora_parity.core.packages import Packages
from support import converting_engine
from support.added_engines import added_to_harness

SPEC = "checks: [base, adapter]\nstress: none\nadapters: {a: lora}\n"


@pytest.fixture(autouse=True)
def added(monkeypatch, tmp_path, project):
    with added_to_harness(converting_engine, tmp_path, monkeypatch) as mine:
        row = Engine(mine, Packages("lib", ("lib", "transformers", "torch")), convert=mine.convert)
        monkeypatch.setitem(ENGINES, "mine", row)
        project.adapter("lora", r=1, lora_alpha=16)
        yield


def conversions(cache):
    """Each converted file in the cache, with the time at which it was written."""
    return {(file, file.stat().st_mtime_ns) for file in cache.root.glob("converted/*/*")}


def test_files_are_converted_once_and_the_engine_is_judged_on_them(run_spec, project, cache):
    _, sound, lossy = run_spec(SPEC + "matrix: [{engine: mine}, {engine: mine, settings: {quantization: awq}}]").cells
    first = conversions(cache)
    assert (sound.status, len(first)) == ("agree", 4)
    assert (lossy.status, lossy.cause.code, lossy.cause.fields["factor"]) == ("differs", "adapter_scaled", 0.5)

    (project.folder / "cases.jsonl").write_text('{"prompt": "another case"}\n')
    again = run_spec(SPEC + "matrix: [{engine: mine}]")
    assert (again.runs["executed"], again.cells[1].status, conversions(cache)) == (2, "agree", first)

    project.adapter("lora", r=1, lora_alpha=32)
    assert run_spec(SPEC + "matrix: [{engine: mine}]").cells[1].status == "agree"
    assert [file.name for file, _ in conversions(cache) - first] == ["adapter_config.json"]


def test_a_conversion_that_fails_is_not_blamed_on_the_engines_answers(run_spec, project):
    project.adapter("lora", r=1, lora_alpha=16, behaviour="unconvertible")
    cell = run_spec(SPEC + "matrix: [{engine: mine}]").cells[1]
    assert cell.status == "not_run"
    assert "the adapter lora could not be converted" in cell.reason and "no such tensor" in cell.reason
