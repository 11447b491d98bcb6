"""Merging results, and comparing them with earlier ones."""

import dataclasses
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lora_parity.analysis.boundaries import find_groups
from lora_parity.core.errors import InputError
from lora_parity.reports.findings import findings
from lora_parity.reports.page.pairs import PairVerdicts
from lora_parity.results.findings import Finding
from lora_parity.results.folder import Results
from lora_parity.results.merging import merge_cells, since
from lora_parity.workflows.publish import report
from support.matrices import MODEL, cell, matrix, written


@pytest.fixture
def merged(tmp_path):
    """Returns a function that writes matrices to folders of their own, and merges those as `report` does."""

    def merge(*matrices, **options):
        folders = [written(tmp_path / f"in-{index}", part, f"log {index}") for index, part in enumerate(matrices)]
        return report(folders, tmp_path / "out", **options)[tmp_path / "out"]

    return merge


def steps(result):
    return [(boundary.before, boundary.after, boundary.change, boundary.exact) for boundary in result.boundaries]


def test_boundaries_are_found_between_cells_from_different_folders(merged):
    result = merged(matrix(cell("0.1"), cell("0.3", 0.9)), matrix(cell("0.2", 0.5), cell("0.6")))
    assert [shown.label for shown in result.cells] == [
        "transformers 5.0",
        "vllm 0.1",
        "vllm 0.3",
        "vllm 0.2",
        "vllm 0.6",
    ]
    assert steps(result) == [
        ("0.1", "0.2", "breaks", True),
        ("0.2", "0.3", "changes", True),
        ("0.3", "0.6", "fixes", False),
    ]
    assert result.boundaries[0].cause.kind == "adapter_scaled"


def test_the_same_cell_twice_is_kept_once_and_another_machines_beside_it(merged):
    result = merged(matrix(cell("0.1")), matrix(cell("0.1", day=2)), matrix(cell("0.1", cpu="Epyc")))
    (shown,) = result.cells[1:]
    assert (shown.date[:10], [other.hardware["cpu"] for other in shown.also], shown.conflicts) == (
        "2026-01-02",
        ["Epyc"],
        [],
    )


def test_a_conflict_is_shown_with_the_evidence_of_both(merged, tmp_path):
    result = merged(
        matrix(cell("0.1", 0.5)), matrix(cell("0.1", day=2, cpu="Epyc")), matrix(cell("0.1", status="skipped"))
    )
    shown = result.cells[1]
    assert [shown.status, *(other.status for other in shown.conflicts)] == ["differs", "agree"]
    logs = [shown.evidence["log"], shown.also[0].evidence["log"]]
    assert [(tmp_path / "out" / log).read_text() for log in logs] == ["log 0", "log 1"]
    assert str(findings(result)[0]) == (
        "Conflict: vllm 0.1 with adapter a differs at `adapter` in float32 on cpu (Xeon) on 2026-01-01, "
        "but agrees in float32 on cpu (Epyc) on 2026-01-02."
    )


@pytest.mark.parametrize("other", ["model", "cases", "reference", "adapter a"])
def test_results_for_another_question_stay_apart_also_when_they_are_merged_again(merged, tmp_path, other):
    one = matrix(cell("0.1"))
    two = matrix(cell("0.2", 0.5))
    if other == "reference":
        two = dataclasses.replace(two, reference=two.reference | {"engine": "sglang"})
    else:
        changed = {"model": MODEL | {"digest": "n"}, "cases": {"count": 2, "digest": "d"}, "adapters": {"a": "new"}}
        key = other.replace("adapter a", "adapters")
        two = dataclasses.replace(two, subject=two.subject | {key: changed[key]})
    result = merged(one, two)
    assert (len(result.cells), [apart.other for apart in result.apart]) == (2, [[other]])
    again = report([tmp_path / "out", tmp_path / "in-1"], tmp_path / "out")
    assert [[shown.label for shown in part.cells[1:]] for part in again.values()] == [["vllm 0.1"], ["vllm 0.2"]]


def test_runs_that_had_one_label_in_their_own_specs_are_told_apart(merged):
    half = cell("0.1", id="half", axes={"packages.vllm": "0.1", "dtype": "float16"})
    assert [shown.label for shown in merged(matrix(cell("0.1")), matrix(half)).cells[1:]] == [
        "vllm 0.1",
        "vllm 0.1 dtype=float16",
    ]


measurements = st.builds(
    lambda version, state, day, cpu: cell(version, day=day, cpu=cpu, **state),
    st.sampled_from(["0.1", "0.2"]),
    st.sampled_from([{}, {"off": 0.5}, {"status": "crashed"}, {"status": "skipped"}]),
    st.integers(1, 2),
    st.sampled_from(["Xeon", "Epyc"]),
)


@given(st.lists(measurements.map(matrix), min_size=2, max_size=5), st.randoms())
def test_merging_loses_no_verdict_and_depends_on_neither_order_nor_steps(parts, random):
    def cells(result):
        return {shown.id: shown for shown in result.cells}

    def verdicts(measured):
        return {(shown.id, shown.status, shown.hardware["cpu"]) for shown in measured}

    whole = merge_cells(parts)
    given_verdicts = set()
    for part in parts:
        given_verdicts |= verdicts(part.cells)
    assert verdicts(whole.measurements) == given_verdicts
    random.shuffle(parts)
    assert cells(merge_cells([merge_cells(parts[:2]), *parts[2:], whole])) == cells(whole)


def test_what_broke_and_what_was_fixed():
    old = matrix(cell("0.1"), cell("0.2", 0.5), cell("0.3", 0.5), cell("0.5"), cell("0.7"))
    new = matrix(
        *(cell("0.1", status="crashed"), cell("0.2"), cell("0.3", 0.5), cell("0.4", 0.5), cell("0.6", 0.5)),
        *(cell("0.7", status="skipped"), cell("0.1", 0.5, "b")),
    )
    changes = since(new, [old])
    assert [(news.change, news.cell[5:10], news.label) for news in changes.news] == [
        ("broke", "0.1-a", "vllm 0.1"),
        ("fixed", "0.2-a", "vllm 0.2"),
        ("broke", "0.6-a", "vllm 0.5"),
        ("new", "0.1-b", None),
    ]
    skipped, summary = map(str, findings(dataclasses.replace(new, since=changes))[:2])
    assert skipped.startswith("Incomplete: in 1 cell, the earlier results had `tokens`, `base` and `adapter`")
    assert summary == "Since the results of 2026-01-01: 2 broke, 1 fixed, 1 new failure."


def test_strict_fails_only_on_a_failure_that_is_new(command, tmp_path):
    old = written(tmp_path / "old", matrix(cell("0.1"), cell("0.2", 0.5)))
    same = written(tmp_path / "same", matrix(cell("0.1"), cell("0.2", 0.5), cell("0.3", 0.5)))
    worse = written(tmp_path / "worse", matrix(cell("0.1", 0.5)))
    other = written(tmp_path / "other", matrix(cell("0.2", 0.5), model=MODEL | {"digest": "n"}))
    codes = [command("report", new, "--strict", "--against", old / "matrix.json")[0] for new in (same, worse, other)]
    assert [*codes, command("report", same, "--strict")[0]] == [0, 1, 1, 1]


def test_runs_that_are_wrong_alike_match_each_other():
    cells = [cell(f"0.{minor}", off) for minor, off in enumerate([0, 0.5, 0.9, 0.5, 0])]
    asked = []

    def compare(one, other):
        asked.append((one.id, other.id))
        return {"adapter": Finding("agree" if one.reason == other.reason else "differs")}

    pair_verdicts = PairVerdicts(find_groups(cells, compare))
    verdicts = [[pair_verdicts.between(one, other)[0] == "agree" for other in cells] for one in cells]
    assert verdicts == [[one.reason == other.reason for other in cells] for one in cells]
    assert len(asked) == 2
    assert PairVerdicts([]).between(cells[1], cells[3]) is None


def test_evidence_is_never_taken_out_of_the_only_copy(tmp_path):
    folder = written(tmp_path / "in", matrix(cell("0.1")))
    for options in ({"redact": True}, {"keep": "locks"}):
        with pytest.raises(InputError, match="take evidence out"):
            report([folder], folder, **options)
    report([folder], folder)
    assert (folder / "evidence/logs/0.1.log").read_text() == "the last line"


def test_a_strangers_folder_brings_no_file_of_ours_along(tmp_path):
    folder = written(tmp_path / "in", matrix(cell("0.1")))
    (tmp_path / "mine").write_text("private")
    (folder / "evidence/logs/0.1.log").unlink()
    (folder / "evidence/logs/0.1.log").symlink_to(tmp_path / "mine")
    assert "log" not in report([folder], tmp_path / "out")[tmp_path / "out"].cells[1].evidence
    document = json.loads((folder / "matrix.json").read_text())
    document["cells"][1]["evidence"]["log"] = "evidence/../../mine"
    (folder / "matrix.json").write_text(json.dumps(document))
    with pytest.raises(InputError, match="outside"):
        report([folder], tmp_path / "out")
    assert len(Results.read(tmp_path / "out").matrix.cells) == 2
