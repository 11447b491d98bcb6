"""Compares cells with each other: where the answers change along an axis, and which cells are wrong alike."""

import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from lora_parity.analysis.verdicts.inference import inferred_findings
from lora_parity.results.cells import Cell
from lora_parity.results.findings import NO_VERDICT, Finding
from lora_parity.results.merging import verdict_of
from lora_parity.results.model import PACKAGES, Boundary, Group, Matrix, Pair
from lora_parity.results.order import is_versioned, line_of, version_order

#: An adapter gets at most this many groups, since each further one would cost a comparison with all earlier ones.
MOST_GROUPS = 24


@dataclass(frozen=True)
class AxisPoint:
    """Holds a cell that has records, with the version of each package in its lock."""

    cell: Cell
    pins: Mapping[str, str]

    def value_on(self, axis: str) -> Any:
        """Returns the cell's value on an axis, also on one that its entry leaves open. It is None if there is none."""
        if axis in self.cell.axes:
            return self.cell.axes[axis]
        if axis.startswith(PACKAGES):
            return self.pins.get(axis.removeprefix(PACKAGES))
        if axis in ("dtype", "python"):
            return self.cell.settings.get(axis)
        return None

    def version(self, axis: str) -> tuple[Any, ...]:
        """Returns the key that sorts it along an axis. The lock's version counts, as a commit has none in the spec."""
        locked_version = self.pins.get(axis.removeprefix(PACKAGES))
        return version_order(locked_version or self.value_on(axis))

    def measured(self, check: str) -> bool:
        """Returns whether the check gave a verdict on the cell."""
        finding = self.cell.checks.get(check)
        return finding is not None and finding.status not in NO_VERDICT


#: Returns how an older and a newer neighbour differ from each other, in ladder order.
Compare = Callable[[AxisPoint, AxisPoint], Mapping[str, Finding]]
#: Returns whether no release of a package lies between an older and a newer point's.
Adjacent = Callable[[str, AxisPoint, AxisPoint], bool]
#: Returns how two cells differ from each other, in ladder order.
CompareCells = Callable[[Cell, Cell], Mapping[str, Finding]]


def find_boundaries(
    points: Sequence[AxisPoint], checks: Sequence[str], compare: Compare, adjacent: Adjacent
) -> list[Boundary]:
    """Returns each place along an axis where the answers change from one cell to the next."""
    boundaries = []
    for axis, line in _lines(points):
        for older, newer in _neighbours(line, checks):
            boundary = _boundary_between(axis, line[older], line[newer], compare, adjacent)
            if boundary is None:
                continue
            passed_over = line[older + 1 : newer]
            if not any(point.measured(boundary.check) for point in passed_over):
                boundaries.append(boundary)
    return boundaries


def _lines(points: Sequence[AxisPoint]) -> Iterator[tuple[str, list[AxisPoint]]]:
    """Yields each axis with the cells that differ on it alone, in order. The reference joins any line that it fits."""
    references = {}
    lines: dict[tuple[str, str], list[AxisPoint]] = defaultdict(list)
    for point in points:
        if point.cell.reference:
            references[point.cell.adapter] = point
            continue
        for axis in point.cell.axes:
            lines[axis, line_of(point.cell, axis)].append(point)

    for (axis, _), line in lines.items():
        reference = references.get(line[0].cell.adapter)
        if reference and _fits(reference, axis, line):
            line.insert(0, reference)
        if is_versioned(axis):
            line.sort(key=lambda point: point.version(axis))
        yield axis, line


def _fits(reference: AxisPoint, axis: str, line: list[AxisPoint]) -> bool:
    """Returns whether the reference adds a new value on the line's axis, and is like the line in all else."""
    first = line[0]
    value = reference.value_on(axis)
    if reference.cell.engine != first.cell.engine or value is None:
        return False
    if any(value == point.value_on(axis) for point in line):
        return False
    # A package that the line leaves open may move along it, so the reference's pin on it is no obstacle.
    reference_axes = [name for name in reference.cell.axes if not name.startswith(PACKAGES)]
    other_axes = {*first.cell.axes, *reference_axes, "dtype"} - {axis}
    return all(reference.value_on(name) == first.value_on(name) for name in other_axes)


def _neighbours(line: Sequence[AxisPoint], checks: Sequence[str]) -> list[tuple[int, int]]:
    """Returns the indices of each two points that follow each other among those that were measured for some check.

    A release that refused or crashed at some rung must not hide a change between the two around it.
    """
    neighbours: list[tuple[int, int]] = []
    for check in checks:
        measured = [index for index, point in enumerate(line) if point.measured(check)]
        neighbours.extend(itertools.pairwise(measured))
    return list(dict.fromkeys(neighbours))


def _boundary_between(
    axis: str, older: AxisPoint, newer: AxisPoint, compare: Compare, adjacent: Adjacent
) -> Boundary | None:
    """Returns the boundary at the lowest check in which the two points differ, and at least one of them is wrong."""
    if not (older.cell.failed_checks or newer.cell.failed_checks):
        return None
    findings = compare(older, newer)
    for check, finding in findings.items():
        older_wrong = older.cell.checks[check].status == "differs"
        newer_wrong = newer.cell.checks[check].status == "differs"
        # Two runs that are both within tolerance of the reference differ by noise alone.
        if finding.status != "differs" or not (older_wrong or newer_wrong):
            continue
        package = axis.removeprefix(PACKAGES) if axis.startswith(PACKAGES) else None
        exact = adjacent(package, older, newer) if package else not is_versioned(axis)
        moved = {name for name in {*older.pins, *newer.pins} if older.pins.get(name) != newer.pins.get(name)}
        return Boundary(
            axis=axis,
            package=package,
            before=older.value_on(axis),
            after=newer.value_on(axis),
            exact=exact,
            change=direction(older_wrong, newer_wrong),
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


def direction(older_wrong: bool, newer_wrong: bool) -> Literal["breaks", "fixes", "changes"]:
    """Returns what a step from the older side to the newer one does to agreement with the reference."""
    if older_wrong == newer_wrong:
        return "changes"
    return "fixes" if older_wrong else "breaks"


@dataclass(frozen=True)
class _Mending:
    """Holds a failing cell's value on one axis, and the value next to it at which the check agrees."""

    failing: Any
    agreeing: Any


def find_pairs(boundaries: Sequence[Boundary]) -> list[Pair]:
    """Returns the faults that need values on two axes together, since a step along either axis ends them."""
    # By the failing cell, the check and the adapter; and then by the axis.
    mendings: dict[tuple[str, str, str | None], dict[str, _Mending]] = defaultdict(dict)
    for boundary in boundaries:
        if boundary.change == "changes":
            continue
        if boundary.change == "breaks":
            failing_cell = boundary.cells[1]
            mending = _Mending(failing=boundary.after, agreeing=boundary.before)
        else:
            failing_cell = boundary.cells[0]
            mending = _Mending(failing=boundary.before, agreeing=boundary.after)
        mendings[failing_cell, boundary.check, boundary.adapter][boundary.axis] = mending

    pairs = []
    for (failing_cell, check, adapter), by_axis in mendings.items():
        for two_axes in itertools.combinations(sorted(by_axis), 2):
            values = {axis: by_axis[axis].failing for axis in two_axes}
            mended_by = {axis: by_axis[axis].agreeing for axis in two_axes}
            pairs.append(Pair(values, mended_by, check, adapter, failing_cell))
    return pairs


def find_groups(cells: Sequence[Cell], compare: CompareCells) -> list[Group]:
    """Returns the cells that don't agree with the reference, in groups that agree with their own first cell."""
    by_adapter: dict[str | None, list[tuple[Cell, Group]]] = defaultdict(list)
    for cell in cells:
        if cell.status in ("differs", "inconclusive"):
            _add_to_groups(cell, by_adapter[cell.adapter], compare)
    return [group for _, group in itertools.chain.from_iterable(by_adapter.values())]


def _add_to_groups(cell: Cell, groups: list[tuple[Cell, Group]], compare: CompareCells) -> None:
    """Adds the cell to the first group that it agrees with, or starts one. Each group comes with its first cell."""
    verdicts = {}
    for first, group in groups:
        if _statuses(first) != _statuses(cell):
            continue
        status, check = _verdict(compare(first, cell))
        if status == "agree":
            group.cells.append(cell.id)
            return
        verdicts[first.id] = status, check

    if len(groups) < MOST_GROUPS:
        against = {first.id: verdicts.get(first.id) or _verdict(compare(first, cell)) for first, _ in groups}
        groups.append((cell, Group([cell.id], against)))


def _statuses(cell: Cell) -> list[str]:
    return [finding.status for finding in cell.checks.values()]


def _verdict(findings: Mapping[str, Finding]) -> tuple[str, str | None]:
    """Returns the gravest status among the findings, and the lowest check that stands in the way of `agree`."""
    for status in ("differs", "inconclusive"):
        for check, finding in findings.items():
            if finding.status == status:
                return status, check
    if any(finding.status == "agree" for finding in findings.values()):
        return "agree", None
    return "inconclusive", None


def with_boundaries(merged: Matrix, parts: Sequence[Matrix], pins: Callable[[Cell], Mapping[str, str]]) -> Matrix:
    """Returns the results that were merged from `parts`, with their boundaries and pairs.

    The records are gone, so a boundary is either one that a part measured, or inferred from the cells' findings.
    """
    measured = _boundaries_that_hold(merged, parts)

    def compare(older: AxisPoint, newer: AxisPoint) -> Mapping[str, Finding]:
        boundary = measured.get((older.cell.id, newer.cell.id))
        if boundary and boundary.check in newer.cell.checks:
            return {boundary.check: Finding("differs")}
        return inferred_findings(older.cell, newer.cell)

    points = [AxisPoint(cell, pins(cell)) for cell in merged.cells if cell.date]
    inferred = find_boundaries(points, merged.subject["checks"], compare, _follows_directly)
    boundaries = [measured.get(tuple(boundary.cells), boundary) for boundary in inferred]
    pairs = [_as_recorded(pair, parts) for pair in find_pairs(boundaries)]
    return dataclasses.replace(merged, boundaries=boundaries, pairs=pairs)


def _boundaries_that_hold(merged: Matrix, parts: Sequence[Matrix]) -> dict[tuple[str, ...], Boundary]:
    """Returns the parts' boundaries whose two cells have the same verdicts in the merged results, by those cells."""
    merged_cells = {cell.id: cell for cell in merged.cells}
    boundaries = {}
    for part in parts:
        part_cells = {cell.id: cell for cell in part.cells}
        for boundary in part.boundaries:
            if all(verdict_of(part_cells[cell]) == verdict_of(merged_cells[cell]) for cell in boundary.cells):
                boundaries[tuple(boundary.cells)] = boundary
    return boundaries


def _follows_directly(package: str, older: AxisPoint, newer: AxisPoint) -> bool:
    """Returns whether the newer cell's own data shows that no release of the package lies between the two."""
    previous_release = newer.cell.follows.get(package)
    return previous_release is not None and version_order(previous_release) <= older.version(PACKAGES + package)


def _as_recorded(pair: Pair, parts: Sequence[Matrix]) -> Pair:
    """Returns the pair as the first part to have it gives it, which may be with keys that a later release added."""
    for part in parts:
        for recorded in part.pairs:
            if dataclasses.replace(recorded, extra={}) == pair:
                return recorded
    return pair
