"""Lists all the findings of a result: those of its matrix or search, and what joining and comparing results adds."""

from collections import Counter
from collections.abc import Callable

from lora_parity.core.text import counted, listed, some
from lora_parity.reports import verdict
from lora_parity.reports.needs import needs_text
from lora_parity.reports.searches import search_statements
from lora_parity.reports.sentences import full_statements
from lora_parity.reports.statement import Statement, listed_checks, noun_for
from lora_parity.reports.tables import cell_name, device_of, dtype_of
from lora_parity.results.cells import Cell
from lora_parity.results.model import Apart, Matrix, Since, StatusChange
from lora_parity.results.searches import SearchResult

#: Returns the statements on a matrix that is not a search's, at some length.
DescribeMatrix = Callable[[Matrix], list[Statement]]

MOST_SHARDS = 4
#: Changes since earlier results are listed in this order.
CHANGE_ORDER = ("broke", "new", "fixed")


def findings(matrix: Matrix, describe: DescribeMatrix = full_statements) -> list[Statement]:
    """Returns all that a report says of the results, and then where those are that were kept apart from them."""
    notes = [Statement(apart_sentence(apart)) for apart in matrix.apart]
    return main_findings(matrix, describe) + notes


def main_findings(matrix: Matrix, describe: DescribeMatrix) -> list[Statement]:
    """Returns the gaps, the changes since earlier results and the conflicts, and then what the cells show."""
    statements = gaps(matrix)
    if matrix.since:
        statements += _changes_since(matrix.since, matrix.cells)
    statements += [_conflict(cell) for cell in matrix.cells if cell.conflicts]
    if isinstance(matrix, SearchResult):
        return statements + search_statements(matrix)
    return statements + describe(matrix)


def apart_sentence(apart: Apart) -> str:
    """Returns the sentence that says where results lie that could not be joined with these, and why not."""
    not_shared = listed(apart.other or ["subject"])
    return f"Results that don't share the {not_shared} are kept apart, in {apart.folder}."


def gaps(matrix: Matrix) -> list[Statement]:
    """Returns a statement for each way in which the results are incomplete."""
    statements = []
    missing = [f"{number}/{count}" for number, count in matrix.missing_shards]
    if missing:
        detail = f"these results lack {noun_for(missing, 'shard')} {some(missing, MOST_SHARDS)}"
        statements.append(Statement("Incomplete", detail, ("`report` merges the shards' folders.",)))
    if matrix.compares_nothing and not all(cell.reference for cell in matrix.cells):
        statements.append(Statement("Incomplete", "no cell could be compared with the reference"))
    if matrix.since and matrix.since.no_longer_measured:
        statements.append(_lost_checks(matrix.since.no_longer_measured))
    return statements


def _lost_checks(checks_by_cell: dict[str, list[str]]) -> Statement:
    lost = []
    for checks in checks_by_cell.values():
        lost += checks
    cells = counted(len(checks_by_cell), "cell")
    names = listed_checks(dict.fromkeys(lost))
    detail = f"in {cells}, the earlier results had {names} and these don't, so a break there can't show"
    return Statement("Incomplete", detail)


def _conflict(cell: Cell) -> Statement:
    """Returns the statement that measurements of one cell contradict each other, with where and when each was made."""
    accounts = []
    for measurement in (cell, *cell.conflicts):
        account = f"{verdict.outcome(measurement)} in {dtype_of(measurement)} on {device_of(measurement)}"
        if measurement.needs:
            account += f" with `{needs_text(measurement)}`"
        if measurement.date:
            account += f" on {measurement.date[:10]}"
        accounts.append(account)
    return Statement("Conflict", f"{cell_name(cell)} {', but '.join(accounts)}")


def _changes_since(since: Since, cells: list[Cell]) -> list[Statement]:
    """Returns how the results stand to earlier ones: in total, and then for each cell that has changed."""
    cells_by_id = {cell.id: cell for cell in cells}
    statements = _total_since(since)
    for change in sorted(since.news, key=lambda change: CHANGE_ORDER.index(change.change)):
        statements.append(_status_change(change, cells_by_id[change.cell]))
    return statements


def _total_since(since: Since) -> list[Statement]:
    earlier = f"the results of {since.date[:10]}" if since.date else "the earlier results"
    if since.other:
        return [Statement(f"Nothing could be held against {earlier}, which don't share the {listed(since.other)}.")]
    if since.news:
        counts = Counter(change.change for change in since.news)
        tally = f"{counts['broke']} broke, {counts['fixed']} fixed"
        if counts["new"]:
            tally += f", {counted(counts['new'], 'new failure')}"
        return [Statement(f"Since {earlier}", tally)]
    if since.no_longer_measured:
        # Something may have broken unseen, and `gaps` says so.
        return []
    return [Statement(f"Nothing broke, and nothing was fixed, since {earlier}.")]


def _status_change(change: StatusChange, cell: Cell) -> Statement:
    earlier_run = "it" if change.label == cell.label else change.label
    then = f"where {earlier_run} had the status {change.status}"
    if change.change == "fixed":
        flags = f" with `{needs_text(cell)}`" if cell.needs else ""
        return Statement("Fixed", f"{cell_name(cell)} agrees{flags}, {then}")
    now = f"{cell_name(cell)} {verdict.outcome(cell)}"
    if change.change == "broke":
        return Statement("Broke", f"{now}, {then}: {cell.reason}")
    return Statement("New", f"{now}: {cell.reason}")
