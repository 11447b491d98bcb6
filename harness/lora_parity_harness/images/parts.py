"""Tells which of a model's modules only images pass through: those of its tower, and those of its projector."""

from __future__ import annotations

import re

_PROJECTOR_NAMES = r"merger|deepstack_merger_list|multi_modal_projector|mm_projector|connector|embed_vision|mlp1"
_TOWER_NAMES = r"visual|vision_tower|vision_model|vision_encoder"

#: The projector turns the tower's output into what the language model reads. Qwen's lies within its tower's module.
PROJECTOR = rf"(?:^|\.)(?:{_PROJECTOR_NAMES})\."
#: The tower is the encoder of images.
TOWER = rf"^(?!.*{PROJECTOR})(?:.*\.)?(?:{_TOWER_NAMES})\."
#: The pattern for the keys of each part's tensors, by the part's name.
IMAGE_PARTS = {"tower": TOWER, "projector": PROJECTOR}


def part_of(key: str) -> str | None:
    """Returns `tower` or `projector` for the key of a tensor in one of them, and otherwise None."""
    return next((name for name, pattern in IMAGE_PARTS.items() if re.search(pattern, key)), None)


def is_for_images(key: str) -> bool:
    return part_of(key) is not None
