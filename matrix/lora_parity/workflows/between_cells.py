"""Compares cells with each other, to find the boundaries along a matrix's axes and the cells that are alike."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import TypeVar

from lora_parity.analysis.boundaries import AxisPoint, find_boundaries
from lora_parity.analysis.records.sides import Side
from lora_parity.analysis.verdicts.ladder import between
from lora_parity.envs.lock import Lock
from lora_parity.results.cells import Cell
from lora_parity.results.findings import Finding
from lora_parity.results.model import PACKAGES, Boundary
from lora_parity.runner.measurer import RunOutcome
from lora_parity.workflows.judging import Judging

BoundaryT = TypeVar("BoundaryT", bound=Boundary)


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
        return plan.index.adjacent(package, older.value_on(axis), newer.value_on(axis))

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


def with_causes(
    judging: Judging, boundaries: Iterable[BoundaryT], cells: list[Cell], sides: Mapping[str, Side]
) -> list[BoundaryT]:
    """Returns the boundaries, each with its cause if it lies in one of the spec's checks and between two of `cells`."""
    labels = {cell.id: cell.label for cell in cells}
    return [_with_cause(judging, boundary, labels, sides) for boundary in boundaries]


def _with_cause(
    judging: Judging, boundary: BoundaryT, labels: Mapping[str, str], sides: Mapping[str, Side]
) -> BoundaryT:
    if boundary.change == "fixes":
        bad, good = boundary.cells
    else:
        good, bad = boundary.cells
    if boundary.check not in judging.plan.spec.checks or good not in sides or bad not in sides:
        return boundary
    comparison = judging.comparison(sides[good], sides[bad], boundary.adapter)
    cause = judging.answered(judging.judge.boundary_cause(comparison, boundary, (labels[good], labels[bad])))
    return dataclasses.replace(boundary, cause=cause)
