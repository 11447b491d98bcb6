"""Makes altered copies of an adapter, in the run's temporary folder. An adapter is given as the path of its folder."""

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
PICKLED_WEIGHTS = "adapter_model.bin"
#: A safetensors file starts with this many bytes that give the length of its JSON header. The tensors follow that.
LENGTH_BYTES = 8
#: No more than this is read as a header, whatever length a file gives.
MOST_HEADER_BYTES = 1 << 27


def config_of(adapter: str) -> dict[str, Any]:
    """Returns the content of an adapter's config file."""
    config: dict[str, Any] = json.loads(Path(adapter, CONFIG).read_bytes())
    return config


def _write_config(folder: Path, config: dict[str, Any]) -> None:
    (folder / CONFIG).write_text(json.dumps(config), "utf-8")


def load_tensors(adapter: str) -> dict[str, Any]:
    """Returns an adapter's tensors, by their keys."""
    import torch
    from safetensors.torch import load_file

    weights = Path(adapter, WEIGHTS)
    if weights.exists():
        return dict(load_file(weights))
    return dict(torch.load(Path(adapter, PICKLED_WEIGHTS), map_location="cpu", weights_only=True))


def tensor_shapes(adapter: str) -> dict[str, Any]:
    """Returns the shape of each of an adapter's tensors. Of a safetensors file it reads only the header."""
    weights = Path(adapter, WEIGHTS)
    if not weights.exists():
        return {key: tensor.shape for key, tensor in load_tensors(adapter).items()}
    with weights.open("rb") as file:
        header_length = int.from_bytes(file.read(LENGTH_BYTES), "little")
        header = json.loads(file.read(min(header_length, MOST_HEADER_BYTES)))
    return {key: entry["shape"] for key, entry in header.items() if key != "__metadata__"}


def changed(adapter: str, changes: dict[str, Any]) -> str:
    """Returns a copy of an adapter in whose config these keys are replaced. Each such copy is made only once.

    A key that starts with WITHOUT_TENSORS is not for the config: its value is a pattern for tensors to leave out.
    """
    return _changed_copy(adapter, json.dumps(changes, sort_keys=True))


@functools.cache
def _changed_copy(adapter: str, changes_json: str) -> str:
    folder = Path(tempfile.mkdtemp(prefix="adapter-"))
    config = {**config_of(adapter), **json.loads(changes_json)}
    patterns = []
    for key in list(config):
        if key.startswith(WITHOUT_TENSORS):
            patterns.append(config.pop(key))
    left_out = "|".join(patterns)

    if left_out:
        _save_without(adapter, left_out, folder)
    else:
        for weights in Path(adapter).glob("adapter_model.*"):
            (folder / weights.name).symlink_to(weights)
    _write_config(folder, config)
    return str(folder)


def _save_without(adapter: str, pattern: str, folder: Path) -> None:
    """Saves an adapter's tensors in `folder`, but for those whose keys the pattern finds."""
    from safetensors.torch import save_file

    tensors = load_tensors(adapter)
    kept = {key: tensor.clone() for key, tensor in tensors.items() if not re.search(pattern, key)}
    save_file(kept, folder / WEIGHTS)


@contextlib.contextmanager
def only_part(adapter: str, gain: float, **wanted: Any) -> Iterator[str]:
    """Yields a copy of an adapter in which only some modules act, times `gain`. It lasts only for the block.

    `wanted` selects the modules by the fields of `ModulePlace`. Every other module keeps its tensors, with zeros for
    its matrix B, so any engine that takes the whole adapter takes the copy too.
    """
    from safetensors.torch import save_file

    tensors = load_tensors(adapter)
    for key in tensors:
        if re.search(r"\.lora_(embedding_)?B", key):
            factor = gain if _is_in_part(key, wanted) else 0
            tensors[key] = tensors[key] * factor
    with tempfile.TemporaryDirectory(prefix="adapter-") as folder:
        save_file({key: tensor.clone().contiguous() for key, tensor in tensors.items()}, Path(folder, WEIGHTS))
        _write_config(Path(folder), config_of(adapter))
        yield folder


def _is_in_part(key: str, wanted: dict[str, Any]) -> bool:
    place = place_of(key)
    if place is None:
        return False
    return all(getattr(place, field) == value for field, value in wanted.items())
