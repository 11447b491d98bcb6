"""The tables of cells and of runs."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from tabulate import tabulate

from lora_parity.results.values import Cell, Matrix
from lora_parity.words import printable

MARKS = {"agree": "ok", "differs": "DIFFERS", "inconclusive": "?", "unsupported": "refused", "not_run": "-"}
#: Aligning a longer Markdown table takes seconds, and nobody reads its source.
MOST_ALIGNED = 300


def grid(
    headers: Sequence[str],
    rows: Iterable[Sequence[str]],
    style: str = "simple",
    escape: Callable[[str], str] = printable,
) -> str:
    table = [[escape(text) for text in row] for row in [headers, *rows]]
    if style == "github" and len(table) > MOST_ALIGNED:
        return "\n".join(f"| {' | '.join(row)} |" for row in [table[0], ["---"] * len(headers), *table[1:]])
    # Left to itself, tabulate would print version 4.40 as 4.4.
    return tabulate(table[1:], table[0], tablefmt=style, disable_numparse=True)


def name_of(label: str, reference: bool) -> str:
    return f"{label} (reference)" if reference else label


def distance_of(cell: Cell) -> tuple[float, float] | None:
    """The mean and the largest Δ, with the adapter where that was measured."""
    for check in ("adapter", "base"):
        figures = cell.checks[check].figures if check in cell.checks else {}
        if {"mean_abs", "max_abs"} <= figures.keys() and not cell.reference:
            return figures["mean_abs"], figures["max_abs"]
    return None


def cell_table(matrix: Matrix, style: str = "simple", escape: Callable[[str], str] = printable) -> str:
    checks = matrix.subject["checks"]
    rows = [
        [
            name_of(cell.label, cell.reference),
            cell.adapter or "-",
            cell.status + " (conflict)" * bool(cell.conflicts),
            *(MARKS[cell.checks[check].status] for check in checks),
            " / ".join(f"{size:.2g}" for size in distance_of(cell) or ()) or "-",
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
