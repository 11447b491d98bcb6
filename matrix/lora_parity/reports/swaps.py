"""Says what the `swap` check found for each way of replacing an adapter."""

from collections.abc import Mapping
from typing import Any

from lora_parity.results.cells import Cell
from lora_parity.results.swap_causes import SWAP_WAYS

#: The words for each outcome of a way.
OUTCOMES = {
    "safe": "safe",
    "refused": "refused",
    "unsure": "unsure",
    "stale_cache": "STALE PREFIX",
    "stale_images": "STALE IMAGE",
    "stale_adapter": "OLD WEIGHTS",
    "swap_wrong": "WRONG",
}
#: Here the old weights were written back on purpose.
WHEN_OVERWRITTEN = {"stale_adapter": "READ AGAIN"}
_WIDTH = 14


def outcome_words(way: str, outcome: str) -> str:
    """Returns the words for a way's outcome. A later release may have written one that this doesn't know."""
    words = OUTCOMES | WHEN_OVERWRITTEN if way == "overwritten" else OUTCOMES
    return words.get(outcome, outcome)


def figure_lines(figures: Mapping[str, Any]) -> list[str]:
    """Returns a line for each way, with how far its answers are from each of the reference's."""
    lines = []
    for way, swap in figures["swaps"].items():
        distances = [
            f"{swap[f'from_{name}']:.2g} from {name}" for name in ("new", "old", "stale") if f"from_{name}" in swap
        ]
        lines.append(f"{way:<22}{outcome_words(way, swap['outcome']):<{_WIDTH}}{', '.join(distances)}")
    return lines


def way_lines(cell: Cell) -> list[str]:
    """Returns the lines with which `check` says which ways are safe. There are none if no swap was made."""
    figures = cell.checks["swap"].figures if "swap" in cell.checks else {}
    if not figures.get("ways"):
        return []
    if figures["ways"] == figures["safe_ways"]:
        return ["Replacing the adapter while the server runs is safe in each way that it takes."]
    lines = ["Replacing the adapter while the server runs is:"]
    for way in figures["ways"]:
        outcome = outcome_words(way, figures["swaps"][way]["outcome"])
        lines.append(f"  {outcome:<{_WIDTH}}if {SWAP_WAYS.get(way, way)}")
    return lines
