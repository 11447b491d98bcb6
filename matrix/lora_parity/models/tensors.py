"""Reads safetensors files on the host, one tensor at a time."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import ml_dtypes  # noqa: F401 - it gives NumPy bfloat16
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

Array = NDArray[np.float32]
FLOATS = ("F64", "F32", "F16", "BF16")


@dataclass(frozen=True)
class Tensor:
    file: Path
    key: str
    shape: list[int]
    #: In safetensors' spelling.
    dtype: str

    @property
    def plain(self) -> bool:
        """False for quantised weights, whose shape says little about their layer's."""
        return self.dtype in FLOATS

    def read(self, rows: int | None = None) -> Array:
        with safe_open(self.file, framework="numpy") as weights:
            whole = rows is None or rows >= self.shape[0]
            return np.asarray(weights.get_tensor(self.key) if whole else weights.get_slice(self.key)[:rows], np.float32)


def tensors_in(files: Iterable[Path]) -> dict[str, Tensor]:
    """Reads only the headers. Raises ValueError for a damaged file."""
    found = {}
    for file in sorted(files):
        try:
            with safe_open(file, framework="numpy") as weights:
                for key in weights.keys():  # noqa: SIM118 - it is not a dict
                    part = weights.get_slice(key)
                    found[key] = Tensor(file, key, part.get_shape(), part.get_dtype())
        except SafetensorError as error:
            raise ValueError(f"{file.name} can't be read ({error})") from error
    return found
