"""Writes Markdown: the whole report for a bug tracker, and one compact table for a README."""

import functools
import re
from collections import defaultdict

from lora_parity.core.checks import CHECKS
from lora_parity.core.text import printable
from lora_parity.reports.findings import findings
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


def markdown_report(matrix: Matrix) -> str:
    """Returns the text of matrix.md, which has every finding and every cell."""
    parts = ["# LoRA parity", escape(heading(matrix)), _bullets(findings(matrix))]
    if isinstance(matrix, SearchResult):
        for introduction, command in search_commands(matrix):
            # An indented line is code whatever it holds, where a fence could be closed from inside.
            parts += [escape(introduction), f"    {printable(command)}"]
        parts += search_tables(matrix, "github", escape)
    elif risks := risk_statements(matrix.cells):
        parts += [RISKS_TITLE, _bullets(risks)]
    parts += [
        cell_table(matrix, "github", escape),
        "Δ is the absolute difference in logprob from the reference, with the adapter where it was measured.",
        run_table(matrix, "github", escape),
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
    used_marks = set()
    for run, cells in cells_by_run.items():
        marks = [STATUS_MARKS[status] for status in _row_statuses(cells, adapters, checks)]
        used_marks.update(marks)
        has_conflict = any(cell.conflicts for cell in cells.values())
        rows.append([f"{run} (conflict)" if has_conflict else run, *marks])
    table = grid(["run", *columns], rows, "github", escape)
    legend = " · ".join(f"{mark} {words}" for mark, words in LEGEND.items() if mark in used_marks)
    return "\n\n".join([table, legend, escape(heading(matrix))]) + "\n"


def _row_statuses(cells: dict[str | None, Cell], adapters: list[str | None], checks: list[str]) -> list[str]:
    """Returns one run's status in each column of the compact table, given its cells by their adapters."""
    if len(adapters) > 1:
        return [cells[adapter].status if adapter in cells else "not_run" for adapter in adapters]
    (cell,) = cells.values()
    return [cell.status_at(check) for check in checks]
