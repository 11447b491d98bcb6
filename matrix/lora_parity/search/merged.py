"""The boundaries of a merged matrix, also between cells that were never judged side by side."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence

from lora_parity.results.likeness import inferred
from lora_parity.results.merging import verdict_of
from lora_parity.results.order import version_order
from lora_parity.results.values import PACKAGES, Boundary, Cell, Finding, Matrix
from lora_parity.search.boundaries import Point, find_boundaries, find_pairs


def with_boundaries(merged: Matrix, parts: Sequence[Matrix], pins: Callable[[Cell], Mapping[str, str]]) -> Matrix:
    shown = {cell.id: cell for cell in merged.cells}
    known: dict[tuple[str, ...], Boundary] = {}
    for part in parts:
        own = {cell.id: cell for cell in part.cells}
        for boundary in part.boundaries:
            if all(verdict_of(own[name]) == verdict_of(shown[name]) for name in boundary.cells):
                known[tuple(boundary.cells)] = boundary

    def compare(older: Point, newer: Point) -> Mapping[str, Finding]:
        boundary = known.get((older.cell.id, newer.cell.id))
        if boundary and boundary.check in newer.cell.checks:
            return {boundary.check: Finding("differs")}
        return inferred(older.cell, newer.cell)

    def adjacent(package: str, older: Point, newer: Point) -> bool:
        before = newer.cell.follows.get(package)
        return before is not None and version_order(before) <= older.version(PACKAGES + package)

    points = [Point(cell, pins(cell)) for cell in merged.cells if cell.date]
    found = find_boundaries(points, merged.subject["checks"], compare, adjacent)
    boundaries = [known.get(tuple(boundary.cells), boundary) for boundary in found]
    return dataclasses.replace(merged, boundaries=boundaries, pairs=find_pairs(boundaries))
