"""The table of cells, and the lines that say how they were measured."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from tabulate import tabulate

from lora_parity.reports.words import counted, printable
from lora_parity.results.values import Cell, Matrix

MARKS = {"agree": "ok", "differs": "DIFFERS", "inconclusive": "?", "unsupported": "refused", "not_run": "-"}


def grid(
    headers: Sequence[str],
    rows: Iterable[Sequence[str]],
    style: str = "simple",
    escape: Callable[[str], str] = printable,
) -> str:
    # Left to itself, tabulate would print version 4.40 as 4.4.
    return tabulate([[escape(text) for text in row] for row in rows], headers, tablefmt=style, disable_numparse=True)


def name_of(label: str, reference: bool) -> str:
    return f"{label} (reference)" if reference else label


def _distance(cell: Cell) -> str:
    for check in ("adapter", "base"):
        figures = cell.checks[check].figures if check in cell.checks else {}
        if "mean_abs" in figures and not cell.reference:
            return f"{figures['mean_abs']:.2g} / {figures['max_abs']:.2g}"
    return "-"


def cell_table(matrix: Matrix, style: str = "simple", escape: Callable[[str], str] = printable) -> str:
    checks = matrix.subject["checks"]
    rows = [
        [
            name_of(cell.label, cell.reference),
            cell.adapter or "-",
            cell.status,
            *(MARKS[cell.checks[check].status] for check in checks),
            _distance(cell),
        ]
        for cell in matrix.cells
    ]
    return grid(["run", "adapter", "status", *checks, "Δ mean / max"], rows, style, escape)


def run_table(matrix: Matrix, style: str = "simple", escape: Callable[[str], str] = printable) -> str:
    runs = {(cell.label, cell.reference): cell for cell in matrix.cells}
    rows = [
        [
            name_of(cell.label, cell.reference),
            *(cell.packages.get(name, "-") for name in ("torch", "transformers", "peft")),
            cell.settings["python"] or "-",
            cell.settings["dtype"],
            ", ".join(cell.shims) or "-",
        ]
        for cell in runs.values()
    ]
    return grid(["run", "torch", "transformers", "peft", "python", "dtype", "shims"], rows, style, escape)


def heading(matrix: Matrix) -> str:
    model, first = matrix.subject["model"], matrix.cells[0]
    revision = f"@{model['revision'][:8]}" if model["revision"] else ""
    device = first.hardware["gpus"][0]["name"] if first.hardware.get("gpus") else first.hardware["cpu"]
    date = max(cell.date or "" for cell in matrix.cells)[:10]
    return (
        f"{model['name']}{revision}, {counted(matrix.subject['cases']['count'], 'case')}, "
        f"on {first.settings['device']} ({device}) in {first.settings['runtime']}, {date}, lora-parity {matrix.tool}"
    )
