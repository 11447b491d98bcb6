"""Works out the page's table of every run against every other, from a matrix alone."""

import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass

from lora_parity.results.cells import Cell
from lora_parity.results.model import Group

#: The page holds the verdicts between so many kinds of cell, for each adapter.
MOST_KINDS = 120

#: The status of two cells against each other, and the lowest check that gives it.
VerdictOnPair = tuple[str, str | None]


@dataclass(frozen=True)
class PairTable:
    """The verdicts between all cells. Cells that stand alike to all others are of one kind, which keeps it small."""

    #: The number of each cell's kind, by the cell's id.
    kinds: dict[str, int]
    #: The key "3 5" holds the verdict between the kinds 3 and 5.
    verdicts: dict[str, VerdictOnPair]


class PairVerdicts:
    """What a matrix says about two of its cells against each other, without their records."""

    def __init__(self, groups: Iterable[Group]) -> None:
        self._group_of_cell: dict[str, Group] = {}
        for group in groups:
            for cell_id in group.cells:
                self._group_of_cell[cell_id] = group

    def kind(self, cell: Cell) -> Hashable | None:
        """Returns a key that is equal for cells that stand alike to all others, or None if it has no answers."""
        if cell.status not in ("agree", "differs", "inconclusive"):
            return None
        if group := self._group_of_cell.get(cell.id):
            return group.cells[0]
        return cell.status, *(finding.status for finding in cell.checks.values())

    def between(self, one: Cell, other: Cell) -> VerdictOnPair | None:
        """Returns the verdict on two cells against each other, or None if the matrix doesn't tell."""
        return self._measured_verdict(one, other) or _verdict_by_way_of_reference(one, other)

    def _measured_verdict(self, one: Cell, other: Cell) -> VerdictOnPair | None:
        """Returns the verdict between the two cells' groups, if they were compared with each other."""
        first = self._group_of_cell.get(one.id)
        second = self._group_of_cell.get(other.id)
        if first is None or second is None:
            return None
        if first is second:
            return "agree", None
        return first.against.get(second.cells[0]) or second.against.get(first.cells[0])

    def table(self, cells: Iterable[Cell]) -> PairTable:
        """Sorts the cells into kinds, and returns the verdicts between the kinds that have the same adapter."""
        numbers: dict[Hashable, int] = {}
        kinds = {}
        examples_by_adapter: dict[str | None, dict[int, Cell]] = defaultdict(dict)
        for cell in cells:
            kind = self.kind(cell)
            if kind is not None:
                number = numbers.setdefault((cell.adapter, kind), len(numbers))
                kinds[cell.id] = number
                examples_by_adapter[cell.adapter].setdefault(number, cell)
        verdicts = {}
        for examples in examples_by_adapter.values():
            held = list(examples)[:MOST_KINDS]
            for first, second in itertools.combinations_with_replacement(held, 2):
                if verdict := self.between(examples[first], examples[second]):
                    verdicts[f"{first} {second}"] = verdict
        return PairTable(kinds, verdicts)


def _verdict_by_way_of_reference(one: Cell, other: Cell) -> VerdictOnPair | None:
    """Returns what follows for two cells from how each stands to the reference, or None if nothing does."""
    for check, finding in one.checks.items():
        other_finding = other.checks.get(check, finding)
        if {finding.status, other_finding.status} == {"agree", "differs"}:
            return "differs", check
    statuses = {one.status, other.status}
    if statuses == {"agree"}:
        return "agree", None
    if "agree" in statuses and "differs" not in statuses:
        return "inconclusive", None
    return None
