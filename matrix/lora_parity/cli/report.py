from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from lora_parity.cli.options import AsJson
from lora_parity.cli.progress import Progress
from lora_parity.cli.show import print_results


def report(
    folders: Annotated[list[Path], typer.Argument(metavar="DIR...", help="Result folders, or their matrix.json.")],
    out: Annotated[Path, typer.Option(help="The folder to write.")] = Path("lora-parity-results/report"),
    against: Annotated[
        Path | None, typer.Option(metavar="OLD", help="Earlier results: list what broke and was fixed since.")
    ] = None,
    strict: Annotated[
        bool, typer.Option("--strict", help="Exit with 1 unless every cell agrees; with --against, on a new failure.")
    ] = False,
    redact: Annotated[bool, typer.Option("--redact", help="Leave out prompts, outputs and token ids.")] = False,
    keep: Annotated[
        str,
        typer.Option(metavar="records|logs|locks", help="The evidence to copy: all, all but records, or only locks."),
    ] = "records",
    formats: Annotated[
        list[str] | None,
        typer.Option("--format", help="Only html, markdown, table, csv, junit, badge or constraints. Repeatable."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Merge results, also from other machines, and write a web page, tables, a badge and constraints files.

    Example: lora-parity report results-a100 results-h100 --against last-week --out site
    """
    from lora_parity.jobs import report as job
    from lora_parity.reports.files import chosen_formats, write_reports

    progress, chosen = Progress(), chosen_formats(formats)
    written = job.report(folders, out, against=against, redact=redact, keep=keep, listener=progress)
    for folder, matrix in written.items():
        write_reports(folder, matrix, chosen)
        progress.note(f"Wrote {folder}")
    print_results(written[out], out, progress, as_json=as_json)
    if strict and any(matrix.fails for matrix in written.values()):
        raise typer.Exit(1)
