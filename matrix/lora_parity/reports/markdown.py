"""Markdown: the whole report for a bug tracker, and one compact table for a README."""

import functools
import re

from lora_parity.core.checks import CHECKS
from lora_parity.core.text import printable
from lora_parity.reports.findings import findings, search_commands, search_tables
from lora_parity.reports.sentences import RISKS, Statement, risk_statements
from lora_parity.reports.tables import LEGEND, STATUS_MARKS, adapter_of, cell_table, grid, heading, name_of, run_table
from lora_parity.results.model import Cell, Matrix
from lora_parity.results.searches import SearchResult

#: A check's name in backticks is the only markup let through. An underscore inside a word is none.
_MARKUP = re.compile(rf"(`(?:{'|'.join(CHECKS)})`)|[\\`*\[\]<>|&~#$@]|(?<![^\W_])_|_(?![^\W_])")


@functools.lru_cache(maxsize=1 << 14)
def escape(text: str) -> str:
    return _MARKUP.sub(lambda match: match[1] or f"\\{match[0]}", printable(text))


def _bullets(lines: list[Statement]) -> str:
    return "\n".join(f"- {escape(str(line))}" for line in lines)


def markdown_report(matrix: Matrix) -> str:
    if isinstance(matrix, SearchResult):
        # An indented line is code whatever it holds, where a fence could be closed from inside.
        commands = [f"{escape(words)}\n\n    {printable(command)}" for words, command in search_commands(matrix)]
        more = [*commands, *search_tables(matrix, "github", escape)]
    else:
        risks = risk_statements(matrix.cells)
        more = [RISKS, _bullets(risks)] if risks else []
    parts = [
        "# LoRA parity",
        escape(heading(matrix)),
        _bullets(findings(matrix)),
        *more,
        cell_table(matrix, "github", escape),
        "Δ is the absolute difference in logprob from the reference, with the adapter where it was measured.",
        run_table(matrix, "github", escape),
    ]
    return "\n\n".join(parts) + "\n"


def compact_table(matrix: Matrix) -> str:
    """A row for each run; a column for each adapter, or for each check where there is only one."""
    runs: dict[str, dict[str | None, Cell]] = {}
    for cell in matrix.cells:
        runs.setdefault(name_of(cell.label, cell.reference), {})[adapter_of(cell)] = cell
    adapters = list(dict.fromkeys(map(adapter_of, matrix.cells)))
    columns: list[str] = [adapter or "no adapter" for adapter in adapters] if adapters[1:] else matrix.subject["checks"]

    def statuses(cells: dict[str | None, Cell]) -> list[str]:
        if adapters[1:]:
            return [cells[name].status if name in cells else "not_run" for name in adapters]
        (cell,) = cells.values()
        return [cell.status_at(check) for check in columns]

    found = {name: statuses(cells) for name, cells in runs.items()}
    conflicts = {name for name, cells in runs.items() if any(cell.conflicts for cell in cells.values())}
    rows = [
        [name + " (conflict)" * (name in conflicts), *(STATUS_MARKS[s] for s in row)] for name, row in found.items()
    ]
    used = {STATUS_MARKS[status] for row in found.values() for status in row}
    legend = " · ".join(f"{mark} {words}" for mark, words in LEGEND.items() if mark in used)
    return "\n\n".join([grid(["run", *columns], rows, "github", escape), legend, escape(heading(matrix))]) + "\n"
