"""What every table must state about how it was measured."""

from __future__ import annotations

from collections.abc import Iterable

from lora_parity.results.values import Cell, Matrix
from lora_parity.words import counted, some

MOST_NAMED = 8


def device_of(cell: Cell) -> str:
    gpus = cell.hardware.get("gpus") if cell.settings["device"] == "cuda" else None
    return f"{cell.settings['device']} ({gpus[0]['name'] if gpus else cell.hardware['cpu']})"


def dtype_of(cell: Cell) -> str:
    asked: str = cell.settings["dtype"]
    return f"auto ({cell.loaded['dtype']})" if asked == "auto" and cell.loaded.get("dtype") else asked


def _all(values: Iterable[str]) -> str:
    return some(list(dict.fromkeys(values)) or ["none"], MOST_NAMED)


def facts(matrix: Matrix, cells: list[Cell] | None = None) -> dict[str, str]:
    """Of these cells, or of all. Those that never ran don't count."""
    cells = cells or matrix.measurements
    ran = [cell for cell in cells if cell.date] or cells
    models = [cell.sources.get("model", matrix.subject["model"]) for cell in ran]
    days = sorted({cell.date[:10] for cell in ran if cell.date}) or ["none"]
    return {
        "model": _all(model["name"] for model in models),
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
