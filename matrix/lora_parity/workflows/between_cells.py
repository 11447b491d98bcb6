"""Compares cells with each other, to find the boundaries along a matrix's axes and the cells that are alike."""

from collections.abc import Mapping

from lora_parity.analysis.boundaries import AxisPoint, find_boundaries
from lora_parity.analysis.records.sides import Side
from lora_parity.analysis.verdicts.ladder import between
from lora_parity.envs.lock import Lock
from lora_parity.results.model import PACKAGES, Boundary, Cell, Finding
from lora_parity.runner.measurer import RunOutcome
from lora_parity.workflows.judging import Judging


def findings_between(judging: Judging, sides: Mapping[str, Side], one: Cell, other: Cell) -> dict[str, Finding]:
    """Returns what each check finds between two cells of one adapter. `sides` holds their records, by cell id."""
    comparison = judging.comparison(sides[one.id], sides[other.id], one.adapter)
    return between(comparison, judging.plan.spec.checks)


def boundaries_between(
    judging: Judging, outcomes: list[RunOutcome], cells: list[Cell], sides: Mapping[str, Side]
) -> list[Boundary]:
    """Returns the steps along an axis at which a check changes, without causes. `cells` are those of `outcomes`."""
    plan = judging.plan

    def compare(older: AxisPoint, newer: AxisPoint) -> dict[str, Finding]:
        return findings_between(judging, sides, older.cell, newer.cell)

    def adjacent(package: str, older: AxisPoint, newer: AxisPoint) -> bool:
        axis = PACKAGES + package
        return plan.index.adjacent(package, older.at(axis), newer.at(axis))

    return find_boundaries(_axis_points(outcomes, cells, sides), plan.spec.checks, compare, adjacent)


def _axis_points(outcomes: list[RunOutcome], cells: list[Cell], sides: Mapping[str, Side]) -> list[AxisPoint]:
    """Returns a point for each cell that has records. A running server's has no pins, since they are not known."""
    locks: list[Lock | None] = []
    for outcome in outcomes:
        locks.extend(outcome.run.lock for _ in outcome.scope.adapters)
    points = []
    for cell, lock in zip(cells, locks, strict=True):
        if lock and sides[cell.id].records:
            points.append(AxisPoint(cell, lock.pins if cell.lock else {}))
    return points
