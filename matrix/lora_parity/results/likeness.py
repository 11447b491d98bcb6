"""What a matrix says about two of its cells against each other, without their records."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from lora_parity.results.values import Cell, Finding, Group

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
            return Finding("differs", "they miss the reference on different cases")
        # Two sides lie at least as far from each other as their distances from the reference do.
        for name in ("mean_abs", "max_abs"):
            sizes: list[Any] = [found.figures.get(name) for found in (one, other)]
            limits: list[Any] = [found.figures.get("tolerance", {}).get(name) for found in (one, other)]
            if None not in sizes + limits and (1 - ROUNDING) * max(sizes) - min(sizes) > max(limits):
                return Finding("differs", f"they miss the reference by {sizes[0]:.2g} and by {sizes[1]:.2g}")
    return Finding("inconclusive")


class Likeness:
    def __init__(self, groups: Iterable[Group]) -> None:
        self._group = {cell: group for group in groups for cell in group.cells}

    def kind(self, cell: Cell) -> object:
        """The same for cells that stand alike to all others. None for one that has no answers to compare."""
        if cell.status not in ("agree", "differs", "inconclusive"):
            return None
        if group := self._group.get(cell.id):
            return group.cells[0]
        return cell.status, *(finding.status for finding in cell.checks.values())

    def between(self, one: Cell, other: Cell) -> tuple[str, str | None] | None:
        """The verdict with its lowest check; None if the two were not compared."""
        groups = self._group.get(one.id), self._group.get(other.id)
        if groups[0] and groups[1]:
            if groups[0] is groups[1]:
                return "agree", None
            if known := groups[0].against.get(groups[1].cells[0]) or groups[1].against.get(groups[0].cells[0]):
                return known
        for check, found in one.checks.items():
            if {found.status, other.checks.get(check, found).status} == {"agree", "differs"}:
                return "differs", check
        statuses = {one.status, other.status}
        if "agree" in statuses and "differs" not in statuses:
            return "agree" if statuses == {"agree"} else "inconclusive", None
        return None
