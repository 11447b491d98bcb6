"""Finds the steps along an axis at which the answers change, and the faults that take two axes."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from lora_parity.results.order import is_versioned, line_of, version_order
from lora_parity.results.values import PACKAGES, Boundary, Cell, Finding, Pair


@dataclass(frozen=True)
class Point:
    """A cell that has records."""

    cell: Cell
    pins: Mapping[str, str]

    def at(self, axis: str) -> Any:
        """Its value on an axis, also on one that its entry leaves open."""
        if axis in self.cell.axes:
            return self.cell.axes[axis]
        if axis.startswith(PACKAGES):
            return self.pins.get(axis.removeprefix(PACKAGES))
        return self.cell.settings.get(axis) if axis in ("dtype", "python") else None

    def version(self, axis: str) -> tuple[Any, ...]:
        """The lock's, since a commit has none in the spec."""
        return version_order(self.pins.get(axis.removeprefix(PACKAGES)) or self.at(axis))

    def measured(self, check: str) -> bool:
        finding = self.cell.checks.get(check)
        return finding is not None and finding.status not in ("not_run", "unsupported")


#: How an older and a newer neighbour differ from each other, in ladder order.
Compare = Callable[[Point, Point], Mapping[str, Finding]]
#: Whether no release of a package lies between an older and a newer point's.
Adjacent = Callable[[str, Point, Point], bool]


def _lines(points: Sequence[Point]) -> Iterator[tuple[str, list[Point]]]:
    """Each axis with the cells that differ on it alone, in order. The reference joins any line that it fits."""
    references = {point.cell.adapter: point for point in points if point.cell.reference}
    lines: dict[tuple[str, str], list[Point]] = defaultdict(list)
    for point in points:
        cell = point.cell
        for axis in () if cell.reference else cell.axes:
            lines[axis, line_of(cell, axis)].append(point)
    for (axis, _), line in lines.items():
        reference = references.get(line[0].cell.adapter)
        if reference and _fits(reference, axis, line):
            line = [reference, *line]
        yield axis, sorted(line, key=lambda point: point.version(axis)) if is_versioned(axis) else line


def _fits(reference: Point, axis: str, line: list[Point]) -> bool:
    first = line[0]
    # A package that the line leaves open may move along it, so the reference's pin on it is no obstacle.
    held = {*first.cell.axes, *(name for name in reference.cell.axes if not name.startswith(PACKAGES)), "dtype"}
    return (
        reference.cell.engine == first.cell.engine
        and reference.at(axis) is not None
        and all(reference.at(axis) != point.at(axis) for point in line)
        and all(reference.at(name) == first.at(name) for name in held - {axis})
    )


def find_boundaries(
    points: Sequence[Point], checks: Sequence[str], compare: Compare, adjacent: Adjacent
) -> list[Boundary]:
    found = []
    for axis, line in _lines(points):
        # A release that refused or crashed at some rung must not hide a change between the two around it.
        measured = ([at for at, point in enumerate(line) if point.measured(check)] for check in checks)
        for older, newer in dict.fromkeys(step for places in measured for step in itertools.pairwise(places)):
            boundary = _between(axis, line[older], line[newer], compare, adjacent)
            if boundary and not any(point.measured(boundary.check) for point in line[older + 1 : newer]):
                found.append(boundary)
    return found


def direction(older_wrong: bool, newer_wrong: bool) -> Literal["breaks", "fixes", "changes"]:
    return "changes" if older_wrong == newer_wrong else "fixes" if older_wrong else "breaks"


def _between(axis: str, older: Point, newer: Point, compare: Compare, adjacent: Adjacent) -> Boundary | None:
    if not (older.cell.failed_checks or newer.cell.failed_checks):
        return None
    findings = compare(older, newer)
    for check, finding in findings.items():
        wrong = [point.cell.checks[check].status == "differs" for point in (older, newer)]
        # Two runs that are both within tolerance of the reference differ by noise alone.
        if finding.status != "differs" or not any(wrong):
            continue
        package = axis.removeprefix(PACKAGES) if axis.startswith(PACKAGES) else None
        before, after = older.at(axis), newer.at(axis)
        moved = {name for name in {*older.pins, *newer.pins} if older.pins.get(name) != newer.pins.get(name)}
        return Boundary(
            axis=axis,
            package=package,
            before=before,
            after=after,
            exact=adjacent(package, older, newer) if package else not is_versioned(axis),
            change=direction(*wrong),
            check=check,
            adapter=older.cell.adapter,
            also_moved=sorted(moved - {package}),
            cells=[older.cell.id, newer.cell.id],
            reason=finding.reason,
            agreeing=[name for name, other in findings.items() if other.status == "agree"],
            cause=finding.cause,
        )
    return None


def find_pairs(boundaries: Sequence[Boundary]) -> list[Pair]:
    """A failing cell that has an agreeing neighbour on each of two axes needs both of its values to fail."""
    edges: dict[tuple[str, str, str | None], dict[str, tuple[Any, Any]]] = defaultdict(dict)
    for boundary in boundaries:
        if boundary.change != "changes":
            bad = int(boundary.change == "breaks")
            values = (boundary.before, boundary.after)
            edges[boundary.cells[bad], boundary.check, boundary.adapter][boundary.axis] = values[bad], values[1 - bad]
    return [
        Pair({axis: axes[axis][0] for axis in two}, {axis: axes[axis][1] for axis in two}, check, adapter, cell)
        for (cell, check, adapter), axes in edges.items()
        for two in itertools.combinations(sorted(axes), 2)
    ]
