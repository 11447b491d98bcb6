"""Altered copies of an adapter, in the run's temporary folder."""

from __future__ import annotations

import contextlib
import functools
import json
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lora_parity_harness.module_places import place_of
from lora_parity_harness.protocol import WITHOUT_TENSORS

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"
FLOAT_BYTES = {"F64": 8, "F32": 4, "F16": 2, "BF16": 2}
OTHER_SIGN = bytes(value ^ 0x80 for value in range(256))


def config_of(adapter: str) -> dict[str, Any]:
    config: dict[str, Any] = json.loads(Path(adapter, CONFIG).read_bytes())
    return config


def changed(adapter: str, changes: dict[str, Any]) -> str:
    return _changed(adapter, json.dumps(changes, sort_keys=True))


@functools.cache
def _changed(adapter: str, changes: str) -> str:
    folder = Path(tempfile.mkdtemp(prefix="adapter-"))
    config = {**config_of(adapter), **json.loads(changes)}
    if pattern := "|".join(config.pop(key) for key in list(config) if key.startswith(WITHOUT_TENSORS)):
        from safetensors.torch import save_file

        kept = {key: tensor.clone() for key, tensor in _tensors(adapter).items() if not re.search(pattern, key)}
        save_file(kept, folder / WEIGHTS)
    else:
        for weights in Path(adapter).glob("adapter_model.*"):
            (folder / weights.name).symlink_to(weights)
    (folder / CONFIG).write_text(json.dumps(config), "utf-8")
    return str(folder)


@contextlib.contextmanager
def only_part(adapter: str, gain: float, **wanted: Any) -> Iterator[str]:
    """With zeros for every other B, so any engine that takes the whole takes it too. It lasts only for the block."""
    from safetensors.torch import save_file

    tensors = _tensors(adapter)
    for key in tensors:
        if re.search(r"\.lora_(embedding_)?B", key):
            place = place_of(key)
            kept = place and all(getattr(place, name) == value for name, value in wanted.items())
            tensors[key] = tensors[key] * (gain if kept else 0)
    with tempfile.TemporaryDirectory(prefix="adapter-") as folder:
        save_file({key: tensor.clone().contiguous() for key, tensor in tensors.items()}, Path(folder, WEIGHTS))
        Path(folder, CONFIG).write_text(json.dumps(config_of(adapter)), "utf-8")
        yield folder


def decoy(adapter: str, number: int) -> str:
    """Another adapter of the same shape, which any engine that takes this one takes too."""
    return changed(_negated(adapter), {"lora_alpha": (number + 2) * config_of(adapter).get("lora_alpha", 8)})


@functools.cache
def _negated(adapter: str) -> str:
    """With the other sign on every B. Pickled weights are left as they are."""
    if not Path(adapter, WEIGHTS).exists():
        return adapter
    content = bytearray(Path(adapter, WEIGHTS).read_bytes())
    data = 8 + int.from_bytes(content[:8], "little")
    for name, tensor in json.loads(content[8:data]).items():
        if "lora_B" in name and (size := FLOAT_BYTES.get(tensor["dtype"])):
            start, end = tensor["data_offsets"]
            signs = slice(data + start + size - 1, data + end, size)
            content[signs] = content[signs].translate(OTHER_SIGN)
    folder = Path(tempfile.mkdtemp(prefix="adapter-"))
    (folder / CONFIG).write_text(json.dumps(config_of(adapter)), "utf-8")
    (folder / WEIGHTS).write_bytes(content)
    return str(folder)


def _tensors(adapter: str) -> dict[str, Any]:
    import torch
    from safetensors.torch import load_file

    if Path(adapter, WEIGHTS).exists():
        return dict(load_file(Path(adapter, WEIGHTS)))
    return dict(torch.load(Path(adapter, "adapter_model.bin"), map_location="cpu", weights_only=True))


def tensor_shapes(adapter: str) -> dict[str, Any]:
    if not Path(adapter, WEIGHTS).exists():
        return {name: tensor.shape for name, tensor in _tensors(adapter).items()}
    with Path(adapter, WEIGHTS).open("rb") as file:
        header = json.loads(file.read(min(int.from_bytes(file.read(8), "little"), 1 << 27)))
    return {name: tensor["shape"] for name, tensor in header.items() if name != "__metadata__"}
