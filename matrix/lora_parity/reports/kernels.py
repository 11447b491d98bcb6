"""All that reports say about runs whose GPU kernels ran on the CPU, in Triton's interpreter.

The other reports call these functions for every run, and don't know how its kernels were run.
"""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from lora_parity.core.text import counted, some
from lora_parity.reports.statement import MOST_NAMED, distinct_labels
from lora_parity.results.cells import Cell

INTERPRETED = "GPU kernels, interpreted"


def is_interpreted(cell: Cell) -> bool:
    """Returns whether the GPU kernels of a cell's engine were run on the CPU, by Triton's interpreter."""
    return cell.settings.get("kernels") == "triton"


def device_note(cell: Cell) -> str | None:
    """Returns the words that go beside the name of the cell's CPU, or None if its kernels ran as usual."""
    return INTERPRETED if is_interpreted(cell) else None


def kernel_notes(cells: Iterable[Cell]) -> list[str]:
    """Returns a note on the runs whose kernels were interpreted, if any of them was measured."""
    measured = [cell for cell in cells if is_interpreted(cell) and cell.date]
    if not measured:
        return []
    note = f"{INTERPRETED}: {some(distinct_labels(measured), MOST_NAMED)} ran on the CPU, in Triton's interpreter."
    for cell in measured:
        if most_cases := cell.setup.get("most_cases"):
            return [f"{note} That is slow, so only the first {most_cases} cases were taken."]
    return [note]


def plan_notes(plan: Mapping[str, Any]) -> list[str]:
    """Returns a line for each planned run whose kernels will be interpreted, with the time that it will take."""
    lines = []
    for run in plan["interpreted"]:
        minutes = math.ceil(run["seconds"] / 60)
        line = f"{run['label']}: {INTERPRETED}, for roughly {counted(minutes, 'minute')}"
        if run["most_cases"]:
            line += f", on the first {run['most_cases']} cases"
        lines.append(f"{line}.")
    return lines


def bug_report_note(cells: Iterable[Cell]) -> str | None:
    """Returns what an engine's maintainers must know of how the kernels ran, or None if they ran as usual."""
    if any(is_interpreted(cell) for cell in cells):
        return "No GPU was used: the engine's own GPU kernels ran in Triton's interpreter, with the shims in `shims/`."
    return None


def harness_keys(cell: Cell) -> dict[str, bool]:
    """Returns the part of the harness's setup that has it run the kernels as they ran for this cell."""
    return {"interpreted": is_interpreted(cell)}
