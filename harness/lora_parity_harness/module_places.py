"""Where in a model each of an adapter's tensors acts, whatever its key begins with."""

from __future__ import annotations

import re
from typing import NamedTuple

#: The parts of a checkpoint that text never passes through: encoders, and layers that predict further tokens.
NOT_FOR_TEXT = re.compile(r"(^|\.)(visual|vision_tower|vision_model|audio_tower|multi_modal_projector|mtp)\.")
EXPERT = re.compile(r"\.experts\.(\d+)\.")


class ModulePlace(NamedTuple):
    #: Such as q_proj. For one expert's module it is like experts.up_proj, and for fused experts just experts.
    name: str
    layer: int | None
    expert: int | None


def layer_of(module: str) -> int | None:
    number = re.search(r"\.(\d+)\.", module)
    return int(number[1]) if number else None


def place_of(key: str) -> ModulePlace | None:
    """None unless it is a tensor of a low-rank update to a module that text passes through."""
    module, found, _ = key.replace(".base_layer", "").partition(".lora_")
    if not found or NOT_FOR_TEXT.search(key):
        return None
    name, expert = module.rpartition(".")[2], EXPERT.search(module)
    return ModulePlace(f"experts.{name}" if expert else name, layer_of(module), int(expert[1]) if expert else None)
