"""Where a cell goes wrong, in words: at which depth, and in which of the adapter's modules."""

from collections.abc import Mapping
from typing import Any

from lora_parity.core.text import some

BLOCKS = {"mlp": "MLP"}
MOST_MODULES = 12


def block_name(block: Mapping[str, Any]) -> str:
    name = BLOCKS.get(block["module"], block["module"])
    if block["layer"] is None:
        return f"the {'last norm' if name == 'norm' else name}"
    return f"layer {block['layer']}'s {name}"


def beginning(figures: Mapping[str, Any]) -> str:
    """With a space before it."""
    block = figures.get("first_divergence")
    return f" The difference begins in {block_name(block)}." if block else ""


def module_lines(figures: Mapping[str, Any]) -> list[str]:
    modules = figures.get("modules", {})
    return [f"{how}: {some(modules[how], MOST_MODULES)}" for how in ("applied", "ignored", "wrong") if modules.get(how)]


def depth_lines(figures: Mapping[str, Any]) -> list[str]:
    """A line for each layer, with a star on each error that is over its limit."""
    lines: list[tuple[object, str]] = []
    for block in figures.get("depth", ()):
        entry = f"{block['module']} {block['error']:.1e}{'*' if block['error'] > block['limit'] else ' '}  "
        if lines and lines[-1][0] == block["layer"]:
            lines[-1] = block["layer"], lines[-1][1] + entry
        else:
            lines.append((block["layer"], entry))
    return [f"{'' if layer is None else f'layer {layer}':<10}{text}".rstrip() for layer, text in lines]
