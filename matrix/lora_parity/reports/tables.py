"""The tables of cells and of runs, and what every table must state about how it was measured."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from tabulate import tabulate

from lora_parity.core.text import counted, printable, some
from lora_parity.results.model import Cell, Matrix

STATUS_MARKS = {
    "agree": "✓",
    "inconclusive": "?",
    "unsupported": "⊘",
    "differs": "✕",
    "crashed": "!",
    "timeout": "!",
    "unresolvable": "∅",
    "build_failed": "∅",
    "skipped": "·",
    "not_run": "·",
}
LEGEND = {
    "✓": "agrees",
    "✕": "differs",
    "!": "crashes or hangs",
    "⊘": "refuses",
    "?": "inconclusive",
    "∅": "can't be installed",
    "·": "not measured",
}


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


def adapter_of(cell: Cell) -> str | None:
    """For a place where its status stands beside it."""
    return f"{cell.adapter} (not tested)" if cell.adapter_untested else cell.adapter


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
            adapter_of(cell) or "-",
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


MOST_NAMED = 8
INTERPRETED = "GPU kernels, interpreted"


def device_of(cell: Cell) -> str:
    gpus = cell.hardware.get("gpus") if cell.settings["device"] == "cuda" else None
    if cell.interpreted:
        return f"cpu ({cell.hardware['cpu']}; {INTERPRETED})"
    return f"{cell.settings['device']} ({gpus[0]['name'] if gpus else cell.hardware['cpu']})"


def dtype_of(cell: Cell) -> str:
    asked: str = cell.settings["dtype"]
    return f"auto ({cell.loaded['dtype']})" if asked == "auto" and cell.loaded.get("dtype") else asked


def _all(values: Iterable[str]) -> str:
    return some(list(dict.fromkeys(values)) or ["none"], MOST_NAMED)


def model_name(source: Mapping[str, Any]) -> str:
    return f"a miniature of {source['name']}" if source.get("miniature") else str(source["name"])


def circumstances(cell: Cell) -> tuple[Any, ...]:
    """All that `facts` takes from a cell."""
    model, day = cell.sources.get("model", {}), cell.date and cell.date[:10]
    named = model.get("name"), model.get("revision"), model.get("digest"), bool(model.get("miniature"))
    return *named, day, device_of(cell), dtype_of(cell), cell.settings["runtime"], *cell.shims


def facts(matrix: Matrix, cells: list[Cell] | None = None) -> dict[str, str]:
    """Of these cells, or of all. Those that never ran don't count."""
    cells = list({circumstances(cell): cell for cell in cells or matrix.measurements}.values())
    ran = [cell for cell in cells if cell.date] or cells
    models = [cell.sources.get("model", matrix.subject["model"]) for cell in ran]
    days = sorted({cell.date[:10] for cell in ran if cell.date}) or ["none"]
    return {
        "model": _all(model_name(model) for model in models),
        "commit": _all(model.get("revision") or f"none (digest {model['digest']})" for model in models),
        "cases": str(matrix.subject["cases"]["count"]),
        "device": _all(map(device_of, ran)),
        "runtime": _all(cell.settings["runtime"] for cell in ran),
        "dtype": _all(map(dtype_of, ran)),
        "shims": _all(shim for cell in ran for shim in cell.shims),
        "date": " to ".join(dict.fromkeys([days[0], days[-1]])),
        "tool": f"lora-parity {matrix.tool}",
    }


def heading(matrix: Matrix, cells: list[Cell] | None = None) -> str:
    known = facts(matrix, cells)
    return (
        f"{known['model']}, commit {known['commit']}; {counted(matrix.subject['cases']['count'], 'case')}; "
        f"{known['dtype']} on {known['device']} in {known['runtime']}; shims: {known['shims']}; "
        f"{known['date']}; {known['tool']}"
    )
