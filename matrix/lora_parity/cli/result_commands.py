"""The commands that work on a folder of results."""

from pathlib import Path
from typing import Annotated

import typer

from lora_parity.cli import options
from lora_parity.cli.output import Progress, note, show, show_matrix


def report(
    folders: Annotated[list[Path], typer.Argument(metavar="DIR...", help="Result folders, or their matrix.json.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder to write.")] = Path("lora-parity-results/report"),
    against: Annotated[
        Path | None, typer.Option(metavar="OLD", help="Earlier results: list what broke and was fixed since.")
    ] = None,
    strict: Annotated[
        bool, typer.Option("--strict", help="Exit with 1 unless every cell agrees; with --against, on a new failure.")
    ] = False,
    redact: options.Redact = False,
    keep: options.Keep = "records",
    formats: Annotated[
        list[str] | None,
        typer.Option(
            "--format", metavar="NAME", help="Only html, markdown, table, csv, junit, badge or constraints. Repeatable."
        ),
    ] = None,
    as_json: options.AsJson = False,
) -> None:
    """Merge results, also from other machines, and write a web page, tables, a badge and constraints files.

    Example: lora-parity report results-a100 results-h100 --against last-week --out site
    """
    from lora_parity import api

    written = api.report(folders, out, against=against, redact=redact, keep=keep, formats=formats, listener=Progress())
    for folder in written:
        note(f"Wrote {folder}")
    first_matrix = next(iter(written.values()))
    show_matrix(first_matrix, out, as_json=as_json, measured=False)
    if not strict:
        return
    if any(matrix.fails or matrix.incomplete for matrix in written.values()):
        raise typer.Exit(1)


def explain(folder: options.ResultFolder, cell: options.CellName = None, as_json: options.AsJson = False) -> None:
    """Show the evidence for one cell: its ladder, worst cases, packages and warnings.

    Example: lora-parity explain results vllm-0.31.0-alpha
    """
    from lora_parity import api
    from lora_parity.api import text

    explanation = api.explain(folder, cell)
    show(explanation, text.explanation_text, as_json=as_json)


def repro(
    folder: options.ResultFolder,
    cell: options.CellName = None,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="A new folder to write. Default: repro-CELL.")] = None,
    adapter: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The adapter's folder, if the run was on another machine.")
    ] = None,
    as_json: options.AsJson = False,
) -> None:
    """Write a folder that shows one cell's fault without this tool, with the text of a bug report.

    Example: lora-parity repro results vllm-0.31.0-alpha --out repro
    """
    from lora_parity import api
    from lora_parity.api import text

    written = api.repro(folder, cell, out=out, adapter=adapter, listener=Progress())
    show(written, text.repro_text, as_json=as_json)
