# /// script
# dependencies = ["ml-dtypes", "numpy", "safetensors"]
# ///
"""Writes the seeded random weights that a folder's recipe describes.

As a program, it does so in each subfolder of the current folder that has a recipe. It imports nothing of its package,
so that a copy of this file works alone.
"""

import json
import zlib
from pathlib import Path
from typing import Any, TypedDict

import numpy as np
from safetensors.numpy import save_file

#: This file holds a `WeightsRecipe`.
RECIPE_FILE = "weights_recipe.json"


class TensorRecipe(TypedDict):
    """How one tensor's values are drawn from a normal distribution."""

    shape: list[int]
    dtype: str
    #: It may be text, since JSON has no number for "nan".
    mean: float | str
    #: It is the standard deviation.
    spread: float
    seed: str


class WeightsRecipe(TypedDict):
    """The name of a safetensors file, and how to draw each tensor in it."""

    file: str
    tensors: dict[str, TensorRecipe]


def draw_tensor(recipe: TensorRecipe) -> Any:
    """Returns the tensor's values.

    RandomState gives the same numbers in every NumPy release, and the same first rows for a longer tensor.
    """
    import ml_dtypes  # noqa: F401 - it gives NumPy bfloat16, and is slow to import

    random = np.random.RandomState(zlib.crc32(recipe["seed"].encode()))
    values = float(recipe["mean"]) + recipe["spread"] * random.standard_normal(recipe["shape"])
    return np.asarray(values, np.float32).astype(recipe["dtype"])


def write_weights(folder: Path) -> None:
    """Writes the file that the folder's recipe describes."""
    recipe: WeightsRecipe = json.loads((folder / RECIPE_FILE).read_bytes())
    tensors = {key: draw_tensor(tensor) for key, tensor in recipe["tensors"].items()}
    save_file(tensors, folder / recipe["file"], metadata={"format": "pt"})


if __name__ == "__main__":
    for recipe_file in Path().glob(f"*/{RECIPE_FILE}"):
        write_weights(recipe_file.parent)
