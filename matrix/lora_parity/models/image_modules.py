"""Lists the modules of a model's tower and projector in which an adapter has trained weights."""

import re

from lora_parity.models.adapter_files import AdapterFiles, AdapterKey
from lora_parity.models.names import bare_name
from lora_parity_harness.images.parts import part_of

_LAYER_NUMBER = re.compile(r"\.(blocks|layers?|\w+_list)\.\d+\.")


def image_modules(files: AdapterFiles) -> dict[str, list[str]]:
    """Returns those modules for each part that has any. All layers' share a name, such as `visual.blocks.*.attn.qkv`.

    peft also adapts the tower's modules that have a target's name. Training on text leaves those at zero, and then
    they don't count.
    """
    names_by_part: dict[str, set[str]] = {}
    for key in files.shapes:
        part = part_of(key.text)
        if part is None:
            continue
        name = _LAYER_NUMBER.sub(r".\1.*.", bare_name(key.module))
        if name not in names_by_part.get(part, ()) and _is_trained(files, key):
            names_by_part.setdefault(part, set()).add(name)
    return {part: sorted(names) for part, names in names_by_part.items()}


def _is_trained(files: AdapterFiles, key: AdapterKey) -> bool:
    """Says whether a tensor is a matrix B that is not all zero, or a trained copy of one of the model's tensors."""
    if not key.is_lora:
        return True
    return key.matrix == "B" and files.tensors[key].degenerate_value() != "0"
