"""All of a matrix's or a search's findings, with what merging and comparing add to them."""

from __future__ import annotations

from collections.abc import Callable

from lora_parity.core.text import counted, listed
from lora_parity.reports.searches import search_statements
from lora_parity.reports.sentences import UNMEASURED, Statement, statements
from lora_parity.reports.tables import device_of, dtype_of
from lora_parity.results.model import Apart, Cell, Matrix, Since
from lora_parity.results.searches import SearchResult


def findings(matrix: Matrix, of_matrix: Callable[[Matrix], list[Statement]] = statements) -> list[Statement]:
    own = search_statements(matrix) if isinstance(matrix, SearchResult) else of_matrix(matrix)
    news = _changes_since(matrix.since, {cell.id: cell for cell in matrix.cells}) if matrix.since else []
    conflicts = [_conflict(cell) for cell in matrix.cells if cell.conflicts]
    return [*news, *conflicts, *own, *(Statement(apart_sentence(apart)) for apart in matrix.apart)]


def cell_name(cell: Cell) -> str:
    return cell.label + (f" with adapter {cell.adapter}" if cell.adapter else "")


def _outcome(cell: Cell) -> str:
    return (
        f"differs at `{cell.failed_checks[0]}`" if cell.status == "differs" else UNMEASURED.get(cell.status, "agrees")
    )


def _conflict(cell: Cell) -> Statement:
    places = (
        f"{_outcome(one)} in {dtype_of(one)} on {device_of(one)}{f' on {one.date[:10]}' if one.date else ''}"
        for one in (cell, *cell.conflicts)
    )
    return Statement("Conflict", f"{cell_name(cell)} {', but '.join(places)}")


def _changes_since(since: Since, cells: dict[str, Cell]) -> list[Statement]:
    then = f"the results of {since.date[:10]}" if since.date else "the earlier results"
    counts = {change: sum(news.change == change for news in since.news) for change in ("broke", "fixed", "new")}
    if since.other:
        found = [Statement(f"Nothing could be held against {then}, which don't share the {listed(since.other)}.")]
    elif not since.news:
        found = [Statement(f"Nothing broke, and nothing was fixed, since {then}.")]
    else:
        new = f", {counted(counts['new'], 'new failure')}" * bool(counts["new"])
        found = [Statement(f"Since {then}", f"{counts['broke']} broke, {counts['fixed']} fixed{new}")]
    for news in sorted(since.news, key=lambda news: ("broke", "new", "fixed").index(news.change)):
        cell = cells[news.cell]
        before = f"{'it' if news.label == cell.label else news.label} had the status {news.status}"
        if news.change == "fixed":
            found.append(Statement("Fixed", f"{cell_name(cell)} agrees, where {before}"))
        else:
            start, end = ("Broke", f", where {before}") if news.change == "broke" else ("New", "")
            found.append(Statement(start, f"{cell_name(cell)} {_outcome(cell)}{end}: {cell.reason}"))
    return found


def apart_sentence(apart: Apart) -> str:
    return f"Results that don't share the {listed(apart.other or ['subject'])} are kept apart, in {apart.folder}."
