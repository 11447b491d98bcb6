from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from lora_parity.cli.options import DEFAULT_SPEC, AsJson, Device, Refresh, Runtime, SpecPath, print_json
from lora_parity.cli.progress import Progress


def run(
    spec: SpecPath = DEFAULT_SPEC,
    out: Annotated[Path | None, typer.Option(help="The result folder. Default: lora-parity-results/NAME.")] = None,
    strict: Annotated[bool, typer.Option("--strict", help="Exit with 1 unless every cell agrees.")] = False,
    device: Device = None,
    runtime: Runtime = None,
    refresh: Refresh = False,
    as_json: AsJson = False,
) -> None:
    """Run a spec's matrix and name the versions that break agreement.

    Example: lora-parity run matrix.yaml --out results
    """
    from lora_parity.cache import write_text
    from lora_parity.jobs import run as job
    from lora_parity.reports.markdown import markdown_report
    from lora_parity.reports.terminal import terminal_report
    from lora_parity.results.folder import MARKDOWN_FILE
    from lora_parity.spec.load import load_spec

    progress = Progress()
    out = out or Path("lora-parity-results", spec.stem)
    matrix = job.run(load_spec(spec, device=device, runtime=runtime), out, refresh=refresh, listener=progress)
    write_text(out / MARKDOWN_FILE, markdown_report(matrix))
    progress.note(f"Runs: {matrix.runs['executed']} executed, {matrix.runs['cached']} cached. The results are in {out}")
    if as_json:
        print_json(matrix.to_json())
    else:
        print(f"\n{terminal_report(matrix)}")
    if strict and any(cell.status != "agree" for cell in matrix.cells):
        raise typer.Exit(1)
