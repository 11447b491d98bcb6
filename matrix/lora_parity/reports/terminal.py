"""The report for a terminal. It ends with the findings."""

from __future__ import annotations

from lora_parity.reports.sentences import sentences
from lora_parity.reports.table import cell_table, heading, run_table
from lora_parity.reports.words import printable
from lora_parity.results.values import Matrix


def terminal_report(matrix: Matrix) -> str:
    findings = "\n".join(f"- {printable(sentence)}" for sentence in sentences(matrix))
    return "\n\n".join([printable(heading(matrix)), run_table(matrix), cell_table(matrix), findings])
