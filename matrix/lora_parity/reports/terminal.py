"""The report for a terminal. It ends with the findings."""

from __future__ import annotations

from lora_parity.reports.facts import heading
from lora_parity.reports.findings import findings
from lora_parity.reports.searches import search_commands, search_tables
from lora_parity.reports.sentences import RISKS, risk_sentences
from lora_parity.reports.table import cell_table, run_table
from lora_parity.results.searches import SearchResult
from lora_parity.results.values import Matrix
from lora_parity.words import printable

#: More don't fit a terminal's memory. The written reports have them all.
MOST_CELLS = 1000


def terminal_report(matrix: Matrix) -> str:
    if isinstance(matrix, SearchResult):
        commands = [f"{printable(words)}\n  {printable(command)}" for words, command in search_commands(matrix)]
        parts = [*search_tables(matrix), _bullets(findings(matrix)), *commands]
    else:
        risks = [f"{RISKS}\n{_bullets(found)}"] if (found := risk_sentences(matrix.cells)) else []
        parts = [
            *([run_table(matrix), cell_table(matrix)] if len(matrix.cells) <= MOST_CELLS else []),
            *risks,
            "Findings:\n" * bool(risks) + _bullets(findings(matrix)),
        ]
    return "\n\n".join([printable(heading(matrix)), *parts])


def _bullets(lines: list[str]) -> str:
    return "\n".join(f"- {printable(line)}" for line in lines)
