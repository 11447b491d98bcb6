"""The report for a bug tracker or a README: the findings, with the tables below them."""

from __future__ import annotations

import re

from lora_parity.ladder import LADDER
from lora_parity.reports.sentences import sentences
from lora_parity.reports.table import cell_table, heading, run_table
from lora_parity.reports.words import printable
from lora_parity.results.values import Matrix

#: A check's name in backticks is the only markup let through. An underscore inside a word is none.
_MARKUP = re.compile(rf"(`(?:{'|'.join(LADDER)})`)|[\\`*\[\]<>|&~#$@]|(?<![^\W_])_|_(?![^\W_])")


def escape(text: str) -> str:
    return _MARKUP.sub(lambda match: match[1] or f"\\{match[0]}", printable(text))


def markdown_report(matrix: Matrix) -> str:
    parts = [
        "# LoRA parity",
        escape(heading(matrix)),
        "\n".join(f"- {escape(sentence)}" for sentence in sentences(matrix)),
        cell_table(matrix, "github", escape),
        "Δ is the absolute difference in logprob from the reference, with the adapter where it was measured.",
        run_table(matrix, "github", escape),
    ]
    return "\n\n".join(parts) + "\n"
