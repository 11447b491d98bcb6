"""All of a matrix's sentences, with what merging and comparing add to them."""

from __future__ import annotations

from lora_parity.reports.facts import device_of, dtype_of
from lora_parity.reports.searches import search_sentences
from lora_parity.reports.sentences import UNMEASURED, sentences
from lora_parity.results.searches import SearchResult
from lora_parity.results.values import Apart, Cell, Matrix, Since
from lora_parity.words import counted, listed


def findings(matrix: Matrix) -> list[str]:
    own = search_sentences(matrix) if isinstance(matrix, SearchResult) else sentences(matrix)
    news = _news(matrix.since, {cell.id: cell for cell in matrix.cells}) if matrix.since else []
    conflicts = [_conflict(cell) for cell in matrix.cells if cell.conflicts]
    return [*news, *conflicts, *own, *map(apart_sentence, matrix.apart)]


def cell_name(cell: Cell) -> str:
    return cell.label + (f" with adapter {cell.adapter}" if cell.adapter else "")


def _outcome(cell: Cell) -> str:
    return (
        f"differs at `{cell.failed_checks[0]}`" if cell.status == "differs" else UNMEASURED.get(cell.status, "agrees")
    )


def _conflict(cell: Cell) -> str:
    places = (
        f"{_outcome(one)} in {dtype_of(one)} on {device_of(one)}{f' on {one.date[:10]}' if one.date else ''}"
        for one in (cell, *cell.conflicts)
    )
    return f"Conflict: {cell_name(cell)} {', but '.join(places)}."


def _news(since: Since, cells: dict[str, Cell]) -> list[str]:
    then = f"the results of {since.date[:10]}" if since.date else "the earlier results"
    counts = {change: sum(news.change == change for news in since.news) for change in ("broke", "fixed", "new")}
    if since.other:
        found = [f"Nothing could be held against {then}, which don't share the {listed(since.other)}."]
    elif not since.news:
        found = [f"Nothing broke, and nothing was fixed, since {then}."]
    else:
        new = f", {counted(counts['new'], 'new failure')}" * bool(counts["new"])
        found = [f"Since {then}: {counts['broke']} broke, {counts['fixed']} fixed{new}."]
    for news in sorted(since.news, key=lambda news: ("broke", "new", "fixed").index(news.change)):
        cell = cells[news.cell]
        before = f"{'it' if news.label == cell.label else news.label} had the status {news.status}"
        if news.change == "fixed":
            found.append(f"Fixed: {cell_name(cell)} agrees, where {before}.")
        else:
            start, end = ("Broke", f", where {before}") if news.change == "broke" else ("New", "")
            found.append(f"{start}: {cell_name(cell)} {_outcome(cell)}{end}: {cell.reason.rstrip('.')}.")
    return found


def apart_sentence(apart: Apart) -> str:
    return f"Results that don't share the {listed(apart.other or ['subject'])} are kept apart, in {apart.folder}."
