"""Reads and writes safetensors files on the host, one tensor at a time."""

import functools
import json
import math
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

Array = NDArray[np.float32]
#: From safetensors' spelling to NumPy's.
FLOATS = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16"}
#: A file with more tensors is kept open, since its header takes longer to read than one of them.
MANY_TENSORS = 2000


def _teach_numpy(dtype: str) -> None:
    """ml_dtypes gives NumPy bfloat16 and the 8-bit floats. It takes longer to import than all else together."""
    if dtype not in ("F64", "F32", "F16"):
        import ml_dtypes  # noqa: F401


@functools.lru_cache(maxsize=2)
def _kept_open(file: Path, _changed: int) -> Any:
    return safe_open(file, framework="numpy")


@dataclass(frozen=True, eq=False)
class Tensor:
    file: Path
    key: str
    shape: list[int]
    #: In safetensors' spelling.
    dtype: str
    among_many: bool = False

    @property
    def plain(self) -> bool:
        """False for quantised weights, whose shape says little about their layer's."""
        return self.dtype in FLOATS

    def stored(self, rows: int | None = None) -> Any:
        """In its own dtype."""
        _teach_numpy(self.dtype)
        file = self.file
        weights = _kept_open(file, file.stat().st_ctime_ns) if self.among_many else safe_open(file, framework="numpy")
        whole = rows is None or rows >= self.shape[0]
        return weights.get_tensor(self.key) if whole else weights.get_slice(self.key)[:rows]

    def read(self, rows: int | None = None) -> Array:
        return np.asarray(self.stored(rows), np.float32)


@dataclass(frozen=True, eq=False)
class Computed:
    """A tensor that takes no memory until it is read."""

    shape: list[int]
    compute: Callable[[], Any]
    dtype: str = "F32"

    def read(self) -> Array:
        return np.asarray(self.compute(), np.float32)

    def stored(self) -> Any:
        _teach_numpy(self.dtype)
        return np.asarray(self.read(), FLOATS[self.dtype])


AnyTensor = Tensor | Computed


def zeros(*shape: int, dtype: str = "F32") -> Computed:
    return Computed(list(shape), lambda: np.zeros(shape, np.float32), dtype)


def tensors_in(files: Iterable[Path]) -> dict[str, Tensor]:
    """Reads only the headers. Raises ValueError for a damaged file."""
    found = {}
    for file in sorted(files):
        try:
            with safe_open(file, framework="numpy") as weights:
                for key in (keys := weights.keys()):
                    part = weights.get_slice(key)
                    found[key] = Tensor(file, key, part.get_shape(), part.get_dtype(), len(keys) > MANY_TENSORS)
        except SafetensorError as error:
            raise ValueError(f"{file.name} can't be read ({error})") from error
    return found


def _item_size(tensor: AnyTensor) -> int:
    bits = re.search(r"\d+", tensor.dtype)
    return int(bits[0]) // 8 if bits else 1


def byte_size(tensor: AnyTensor) -> int:
    return math.prod(tensor.shape) * _item_size(tensor)


def write_tensors(file: Path, tensors: Mapping[str, AnyTensor]) -> None:
    """safetensors' own writer needs all of them in memory. Wider types come first, so that all are aligned."""
    keys = sorted(tensors, key=lambda key: (-_item_size(tensors[key]), key))
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for key in keys:
        start, end = end, end + byte_size(tensors[key])
        header[key] = {"dtype": tensors[key].dtype, "shape": tensors[key].shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with file.open("wb") as out:
        out.write(len(text).to_bytes(8, "little") + text)
        for key in keys:
            out.write(np.ravel(tensors[key].stored()).view(np.uint8).data)
