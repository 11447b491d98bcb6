from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from lora_parity.cli.options import AsJson, print_json


def explain(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A result folder.")],
    cell: Annotated[str | None, typer.Argument(metavar="CELL", help="A cell's id, its start, or its label.")] = None,
    as_json: AsJson = False,
) -> None:
    """Show the evidence for one cell: its ladder, worst cases, packages and warnings.

    Example: lora-parity explain results vllm-0.31.0-alpha
    """
    from lora_parity.reports.explanation import explanation
    from lora_parity.reports.explanation_text import explanation_text
    from lora_parity.results.reading import Results

    found = explanation(Results.read(folder), cell)
    if as_json:
        print_json(found)
    else:
        print(explanation_text(found))
