from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from lora_parity.cli.options import AsJson, CellName, ResultFolder, print_json
from lora_parity.cli.progress import Progress
from lora_parity.words import printable


def repro(
    folder: ResultFolder,
    cell: CellName = None,
    out: Annotated[Path | None, typer.Option(help="A new folder to write. Default: repro-CELL.")] = None,
    adapter: Annotated[
        Path | None, typer.Option(help="The adapter's folder, if the run was on another machine.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Write a folder that shows one cell's fault without this tool, with the text of a bug report.

    Example: lora-parity repro results vllm-0.31.0-alpha --out repro
    """
    from lora_parity.jobs.adapters import find_adapter
    from lora_parity.reports.repro import write_repro
    from lora_parity.results.reading import Results

    progress = Progress()
    found = write_repro(Results.read(folder), cell, out, lambda side: find_adapter(side, adapter, progress))
    if as_json:
        print_json(found)
        return
    print(printable(f"Wrote {found['folder']}. BUG.md is the text to post."))
    print(printable(found["limit"] or "`sh run.sh` there shows the fault."))
    print("It holds your prompts and adapter, so look through it before you share it.")
