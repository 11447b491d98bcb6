"""Says what quantising to GGUF costs each cell, and which is the smallest file that keeps the fine-tune."""

from collections import defaultdict
from collections.abc import Iterable

from lora_parity.core.text import printable
from lora_parity.reports.statement import for_adapters
from lora_parity.reports.tables import Escape, distance_of, grid
from lora_parity.results.cells import Cell
from lora_parity_harness.protocol import bits_in

HEADERS = ("run", "adapter", "type", "size", "effect retained", "answers changed", "mean Δ", "status")


def is_quantised(cell: Cell) -> bool:
    """Returns whether the cell's server had a quantised GGUF file, or a quantised KV cache."""
    return bool(bits_in(str(cell.loaded.get("precision"))))


def file_type(cell: Cell) -> str:
    return str(cell.loaded["gguf"]["type"]).upper()


def _share(cell: Cell, check: str, figure: str) -> str | None:
    """Returns a share with its interval, such as "98% (95% to 101%)", if the check has measured it."""
    figures = cell.checks[check].figures if check in cell.checks else {}
    if figure not in figures:
        return None
    low, high = figures[f"{figure}_interval"]
    return f"{figures[figure]:.0%} ({low:.0%} to {high:.0%})"


def _changed(cell: Cell) -> str | None:
    share = _share(cell, "greedy", "changed")
    if share is None:
        return None
    figures = cell.checks["greedy"].figures
    count = len(figures["differing"]) + len(figures["near_ties"])
    return f"{count} of {figures['cases']} {share.partition(' ')[2]}"


def cost_lines(cell: Cell) -> list[str]:
    """Returns the lines with which `check` tells a quantisation's cost. There are none for other cells."""
    if not is_quantised(cell):
        return []
    parts = {"effect retained": _share(cell, "adapter", "retained"), "answers changed": _changed(cell)}
    return [f"  {label}  {text}" for label, text in parts.items() if text]


def _size(cell: Cell) -> str:
    return f"{cell.loaded['gguf']['bytes'] / 1e6:,.1f} MB"


def _with_costs(cells: Iterable[Cell]) -> list[Cell]:
    """Returns the cells whose server had a GGUF file, if any of those was quantised."""
    served = [cell for cell in cells if "gguf" in cell.loaded and not cell.reference]
    return served if any(map(is_quantised, served)) else []


def cost_tables(cells: Iterable[Cell], style: str = "simple", escape: Escape = printable) -> list[str]:
    """Returns the table over quantisations, or none if no cell is quantised."""
    rows = []
    for cell in _with_costs(cells):
        distance = distance_of(cell)
        costs = [_share(cell, "adapter", "retained"), _changed(cell), distance and f"{distance.mean:.2g}"]
        names = [cell.label, cell.adapter or "-", file_type(cell), _size(cell)]
        rows.append([*names, *(cost or "-" for cost in costs), cell.status])
    return [grid(HEADERS, rows, style, escape)] if rows else []


def smallest_sentences(cells: Iterable[Cell]) -> list[str]:
    """Returns a sentence for each engine and adapter that was measured in several types, and agrees in some."""
    groups: dict[tuple[str, str | None], list[Cell]] = defaultdict(list)
    for cell in _with_costs(cells):
        groups[f"{cell.engine} {cell.packages.get(cell.engine, '')}".strip(), cell.adapter].append(cell)
    sentences = []
    for (engine, adapter), group in groups.items():
        keeping = [cell for cell in group if cell.status == "agree" and _share(cell, "adapter", "retained")]
        if len({file_type(cell) for cell in group}) < 2 or not keeping:
            continue
        smallest = min(keeping, key=lambda cell: cell.loaded["gguf"]["bytes"])
        changed = f", and {_changed(smallest)} answers change" if _changed(smallest) else ""
        sentences.append(
            f"In {engine}, the smallest file that keeps the fine-tune{for_adapters([adapter])} is "
            f"{file_type(smallest)}: {_share(smallest, 'adapter', 'retained')} of its effect is retained{changed}."
        )
    return sentences
