"""Writes a miniature, which is a model with a real one's architecture, smaller sizes and seeded random weights.

The harness works out its layout, since that takes transformers. This module needs only the result.
"""

import json
import re
import shutil
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

from lora_parity.models.adapter_files import AdapterKey
from lora_parity.models.file_lists import companion_files
from lora_parity.models.names import bare_name, in_first_layer
from lora_parity.models.seeded import RECIPE_FILE, TensorRecipe, WeightsRecipe, write_weights
from lora_parity_harness.model_files import EXPERT_COUNTS, flattened
from lora_parity_harness.module_places import layer_of
from lora_parity_harness.shrinking import HIDDEN, size_of

#: It is how far norms and biases lie from the value that their class starts them at.
VECTOR_SPREAD = 0.1


class LayoutTensor(TypedDict):
    """One tensor of a miniature's checkpoint."""

    shape: list[int]
    #: It is the value that the tensor's class starts it at.
    fill: float


@dataclass(frozen=True)
class Layout:
    """A miniature's config and the shapes of its tensors, as the harness reports them."""

    config: dict[str, Any]
    architecture: str
    #: It has each size that differs from the real model's, with the real value and the miniature's.
    shrunk: dict[str, list[int]]
    #: These are the shapes of the loaded model's tensors, in full size.
    real: dict[str, list[int]]
    #: These are the same in the miniature.
    small: dict[str, list[int]]
    #: These are the tensors of the miniature's checkpoint.
    stored: dict[str, LayoutTensor]

    @cached_property
    def matrix_spread(self) -> float:
        """It is the spread of a matrix's values with which a product is about as large as its input."""
        return float(size_of(flattened(self.config), HIDDEN) ** -0.5)

    @cached_property
    def recipes(self) -> dict[str, TensorRecipe]:
        """These say how each tensor of the checkpoint is drawn."""
        config = flattened(self.config)
        dtype = config.get("dtype") or config.get("torch_dtype")
        if dtype not in ("float16", "bfloat16"):
            dtype = "float32"
        recipes = {}
        for key, tensor in self.stored.items():
            is_matrix = len(tensor["shape"]) > 1 and not key.endswith("bias")
            recipes[key] = TensorRecipe(
                shape=tensor["shape"],
                dtype=dtype,
                mean=tensor["fill"],
                spread=self.matrix_spread if is_matrix else VECTOR_SPREAD,
                seed=bare_name(key),
            )
        return recipes


def write_seeded(folder: Path, file: str, tensors: dict[str, TensorRecipe]) -> None:
    """Writes a file of weights into the folder, and beside it the recipe from which it can be made again."""
    recipe = WeightsRecipe(file=file, tensors=tensors)
    (folder / RECIPE_FILE).write_text(json.dumps(recipe), "utf-8")
    write_weights(folder)


def write_model(layout: Layout, real: Path, folder: Path) -> None:
    """Makes `folder`, and writes the miniature of the model in `real` into it.

    It gets the real model's tokenizer, template, generation config and processor, and its code if the config names
    any. The rest of a user's folder may be private, and a miniature goes into bug reports.
    """
    folder.mkdir()
    files = companion_files(real)
    if "auto_map" in layout.config:
        files += [file for file in real.iterdir() if file.is_file() and file.suffix == ".py"]
    for file in files:
        shutil.copyfile(file, folder / file.name)
    (folder / "config.json").write_text(json.dumps(layout.config, indent=2), "utf-8")
    write_seeded(folder, "model.safetensors", layout.recipes)


class ShrunkSize(NamedTuple):
    """One size, in the real model and in its miniature."""

    real: int
    small: int


class _ShrunkShape(NamedTuple):
    """One tensor's shape, in the real model and in its miniature. The latter is None if the tensor is left out."""

    real: list[int]
    small: list[int] | None


class MiniatureSizes:
    """Tells what becomes of an adapter's tensor in a miniature, however its key begins."""

    def __init__(self, layout: Layout) -> None:
        small_shapes = {bare_name(key): shape for key, shape in layout.small.items()}
        #: For each module at any depth, and each single tensor, these are the shapes of the tensors within it.
        self._shapes_within: dict[str, list[_ShrunkShape]] = defaultdict(list)
        for key, real_shape in layout.real.items():
            name = bare_name(key)
            shape = _ShrunkShape(real_shape, small_shapes.get(name))
            parts = name.split(".")
            for end in range(1, len(parts) + 1):
                self._shapes_within[".".join(parts[:end])].append(shape)
        self.experts = _shrunk_size(layout, EXPERT_COUNTS)
        self._hidden = _shrunk_size(layout, HIDDEN)
        first_layers = [name for name in self._shapes_within if re.fullmatch(r"\w+\.0", name)]
        self._layer_lists = {name.removesuffix(".0") for name in first_layers}

    def model_part(self, key: AdapterKey) -> str:
        """Returns the bare name of the model's module or tensor that the key belongs to, or "" if there is none."""
        part = self._longest_known_part(key.text)
        is_beyond_last_layer = part in self._layer_lists and layer_of(key.text)
        if is_beyond_last_layer:
            # The adapter may have copied layers, and a copy is like the first.
            return self._longest_known_part(in_first_layer(key.text))
        return part

    def _longest_known_part(self, name: str) -> str:
        """Returns the longest stretch of the name that the model has."""
        parts = bare_name(name.replace(".base_layer", "")).split(".")
        longest = ""
        for start in range(len(parts)):
            for end in range(start + 1, len(parts) + 1):
                stretch = ".".join(parts[start:end])
                if stretch in self._shapes_within and len(stretch) > len(longest):
                    longest = stretch
        return longest

    def _shapes_for(self, key: AdapterKey) -> list[_ShrunkShape]:
        return self._shapes_within.get(self.model_part(key), [])

    def is_left_out(self, key: AdapterKey, *, copies_layers: bool) -> bool:
        """Says whether the key belongs to an expert or a layer that the real model has and the miniature lacks."""
        expert = key.expert
        if expert is not None and self.experts.small <= expert < self.experts.real:
            return True
        shapes = self._shapes_for(key)
        if copies_layers or not shapes:
            return False
        return all(shape.small is None for shape in shapes)

    def small_size(self, key: AdapterKey, real_size: int, axis: int) -> int:
        """Returns what one size of an adapter's tensor becomes in the miniature.

        `axis` is the axis of the module's weight that the size should match, counted from the end.
        """
        on_axis = []
        on_last_two_axes = []
        for real, small in self._shapes_for(key):
            if not small or len(real) != len(small):
                continue
            if len(real) >= -axis:
                on_axis.append(ShrunkSize(real[axis], small[axis]))
            on_last_two_axes += list(map(ShrunkSize, real[-2:], small[-2:]))
        matching = [size.small for size in on_axis + on_last_two_axes if size.real == real_size]
        if matching and matching[0]:
            return matching[0]
        return _misfit_size(real_size, on_axis[0] if on_axis else self._hidden)


def _shrunk_size(layout: Layout, names: Iterable[str]) -> ShrunkSize:
    """Returns the first of these sizes of the config that was shrunk. If none was, both its values are 1."""
    sizes = {name.removeprefix("text_config."): values for name, values in layout.shrunk.items()}
    for name in names:
        if name in sizes:
            return ShrunkSize(*sizes[name])
    return ShrunkSize(1, 1)


def _misfit_size(real_size: int, expected: ShrunkSize) -> int:
    """Shrinks a size that fits nothing in the real model, so that it keeps its proportion and still fits nothing."""
    if real_size in (0, 1) or expected.real == expected.small:
        return real_size
    scaled = max(1, round(real_size * expected.small / expected.real))
    return scaled + 1 if scaled == expected.small else scaled
