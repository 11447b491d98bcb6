"""Tells where in a model each of an adapter's tensors acts, whatever its key begins with."""

from __future__ import annotations

import re
from typing import NamedTuple

#: The parts of a checkpoint that text never passes through: encoders, and layers that predict further tokens.
NOT_FOR_TEXT = re.compile(r"(^|\.)(visual|vision_tower|vision_model|audio_tower|multi_modal_projector|mtp)\.")
#: Finds the expert's number in the name of a module that belongs to one expert.
EXPERT = re.compile(r"\.experts\.(\d+)\.")


class ModulePlace(NamedTuple):
    """Names a module of a model, with the numbers of its layer and its expert where it has them."""

    #: A name such as q_proj. For one expert's module it is like experts.up_proj, and for fused experts just experts.
    name: str
    layer: int | None
    expert: int | None


def layer_of(module: str) -> int | None:
    """Returns the number of a module's layer, which is the first number in its dotted name, or None without one."""
    number = re.search(r"\.(\d+)\.", module)
    return int(number[1]) if number else None


def place_of(key: str) -> ModulePlace | None:
    """Returns the module that the tensor with this key acts on.

    It returns None unless the tensor is part of a low-rank update to a module that text passes through.
    """
    plain_key = key.replace(".base_layer", "")
    if ".lora_" not in plain_key or NOT_FOR_TEXT.search(key):
        return None
    module = plain_key.partition(".lora_")[0]
    name = module.rpartition(".")[2]
    layer = layer_of(module)
    expert = EXPERT.search(module)
    if expert:
        return ModulePlace(f"experts.{name}", layer, int(expert[1]))
    return ModulePlace(name, layer, None)
