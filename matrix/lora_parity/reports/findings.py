"""A search's findings, and what merging and comparing add to those of a matrix."""

import dataclasses
import shlex
from collections.abc import Callable

from lora_parity.core.text import counted, listed, printable, short, some
from lora_parity.reports.sentences import UNMEASURED, Statement, boundary_statement, miniature_caveat, statements
from lora_parity.reports.tables import device_of, dtype_of, grid
from lora_parity.results.model import Apart, Cell, Matrix, Since
from lora_parity.results.searches import CRASH, Change, CulpritGroup, Search, SearchBoundary, SearchResult

MOST_ROWS = 40
MOST_NAMES = 4
REASON_WIDTH = 90


def search_tables(result: SearchResult, style: str = "simple", escape: Callable[[str], str] = printable) -> list[str]:
    search = result.search
    rows = [
        [
            short(p.name),
            p.verdict,
            str(p.measured),
            p.reason if len(p.reason) <= REASON_WIDTH else f"{p.reason[:REASON_WIDTH]}…",
        ]
        for p in search.tried
    ]
    tables = [grid(["probe", "against the good end", "times measured", "detail"], rows, style, escape)]
    if changes := [change for change in search.changes if change.verdict != "assumed"]:
        rows = [[change.package, change.good or "-", change.bad or "-", change.verdict] for change in changes]
        tables.append(grid(["package", "good", "bad", "verdict"], rows, style, escape))
    return tables


def search_statements(result: SearchResult) -> list[Statement]:
    search = result.search
    cells = {cell.id: cell for cell in result.cells}
    found = list(map(Statement, [*search.notes, *assumptions(search.changes), _effort(search)]))
    found += [
        Statement(_cause(cause, {change.package: change for change in search.changes})) for cause in search.causes
    ]
    for boundary in result.boundaries:
        statement = boundary_statement(boundary, cells)
        found.append(dataclasses.replace(statement, more=statement.more + _more(boundary)))
    if search.job == "bisect" and not result.boundaries:
        found.append(Statement("No boundary was found."))
    return found + _verdicts(search)


def search_commands(result: SearchResult) -> list[tuple[str, str]]:
    """Each with the words that lead up to it."""
    search = result.search
    commands = {b.command: f"To see {short(b.before)} → {short(b.after)} again:" for b in result.boundaries}
    steps = [["pip", "uninstall", *search.remove]] * bool(search.remove) + [["pip", "install", *search.pin]] * bool(
        search.pin
    )
    pin = [("To get the good end's answers back:", " && ".join(map(shlex.join, steps)))] if steps else []
    return [*((words, command) for command, words in commands.items()), *pin]


def _effort(search: Search) -> str:
    checks = listed(f"`{check}`" for check in search.checks)
    if search.job == "isolate":
        return f"{counted(len(search.tried), 'environment')} were compared on {checks}."
    kind = "commit" if short(search.good) != search.good else "release"
    return (
        f"{len(search.tried)} of the {counted(search.candidates or 0, kind)} of {search.package} from "
        f"{short(search.good)} to {short(search.bad)} were tried, on {checks}."
    )


def _more(boundary: SearchBoundary) -> str:
    parts = [boundary.blame.reason]
    if boundary.commit and boundary.exact:
        parts.append(f'The commit is {boundary.after}, "{boundary.commit}".')
    reasons: dict[str, list[str]] = {}
    for name, reason in boundary.hidden_by.items():
        reasons.setdefault(reason.rstrip("."), []).append(short(name))
    if reasons:
        why = "; ".join(f"{listed(names)} ({reason})" for reason, names in list(reasons.items())[:3])
        more = "; and more" if len(reasons) > 3 else ""
        parts.append(f"The change may lie at any of those, which could not be judged: {why}{more}.")
    if boundary.check != CRASH and boundary.check not in ("base", "adapter") and boundary.figures.get("differing"):
        cases = boundary.figures["differing"]
        parts.append(f"Cases: {', '.join(cases[:5])}{', …' if cases[5:] else '.'}")
    return "".join(f" {part}" for part in parts if part)


def _moved(change: Change) -> str:
    if change.good is None or change.bad is None:
        return f"{'adding' if change.bad else 'removing'} {change.package} {change.bad or change.good}"
    return f"{change.package} {change.good} → {change.bad}"


def _cause(cause: CulpritGroup, changes: dict[str, Change]) -> str:
    what = listed(_moved(changes[name]) for name in cause.culprits)
    if len(cause.culprits) == 1:
        text = f"The culprit is {what}, which is enough to break {cause.reason}."
    elif cause.each_needed:
        text = f"The culprits are {what}, which only together break {cause.reason}."
    else:
        text = f"{what} together break {cause.reason}. Fewer of them would not run, so one may be innocent."
    return text + (f" The resolver had to move {some(cause.moved_with, 8)} along." if cause.moved_with else "")


def _verdicts(search: Search) -> list[Statement]:
    meanings = {
        "cleared": "Cleared, since the answers stay the same with their bad releases",
        "not exercised": "Not exercised, since the engine never imported them",
        "not told apart": "Not told apart from a culprit, since they could not be tried without it",
    }
    groups = {words: [c.package for c in search.changes if c.verdict == verdict] for verdict, words in meanings.items()}
    return [Statement(words, ", ".join(names)) for words, names in groups.items() if names]


def assumptions(changes: list[Change]) -> list[str]:
    """The packages in neither list. Those that come and go are mostly torch's CUDA libraries, so few are named."""
    assumed = [change for change in changes if change.verdict == "assumed"]
    groups = {
        "held": ([f"{c.package} {c.good}" for c in assumed if c.good == c.bad], MOST_ROWS),
        "moved by the resolver": ([_moved(c) for c in assumed if c.good and c.bad and c.good != c.bad], MOST_ROWS),
        "only at the good end": ([c.package for c in assumed if not c.bad], MOST_NAMES),
        "only at the bad end": ([c.package for c in assumed if not c.good], MOST_NAMES),
    }
    return [f"In neither list, and {words}: {some(names, most)}." for words, (names, most) in groups.items() if names]


def findings(matrix: Matrix, of_matrix: Callable[[Matrix], list[Statement]] = statements) -> list[Statement]:
    own = search_statements(matrix) if isinstance(matrix, SearchResult) else of_matrix(matrix)
    if isinstance(matrix, SearchResult):
        own += map(Statement, miniature_caveat(matrix.subject))
    news = _changes_since(matrix.since, {cell.id: cell for cell in matrix.cells}) if matrix.since else []
    conflicts = [_conflict(cell) for cell in matrix.cells if cell.conflicts]
    return [*gaps(matrix), *news, *conflicts, *own, *(Statement(apart_sentence(apart)) for apart in matrix.apart)]


def gaps(matrix: Matrix) -> list[Statement]:
    """Why the results are incomplete."""
    found = []
    if missing := [f"{number}/{count}" for number, count in matrix.missing_shards]:
        lacking = f"shard{'s' * bool(missing[1:])} {some(missing, MOST_NAMES)}"
        found.append(Statement("Incomplete", f"these results lack {lacking}", " `report` merges the shards' folders."))
    if matrix.compares_nothing and not all(cell.reference for cell in matrix.cells):
        found.append(Statement("Incomplete", "no cell could be compared with the reference"))
    if lost := matrix.since and matrix.since.no_longer_measured:
        checks = listed(f"`{name}`" for name in dict.fromkeys(name for names in lost.values() for name in names))
        cells = counted(len(lost), "cell")
        what = f"in {cells}, the earlier results had {checks} and these don't, so a break there can't show"
        found.append(Statement("Incomplete", what))
    return found


def cell_name(cell: Cell) -> str:
    return cell.label + (f" with adapter {cell.adapter}" if cell.adapter and not cell.adapter_untested else "")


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
    elif not since.news and since.no_longer_measured:
        found = []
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
