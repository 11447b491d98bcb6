from __future__ import annotations

from lora_parity.cli.options import AsJson, CellName, ResultFolder, print_json


def explain(
    folder: ResultFolder,
    cell: CellName = None,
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
