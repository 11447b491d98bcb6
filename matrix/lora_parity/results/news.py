"""What broke and what was fixed since earlier results."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Literal

from lora_parity.results.order import is_versioned, line_of, version_order
from lora_parity.results.studies import unshared
from lora_parity.results.values import FAILURES, Cell, Matrix, News, Since


def since(matrix: Matrix, earlier: Sequence[Matrix]) -> Since:
    """Against those of `earlier` that answer the same question. Without any, every failure is new."""
    fitting = [old for old in earlier if not unshared(matrix, old)]
    # A cell that could not be measured then says nothing about how it stood.
    known = {c.id: c for old in fitting for c in old.cells if c.status not in ("skipped", "not_run")}
    lines: dict[tuple[str, str], list[Cell]] = defaultdict(list)
    if any(cell.id not in known for cell in matrix.cells):
        for cell in known.values():
            for axis in filter(is_versioned, cell.axes):
                lines[axis, line_of(cell, axis)].append(cell)
    news = []
    for cell in matrix.cells:
        before = known.get(cell.id) or _nearest_older(cell, lines)
        if change := _change(before, cell):
            news.append(News(change, cell.id, *((before.label, before.status) if before else (None, None))))
    date = max((old.date for old in fitting or earlier if old.date), default=None)
    return Since(date, [] if fitting else min((unshared(matrix, old) for old in earlier), key=len), news)


def _nearest_older(cell: Cell, lines: dict[tuple[str, str], list[Cell]]) -> Cell | None:
    """A new release that fails like the one before it has broken nothing."""
    for axis in filter(is_versioned, cell.axes):
        own = version_order(cell.axes[axis])
        older = [(version_order(c.axes[axis]), c) for c in lines.get((axis, line_of(cell, axis)), ())]
        if older := [pair for pair in older if pair[0] < own]:
            return max(older, key=lambda pair: pair[0])[1]
    return None


def _change(before: Cell | None, cell: Cell) -> Literal["broke", "fixed", "new"] | None:
    fails = cell.status in FAILURES
    if before is None:
        return "new" if fails else None
    if before.status not in FAILURES:
        return "broke" if fails else None
    if cell.status == "agree":
        # Leaving a check out mends nothing.
        return (
            "fixed"
            if all(name not in cell.not_measured and name in cell.checks for name in before.failed_checks)
            else None
        )
    agreed = {name for name, finding in before.checks.items() if finding.status == "agree"}
    return "broke" if agreed & set(cell.failed_checks) else None
