"""Lays out the measured verdict that `check` prints."""

import shlex
from pathlib import Path

from lora_parity.core.text import counted
from lora_parity.reports import verdict
from lora_parity.reports.sentences import caveats
from lora_parity.reports.statement import printable_lines
from lora_parity.reports.subjects import model_name
from lora_parity.reports.tables import device_of, dtype_of
from lora_parity.results.model import Matrix

#: The spec that `check` writes into its result folder.
SPEC_NAME = "check.yaml"


def check_text(matrix: Matrix, out: Path) -> str:
    """Returns the verdict on each run that `check` measured, and what to do next. `out` is the result folder."""
    lines = [_how_measured(matrix)]
    for cell in matrix.cells:
        if not cell.reference or cell.status != "agree":
            lines += verdict.as_answer(cell)
    lines += caveats(matrix)
    lines.append(f"The report to post is {out / 'matrix.md'}.")
    lines.append(_next_step(matrix, out))
    return printable_lines(lines)


def _how_measured(matrix: Matrix) -> str:
    reference = matrix.cells[0]
    versions = reference.packages
    stack = ", ".join(f"{name} {versions[name]}" for name in ("transformers", "peft") if name in versions)
    cases = counted(matrix.subject["cases"]["count"], "case")
    return (
        f"Measured on {model_name(reference.sources['model'])}, with {cases}, "
        f"against {stack} in {dtype_of(reference)} on {device_of(reference)}:"
    )


def _next_step(matrix: Matrix, out: Path) -> str:
    """Returns the most useful command to run next: a repair, else a look at the evidence, else a fuller run."""
    failing = [cell for cell in matrix.cells if cell.status != "agree"]
    for cell in failing:
        if command := verdict.repair_command(cell.cause):
            return f"Next, to repair the adapter: {command}"
    if failing:
        command = shlex.join(["lora-parity", "explain", str(out), failing[0].id])
        return f"Next, for the evidence: {command}"
    command = shlex.join(["lora-parity", "run", str(out / SPEC_NAME)])
    return f"Next, put your own cases and generation settings into its spec, and: {command}"
