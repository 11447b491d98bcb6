import itertools
from types import SimpleNamespace

from hypothesis import given
from hypothesis import strategies as st

from lora_parity.analysis.boundaries import AxisPoint, find_boundaries, find_pairs
from lora_parity.analysis.scores.comparison import Comparison
from lora_parity.analysis.verdicts.ladder import between, climb
from lora_parity_harness.protocol import Record
from support.records import CASES, CHECKS, against_healthy, scores, side


def point(shift=0.0, *, reference=False, locked=None, **pins):
    """A cell whose adapter is off by `shift`, or is refused if that is None."""
    cell = side(adapter_scores=Record("unsupported") if shift is None else scores(1 + shift))
    checks = climb(against_healthy(cell), CHECKS)
    cell = SimpleNamespace(
        id=str(pins),
        engine="hf",
        adapter="a",
        reference=reference,
        axes={f"packages.{name}": version for name, version in pins.items()},
        settings={"dtype": "float32"},
        side=cell,
        checks=checks,
        failed_checks=[name for name, finding in checks.items() if finding.status == "differs"],
    )
    return AxisPoint(cell, pins | (locked or {}))


def boundaries(points):
    def compare(older, newer):
        return between(Comparison(older.cell.side, newer.cell.side, CASES), CHECKS)

    return find_boundaries(points, CHECKS, compare, lambda name, a, b: int(b.pins[name]) - int(a.pins[name]) == 1)


def steps(points):
    return [(boundary.before, boundary.after, boundary.change, boundary.exact) for boundary in boundaries(points)]


def test_releases_are_ordered_as_versions_and_each_change_has_its_direction():
    points = [point(0.5, x="10"), point(x="8"), point(0.9, x="11"), point(x="9"), point(x="20")]
    assert steps(points) == [("9", "10", "breaks", True), ("10", "11", "changes", True), ("11", "20", "fixes", False)]


def test_neighbours_that_are_wrong_in_the_same_way_have_no_boundary():
    assert steps([point(0.5, x="1"), point(0.5, x="2")]) == []


def test_the_reference_joins_the_axis_that_it_fits():
    line = [point(0.5, x="3", y="1")]
    assert steps([point(reference=True, x="2", y="1"), *line]) == [("2", "3", "breaks", True)]
    assert steps([point(reference=True, x="2", y="2"), *line]) == []


def test_a_boundary_names_its_rung_and_what_else_moved():
    (boundary,) = boundaries(
        [point(x="1", locked={"a": "1", "b": "1"}), point(0.5, x="2", locked={"a": "1", "c": "1"})]
    )
    assert (boundary.package, boundary.check, boundary.also_moved) == ("x", "adapter", ["b", "c"])


def test_a_fault_that_needs_two_versions_is_named_as_a_pair():
    grid = [point(0.5 * (x == y == "2"), x=x, y=y) for x, y in itertools.product("12", repeat=2)]
    (pair,) = find_pairs(boundaries(grid))
    assert pair.values == {"packages.x": "2", "packages.y": "2"}
    assert pair.mended_by == {"packages.x": "1", "packages.y": "1"}


def test_a_fault_of_one_package_is_no_pair():
    grid = [point(0.5 * (x == "2"), x=x, y=y) for x, y in itertools.product("12", repeat=2)]
    assert [boundary.package for boundary in boundaries(grid)] == ["x", "x"]
    assert find_pairs(boundaries(grid)) == []


@given(st.lists(st.sampled_from([0.0, 0.5, 0.9, None]), max_size=6))
def test_boundaries_are_exactly_the_changes_between_measured_releases(history):
    measured = [(str(version), shift) for version, shift in enumerate(history) if shift is not None]
    expected = {(a, b) for (a, one), (b, other) in itertools.pairwise(measured) if one != other}
    actual = steps([point(shift, x=str(version)) for version, shift in enumerate(history)])
    assert sorted(step[:2] for step in actual) == sorted(expected)
