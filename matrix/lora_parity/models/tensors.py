"""Reads and writes safetensors files on the host, one tensor at a time."""

import functools
import json
import math
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

Array = NDArray[np.float32]
#: "0" stands for a tensor whose values are all zero, and "nan" for one with a value that is not finite.
DegenerateValue = Literal["0", "nan"]
#: It maps safetensors' name for each type of float to NumPy's.
FLOATS = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16"}
#: A file with more tensors is kept open, since its header takes longer to read than one of them.
MANY_TENSORS = 2000
#: Rounding to half precision moves a value by less than this share of it, or by less than this amount if it is tiny.
HALF_PRECISION = 2**-7
SMALLEST_HALF = 2**-24
#: So many values are compared at a time, which bounds the memory that it takes.
VALUES_AT_ONCE = 2**20


def register_with_numpy(dtype: str) -> None:
    """Gives NumPy bfloat16 and the 8-bit floats only when needed, since ml_dtypes is slower to import than all else."""
    if dtype not in ("F64", "F32", "F16"):
        import ml_dtypes  # noqa: F401


@functools.lru_cache(maxsize=2)
def _kept_open(file: Path, _changed_ns: int) -> Any:
    """Opens the file once, and again only if the time of its last change is another."""
    return safe_open(file, framework="numpy")


@dataclass(frozen=True, eq=False)
class Tensor:
    """A tensor in a safetensors file. Its values are read only when they are asked for."""

    file: Path
    key: str
    shape: list[int]
    #: It is spelled as safetensors does, such as "BF16".
    dtype: str
    keep_file_open: bool = False

    @property
    def is_float(self) -> bool:
        """It is false for quantised weights, whose shape says little about their layer's."""
        return self.dtype in FLOATS

    def stored(self, rows: int | None = None) -> Any:
        """Returns the values in the dtype of the file: all of them, or only the first `rows`."""
        register_with_numpy(self.dtype)
        if self.keep_file_open:
            opened = _kept_open(self.file, self.file.stat().st_ctime_ns)
        else:
            opened = safe_open(self.file, framework="numpy")
        if rows is None or rows >= self.shape[0]:
            return opened.get_tensor(self.key)
        return opened.get_slice(self.key)[:rows]

    def read(self, rows: int | None = None) -> Array:
        """Returns the values in float32: all of them, or only the first `rows`."""
        return np.asarray(self.stored(rows), np.float32)

    def degenerate_value(self) -> DegenerateValue | None:
        """Says whether the values are all zero or not all finite. Returns None for ordinary or quantised ones."""
        if not self.is_float:
            return None
        values = self.read()
        if not np.isfinite(values).all():
            return "nan"
        return None if values.any() else "0"


@dataclass(frozen=True, eq=False)
class Computed:
    """A tensor that is computed each time that it is read, and takes no memory until then."""

    shape: list[int]
    compute: Callable[[], Any]
    dtype: str = "F32"

    def read(self) -> Array:
        """Returns the values in float32."""
        return np.asarray(self.compute(), np.float32)

    def stored(self) -> Any:
        """Returns the values in the dtype that they are to be written in."""
        register_with_numpy(self.dtype)
        return np.asarray(self.read(), FLOATS[self.dtype])


AnyTensor = Tensor | Computed


def zeros(*shape: int, dtype: str = "F32") -> Computed:
    """Returns a tensor of zeros that takes no memory until it is read."""
    return Computed(list(shape), lambda: np.zeros(shape, np.float32), dtype)


def look_alike(one: Tensor, other: Tensor, *, rows: int | None = None) -> bool:
    """Says whether two tensors hold the same values, but for the rounding of one of them to another dtype.

    With `rows`, only so many of a matrix's first rows are compared, and the two may have different numbers of rows.
    """
    if rows is None or len(one.shape) < 2 or len(other.shape) < 2:
        rows = None
    one_values = one.stored(rows)
    other_values = other.stored(rows)
    if one_values.shape != other_values.shape:
        return False
    tolerance = 0 if one.dtype == other.dtype else HALF_PRECISION
    one_values = np.ravel(one_values)
    other_values = np.ravel(other_values)
    for start in range(0, one_values.size, VALUES_AT_ONCE):
        one_part = one_values[start : start + VALUES_AT_ONCE].astype(np.float64)
        other_part = other_values[start : start + VALUES_AT_ONCE].astype(np.float64)
        if not np.allclose(one_part, other_part, rtol=tolerance, atol=SMALLEST_HALF, equal_nan=True):
            return False
    return True


def tensors_in(files: Iterable[Path]) -> dict[str, Tensor]:
    """Returns the files' tensors by their keys, and reads only the headers. Raises ValueError for a damaged file."""
    tensors: dict[str, Tensor] = {}
    for file in sorted(files):
        try:
            tensors |= _read_header(file)
        except SafetensorError as error:
            raise ValueError(f"{file.name} can't be read ({error})") from error
    return tensors


def _read_header(file: Path) -> dict[str, Tensor]:
    tensors = {}
    with safe_open(file, framework="numpy") as opened:
        keys = opened.keys()
        keep_file_open = len(keys) > MANY_TENSORS
        for key in keys:
            entry = opened.get_slice(key)
            tensors[key] = Tensor(file, key, entry.get_shape(), entry.get_dtype(), keep_file_open)
    return tensors


def _bytes_per_value(tensor: AnyTensor) -> int:
    bits = re.search(r"\d+", tensor.dtype)
    return int(bits[0]) // 8 if bits else 1


def byte_size(tensor: AnyTensor) -> int:
    """Returns how many bytes the tensor's values take in a file."""
    return math.prod(tensor.shape) * _bytes_per_value(tensor)


def write_tensors(file: Path, tensors: Mapping[str, AnyTensor]) -> None:
    """Writes a safetensors file with one tensor in memory at a time. The library's writer needs them all at once."""
    # Wider types come first, so that every tensor is aligned.
    keys = sorted(tensors, key=lambda key: (-_bytes_per_value(tensors[key]), key))
    header = _header({key: tensors[key] for key in keys})
    with file.open("wb") as stream:
        stream.write(len(header).to_bytes(8, "little"))
        stream.write(header)
        for key in keys:
            stream.write(np.ravel(tensors[key].stored()).view(np.uint8).data)


def _header(tensors: Mapping[str, AnyTensor]) -> bytes:
    """Returns the header of a file that has the tensors in this order, padded to a multiple of 8 bytes."""
    entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
    start = 0
    for key, tensor in tensors.items():
        end = start + byte_size(tensor)
        entries[key] = {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": [start, end]}
        start = end
    header = json.dumps(entries).encode()
    padding = -len(header) % 8
    return header.ljust(len(header) + padding)
