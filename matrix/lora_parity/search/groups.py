"""Finds the cells that miss the reference in the same way, with far fewer comparisons than there are pairs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

from lora_parity.results.values import Cell, Finding, Group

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
