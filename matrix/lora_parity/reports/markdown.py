"""The report for a bug tracker or a README: the findings, with the tables below them."""

from __future__ import annotations

import re

from lora_parity.ladder import LADDER
from lora_parity.reports.searches import search_commands, search_sentences, search_tables
from lora_parity.reports.sentences import RISKS, risk_sentences, sentences
from lora_parity.reports.table import cell_table, heading, run_table
from lora_parity.reports.words import printable
from lora_parity.results.searches import SearchResult
from lora_parity.results.values import Matrix

#: A check's name in backticks is the only markup let through. An underscore inside a word is none.
_MARKUP = re.compile(rf"(`(?:{'|'.join(LADDER)})`)|[\\`*\[\]<>|&~#$@]|(?<![^\W_])_|_(?![^\W_])")


def escape(text: str) -> str:
    return _MARKUP.sub(lambda match: match[1] or f"\\{match[0]}", printable(text))


def _bullets(lines: list[str]) -> str:
    return "\n".join(f"- {escape(line)}" for line in lines)


def markdown_report(matrix: Matrix) -> str:
    if isinstance(matrix, SearchResult):
        # An indented line is code whatever it holds, where a fence could be closed from inside.
        commands = [f"{escape(words)}\n\n    {printable(command)}" for words, command in search_commands(matrix)]
        found, more = search_sentences(matrix), [*commands, *search_tables(matrix, "github", escape)]
    else:
        found, risks = sentences(matrix), risk_sentences(matrix.cells)
        more = [RISKS, _bullets(risks)] if risks else []
    parts = [
        "# LoRA parity",
        escape(heading(matrix)),
        _bullets(found),
        *more,
        cell_table(matrix, "github", escape),
        "Δ is the absolute difference in logprob from the reference, with the adapter where it was measured.",
        run_table(matrix, "github", escape),
    ]
    return "\n\n".join(parts) + "\n"
