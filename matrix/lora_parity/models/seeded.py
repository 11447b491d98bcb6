# /// script
# dependencies = ["ml-dtypes", "numpy", "safetensors"]
# ///
"""Writes the seeded random weights that a folder's recipe describes. As a program, in each folder here that has one.

It imports nothing of its package, so that a copy works alone.
"""

import json
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file

#: It names the `file` to write, and gives each of its `tensors` a `shape`, `dtype`, `mean`, `spread` and `seed`.
RECIPE = "weights_recipe.json"


def drawn(shape: list[int], dtype: str, mean: float | str, spread: float, seed: str) -> Any:
    """RandomState gives the same numbers in every NumPy release, and the same first rows for a longer tensor."""
    import ml_dtypes  # noqa: F401 - it gives NumPy bfloat16, and is slow to import

    values = np.random.RandomState(zlib.crc32(seed.encode())).standard_normal(shape)
    return np.asarray(float(mean) + spread * values, np.float32).astype(dtype)


def write_weights(folder: Path) -> None:
    recipe = json.loads((folder / RECIPE).read_bytes())
    tensors = {key: drawn(**tensor) for key, tensor in recipe["tensors"].items()}
    save_file(tensors, folder / recipe["file"], metadata={"format": "pt"})


if __name__ == "__main__":
    for found in Path().glob(f"*/{RECIPE}"):
        write_weights(found.parent)
