"""Makes other adapters out of a given one, which any engine that takes the given one takes too. It needs no torch."""

from __future__ import annotations

import functools
import json
import re
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lora_parity_harness.module_places import layer_of
from lora_parity_harness.variations import CONFIG, LENGTH_BYTES, WEIGHTS, changed, config_of

#: peft's `lora_alpha`, where a config has none.
DEFAULT_ALPHA = 8
#: The size of one value of each floating-point dtype of safetensors.
FLOAT_BYTES = {"F64": 8, "F32": 4, "F16": 2, "BF16": 2}
#: A table for `bytes.translate` that flips the highest bit, which in a float's last byte is the sign.
OTHER_SIGN = bytes(value ^ 0x80 for value in range(256))
MATRIX_A = re.compile(r"\.lora_(embedding_)?A")
MATRIX_B = re.compile(r"\.lora_(embedding_)?B")
#: Engines join these into one module, so they are kept or left out together.
ATTENTION_INPUTS = ("q_proj", "k_proj", "v_proj")


@dataclass(frozen=True)
class StoredTensor:
    """A tensor as a safetensors file holds it."""

    dtype: str
    shape: list[int]
    data: bytes


Config = dict[str, Any]
Tensors = dict[str, StoredTensor]


@functools.cache
def opposite(adapter: str) -> str:
    """Returns an adapter of the same shape, whose update has the other sign."""
    if not Path(adapter, WEIGHTS).exists():
        # Pickled weights can't be changed without torch.
        return _scaled(adapter, -1)
    tensors = _read(adapter)
    for key, tensor in tensors.items():
        if MATRIX_B.search(key) and tensor.dtype in FLOAT_BYTES:
            tensors[key] = _negated(tensor)
    return _write(config_of(adapter), tensors)


@functools.cache
def decoy(adapter: str, number: int) -> str:
    """Returns another adapter for each `number`. The first has a lower rank and the second fewer targets, if they can.

    None is stronger than the given one, so that it is not rounded more than the tolerances allow for.
    """
    negated = opposite(adapter)
    if number < 2 and Path(negated, WEIGHTS).exists():
        shrink = _with_half_the_rank if number == 0 else _with_fewer_targets
        smaller = shrink(config_of(negated), _read(negated))
        if smaller:
            return _write(*smaller)
    return _scaled(negated, 1 / (number + 1))


def _scaled(adapter: str, factor: float) -> str:
    alpha = config_of(adapter).get("lora_alpha", DEFAULT_ALPHA)
    return changed(adapter, {"lora_alpha": factor * alpha})


def _negated(tensor: StoredTensor) -> StoredTensor:
    value_size = FLOAT_BYTES[tensor.dtype]
    data = bytearray(tensor.data)
    last_bytes = slice(value_size - 1, None, value_size)
    data[last_bytes] = data[last_bytes].translate(OTHER_SIGN)
    return StoredTensor(tensor.dtype, tensor.shape, bytes(data))


def _with_half_the_rank(config: Config, tensors: Tensors) -> tuple[Config, Tensors] | None:
    """Returns the first half of each update, or None unless all are plain matrices of one even rank."""
    rank = config.get("r")
    if not isinstance(rank, int) or rank % 2 or config.get("rank_pattern"):
        return None
    halved = dict(tensors)
    for key, tensor in tensors.items():
        is_matrix = len(tensor.shape) == 2
        if MATRIX_A.search(key):
            if not is_matrix or tensor.shape[0] != rank:
                return None
            first_rows = tensor.data[: len(tensor.data) // 2]
            halved[key] = StoredTensor(tensor.dtype, [rank // 2, tensor.shape[1]], first_rows)
        elif MATRIX_B.search(key) and is_matrix:
            if tensor.shape[1] != rank:
                return None
            halved[key] = _first_half_of_each_row(tensor)
    return {**config, "r": rank // 2}, halved


def _first_half_of_each_row(matrix: StoredTensor) -> StoredTensor:
    rows, columns = matrix.shape
    row_size = len(matrix.data) // rows
    halves = [matrix.data[start : start + row_size // 2] for start in range(0, len(matrix.data), row_size)]
    return StoredTensor(matrix.dtype, [rows, columns // 2], b"".join(halves))


def _with_fewer_targets(config: Config, tensors: Tensors) -> tuple[Config, Tensors] | None:
    """Returns only the updates of the attention's inputs, or else those of every second layer, if that is a part."""
    targets = config.get("target_modules")
    kept = {key: tensor for key, tensor in tensors.items() if _is_attention_input(key.partition(".lora_")[0])}
    if 0 < len(kept) < len(tensors):
        if isinstance(targets, list):
            config = {**config, "target_modules": list(filter(_is_attention_input, targets))}
        return config, kept
    kept = {key: tensor for key, tensor in tensors.items() if (layer_of(key) or 0) % 2 == 0}
    return (config, kept) if 0 < len(kept) < len(tensors) else None


def _is_attention_input(module: str) -> bool:
    return module.rpartition(".")[2] in ATTENTION_INPUTS


def _read(adapter: str) -> Tensors:
    content = Path(adapter, WEIGHTS).read_bytes()
    data_start = LENGTH_BYTES + int.from_bytes(content[:LENGTH_BYTES], "little")
    header = json.loads(content[LENGTH_BYTES:data_start])
    header.pop("__metadata__", None)
    tensors = {}
    for key, entry in header.items():
        start, end = entry["data_offsets"]
        tensors[key] = StoredTensor(entry["dtype"], entry["shape"], content[data_start + start : data_start + end])
    return tensors


def _write(config: Config, tensors: Tensors) -> str:
    """Writes an adapter into the run's temporary folder, and returns its folder."""
    header = {}
    end = 0
    for key, tensor in tensors.items():
        start, end = end, end + len(tensor.data)
        header[key] = {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": [start, end]}
    header_bytes = json.dumps(header).encode()
    # The tensors must start at a multiple of eight bytes.
    header_bytes += b" " * (-len(header_bytes) % LENGTH_BYTES)

    folder = Path(tempfile.mkdtemp(prefix="adapter-"))
    (folder / CONFIG).write_text(json.dumps(config), "utf-8")
    with (folder / WEIGHTS).open("wb") as file:
        file.write(len(header_bytes).to_bytes(LENGTH_BYTES, "little") + header_bytes)
        file.writelines(tensor.data for tensor in tensors.values())
    return str(folder)
