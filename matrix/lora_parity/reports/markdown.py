"""Writes Markdown: the whole report for a bug tracker, and one compact table for a README."""

import functools
import re
from collections import defaultdict

from lora_parity.core.checks import CHECKS
from lora_parity.core.text import printable
from lora_parity.reports.cause_links import cause_links
from lora_parity.reports.findings import findings
from lora_parity.reports.needs import NEEDS_MARK, footnotes, marked, notes_on_cells
from lora_parity.reports.quantisation import cost_tables
from lora_parity.reports.risks import RISKS_TITLE, risk_statements
from lora_parity.reports.searches import search_commands, search_tables
from lora_parity.reports.statement import Statement
from lora_parity.reports.tables import LEGEND, STATUS_MARKS, adapter_of, cell_table, grid, heading, name_of, run_table
from lora_parity.results.cells import Cell
from lora_parity.results.model import Matrix
from lora_parity.results.searches import SearchResult

_CHECK_IN_BACKTICKS = f"`(?:{'|'.join(CHECKS)})`"
_SIGN = r"[\\`*\[\]<>|&~#$@]"
#: An underscore inside a word is no markup.
_OUTER_UNDERSCORE = r"(?<![^\W_])_|_(?![^\W_])"
_MARKUP = re.compile(f"({_CHECK_IN_BACKTICKS})|{_SIGN}|{_OUTER_UNDERSCORE}")


@functools.lru_cache(maxsize=1 << 14)
def escape(text: str) -> str:
    """Returns Markdown that shows the text as it is. A check's name in backticks is the only markup let through."""
    return _MARKUP.sub(_escape_match, printable(text))


def _escape_match(match: re.Match[str]) -> str:
    check_in_backticks = match[1]
    return check_in_backticks or f"\\{match[0]}"


def _bullets(statements: list[Statement]) -> str:
    return "\n".join(f"- {escape(str(statement))}" for statement in statements)


def _code(line: str) -> str:
    # An indented line is code whatever it holds, where a fence could be closed from inside.
    return f"    {printable(line)}"


def _command_section(cells: list[Cell]) -> list[str]:
    """Returns the paragraphs with the servers' commands and the remedies. There are none if no cell has a command."""
    paragraphs = []
    for note in notes_on_cells(cells):
        paragraphs.append(escape(note.words))
        if note.line:
            paragraphs.append(_code(note.line))
    return ["## Commands", *paragraphs] if paragraphs else []


def markdown_report(matrix: Matrix) -> str:
    """Returns the text of matrix.md, which has every finding and every cell."""
    parts = ["# LoRA parity", escape(heading(matrix)), _bullets(findings(matrix))]
    if isinstance(matrix, SearchResult):
        for introduction, command in search_commands(matrix):
            parts += [escape(introduction), _code(command)]
        parts += search_tables(matrix, "github", escape)
    elif risks := risk_statements(matrix.cells):
        parts += [RISKS_TITLE, _bullets(risks)]
    parts += [
        cell_table(matrix, "github", escape),
        *map(escape, [*footnotes(matrix.cells), *cause_links(matrix.cells)]),
        "Δ is the absolute difference in logprob from the reference, with the adapter where it was measured.",
        *cost_tables(matrix.cells, "github", escape),
        run_table(matrix, "github", escape),
        *_command_section(matrix.cells),
    ]
    return "\n\n".join(parts) + "\n"


def compact_table(matrix: Matrix) -> str:
    """Returns a table with a row for each run, and a column for each adapter, or for each check if there is one."""
    cells_by_run: dict[str, dict[str | None, Cell]] = defaultdict(dict)
    for cell in matrix.cells:
        cells_by_run[name_of(cell.label, cell.reference)][adapter_of(cell)] = cell
    adapters = list(dict.fromkeys(map(adapter_of, matrix.cells)))
    checks = matrix.subject["checks"]
    columns = checks
    if len(adapters) > 1:
        columns = [adapter or "no adapter" for adapter in adapters]

    rows = []
    used_marks: set[str] = set()
    for run, cells in cells_by_run.items():
        marks = _row_marks(cells, adapters, checks)
        used_marks.update(mark.removesuffix(NEEDS_MARK) for mark in marks)
        has_conflict = any(cell.conflicts for cell in cells.values())
        rows.append([f"{run} (conflict)" if has_conflict else run, *marks])
    table = grid(["run", *columns], rows, "github", escape)
    legend = " · ".join(f"{mark} {words}" for mark, words in LEGEND.items() if mark in used_marks)
    notes = map(escape, footnotes(matrix.cells))
    return "\n\n".join([table, legend, *notes, escape(heading(matrix))]) + "\n"


def _row_marks(cells: dict[str | None, Cell], adapters: list[str | None], checks: list[str]) -> list[str]:
    """Returns one run's sign in each column of the compact table, given its cells by their adapters."""
    if len(adapters) == 1:
        (cell,) = cells.values()
        return [_mark(cell, cell.status_at(check)) for check in checks]
    marks = []
    for adapter in adapters:
        if adapter in cells:
            marks.append(_mark(cells[adapter], cells[adapter].status))
        else:
            marks.append(STATUS_MARKS["not_run"])
    return marks


def _mark(cell: Cell, status: str) -> str:
    """Returns the sign for the status of the cell, or of one of its checks."""
    sign = STATUS_MARKS[status]
    return marked(sign, cell) if status == "agree" else sign
