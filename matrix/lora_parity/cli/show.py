"""How a job that wrote a result folder ends."""

from __future__ import annotations

import shlex
from pathlib import Path
from typing import TYPE_CHECKING

from lora_parity.cli.options import print_json
from lora_parity.cli.progress import Progress

if TYPE_CHECKING:
    from lora_parity.results.values import Matrix


def show(matrix: Matrix, out: Path, progress: Progress, *, as_json: bool) -> None:
    from lora_parity.reports.files import write_reports

    write_reports(out, matrix)
    progress.note(f"Runs: {matrix.runs['executed']} executed, {matrix.runs['cached']} cached. The results are in {out}")
    print_results(matrix, out, progress, as_json=as_json)


def print_results(matrix: Matrix, out: Path, progress: Progress, *, as_json: bool) -> None:
    from lora_parity.reports.terminal import terminal_report

    if cell := next((cell for cell in matrix.cells if cell.failed_checks), None):
        progress.note(f"For a cell's evidence: {shlex.join(['lora-parity', 'explain', str(out), cell.id])}")
    if as_json:
        print_json(matrix.to_json())
    else:
        print(f"\n{terminal_report(matrix)}")
