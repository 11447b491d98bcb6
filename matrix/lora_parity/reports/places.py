"""Says where a cell goes wrong: at which depth of the model, and in which of the adapter's modules.

Each function takes the figures of one check's finding.
"""

import itertools
from collections.abc import Mapping
from typing import Any

from lora_parity.core.text import some

#: The modules that are spoken of by another name than their own.
MODULE_NAMES = {"mlp": "MLP"}
MOST_MODULES = 12


def place_sentence(figures: Mapping[str, Any]) -> str:
    """Returns the sentence that names the block in which the difference begins. It is empty if that is not known."""
    block = figures.get("first_divergence")
    if not block:
        return ""
    return f"The difference begins in {_block_name(block['layer'], block['module'])}."


def _block_name(layer: int | None, module: str) -> str:
    name = MODULE_NAMES.get(module, module)
    if layer is not None:
        return f"layer {layer}'s {name}"
    return "the last norm" if module == "norm" else f"the {name}"


def module_lines(figures: Mapping[str, Any]) -> list[str]:
    """Returns a line each for the adapter's modules that the engine applies, ignores and gets wrong."""
    modules = figures.get("modules", {})
    lines = []
    for treatment in ("applied", "ignored", "wrong"):
        if names := modules.get(treatment):
            lines.append(f"{treatment}: {some(names, MOST_MODULES)}")
    return lines


def depth_lines(figures: Mapping[str, Any]) -> list[str]:
    """Returns a line for each layer with its blocks' errors. A star marks each error that is over its limit."""
    lines = []
    for layer, blocks in itertools.groupby(figures.get("depth", ()), key=lambda block: block["layer"]):
        title = "" if layer is None else f"layer {layer}"
        line = f"{title:<10}"
        for block in blocks:
            star = "*" if block["error"] > block["limit"] else " "
            line += f"{block['module']} {block['error']:.1e}{star}  "
        lines.append(line.rstrip())
    return lines
