"""Compares cells with each other: where the answers change along an axis, and which cells are wrong alike."""

import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from lora_parity.results.merging import verdict_of
from lora_parity.results.model import PACKAGES, Boundary, Cell, Finding, Group, Matrix, Pair
from lora_parity.results.order import is_versioned, line_of, version_order
from lora_parity.results.wording import coded_finding


@dataclass(frozen=True)
class AxisPoint:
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
Compare = Callable[[AxisPoint, AxisPoint], Mapping[str, Finding]]
#: Whether no release of a package lies between an older and a newer point's.
Adjacent = Callable[[str, AxisPoint, AxisPoint], bool]


def _lines(points: Sequence[AxisPoint]) -> Iterator[tuple[str, list[AxisPoint]]]:
    """Each axis with the cells that differ on it alone, in order. The reference joins any line that it fits."""
    references = {point.cell.adapter: point for point in points if point.cell.reference}
    lines: dict[tuple[str, str], list[AxisPoint]] = defaultdict(list)
    for point in points:
        cell = point.cell
        for axis in () if cell.reference else cell.axes:
            lines[axis, line_of(cell, axis)].append(point)
    for (axis, _), line in lines.items():
        reference = references.get(line[0].cell.adapter)
        if reference and _fits(reference, axis, line):
            line = [reference, *line]
        yield axis, sorted(line, key=lambda point: point.version(axis)) if is_versioned(axis) else line


def _fits(reference: AxisPoint, axis: str, line: list[AxisPoint]) -> bool:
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
    points: Sequence[AxisPoint], checks: Sequence[str], compare: Compare, adjacent: Adjacent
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


def _between(axis: str, older: AxisPoint, newer: AxisPoint, compare: Compare, adjacent: Adjacent) -> Boundary | None:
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
            **finding.coding,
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


#: For each adapter. Each further group would cost a comparison with all earlier ones.
MOST_GROUPS = 24


def find_groups(cells: Sequence[Cell], compare: Callable[[Cell, Cell], Mapping[str, Finding]]) -> list[Group]:
    found: dict[str | None, list[tuple[Cell, Group]]] = defaultdict(list)
    for cell in (cell for cell in cells if cell.status in ("differs", "inconclusive")):
        known, against = found[cell.adapter], {}
        for first, group in known:
            if _verdicts(first) == _verdicts(cell):
                against[first.id] = _verdict(compare(first, cell))
                if against[first.id][0] == "agree":
                    group.cells.append(cell.id)
                    break
        else:
            if len(known) < MOST_GROUPS:
                against = {first.id: against.get(first.id) or _verdict(compare(first, cell)) for first, _ in known}
                known.append((cell, Group([cell.id], against)))
    return [group for known in found.values() for _, group in known]


def _verdicts(cell: Cell) -> list[str]:
    return [finding.status for finding in cell.checks.values()]


def _verdict(findings: Mapping[str, Finding]) -> tuple[str, str | None]:
    for status in ("differs", "inconclusive"):
        for check, finding in findings.items():
            if finding.status == status:
                return status, check
    return "agree" if any(finding.status == "agree" for finding in findings.values()) else "inconclusive", None


#: Figures are kept to a few digits.
ROUNDING = 0.02


def inferred(one: Cell, other: Cell) -> dict[str, Finding]:
    """From how each stands to the reference, in ladder order. A check that this leaves open is `inconclusive`."""
    return {name: _inferred(found, other.checks[name]) for name, found in one.checks.items() if name in other.checks}


def _inferred(one: Finding, other: Finding) -> Finding:
    statuses = {one.status, other.status}
    if statuses == {"agree"}:
        return Finding("agree")
    if statuses == {"agree", "differs"}:
        return one if one.status == "differs" else other
    if statuses == {"differs"} and one.figures.get("stress_case") == other.figures.get("stress_case"):
        if one.figures.get("differing") != other.figures.get("differing"):
            return coded_finding("differs", "other_cases")
        # Two sides lie at least as far from each other as their distances from the reference do.
        for name in ("mean_abs", "max_abs"):
            sizes: list[Any] = [found.figures.get(name) for found in (one, other)]
            limits: list[Any] = [found.figures.get("tolerance", {}).get(name) for found in (one, other)]
            if None not in sizes + limits and (1 - ROUNDING) * max(sizes) - min(sizes) > max(limits):
                return coded_finding("differs", "other_distance", before=sizes[0], after=sizes[1])
    return Finding("inconclusive")


def with_boundaries(merged: Matrix, parts: Sequence[Matrix], pins: Callable[[Cell], Mapping[str, str]]) -> Matrix:
    shown = {cell.id: cell for cell in merged.cells}
    known: dict[tuple[str, ...], Boundary] = {}
    for part in parts:
        own = {cell.id: cell for cell in part.cells}
        for boundary in part.boundaries:
            if all(verdict_of(own[name]) == verdict_of(shown[name]) for name in boundary.cells):
                known[tuple(boundary.cells)] = boundary

    def compare(older: AxisPoint, newer: AxisPoint) -> Mapping[str, Finding]:
        boundary = known.get((older.cell.id, newer.cell.id))
        if boundary and boundary.check in newer.cell.checks:
            return {boundary.check: Finding("differs")}
        return inferred(older.cell, newer.cell)

    def adjacent(package: str, older: AxisPoint, newer: AxisPoint) -> bool:
        before = newer.cell.follows.get(package)
        return before is not None and version_order(before) <= older.version(PACKAGES + package)

    points = [AxisPoint(cell, pins(cell)) for cell in merged.cells if cell.date]
    found = find_boundaries(points, merged.subject["checks"], compare, adjacent)
    boundaries = [known.get(tuple(boundary.cells), boundary) for boundary in found]
    earlier = [(dataclasses.replace(pair, extra={}), pair) for part in parts for pair in part.pairs]
    pairs = [next((whole for bare, whole in earlier if bare == pair), pair) for pair in find_pairs(boundaries)]
    return dataclasses.replace(merged, boundaries=boundaries, pairs=pairs)
