"""A miniature's files, from the layout that the harness works out for it."""

import json
import re
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from lora_parity.models.names import plain
from lora_parity.models.seeded import RECIPE, write_weights
from lora_parity_harness.model_files import flattened
from lora_parity_harness.shrinking import HIDDEN, size_of

#: Raise it when this module or `small_adapter.py` would write other weights.
MINIATURE_VERSION = 1
#: The rest of a user's folder may be private, and a miniature goes into bug reports.
KEPT_FILES = re.compile(
    r"(tokenizer|vocab|merges|added_tokens|special_tokens_map|chat_template|generation_config|tekken|\w*processor)"
    r"(_config)?\.(json|txt|jinja)|.*\.(model|tiktoken)"
)
#: How far norms and biases lie from the value that their class starts them at.
VECTOR_SPREAD = 0.1


@dataclass(frozen=True)
class Layout:
    config: dict[str, Any]
    architecture: str
    #: Each size that differs from the real model's, with both values.
    shrunk: dict[str, list[int]]
    #: The shapes of the loaded model's tensors, in full size and in the miniature.
    real: dict[str, list[int]]
    small: dict[str, list[int]]
    #: The checkpoint's tensors, each with its `shape` and its `fill`.
    stored: dict[str, dict[str, Any]]

    @cached_property
    def spread(self) -> float:
        """Of a matrix's values. With it, a product is about as large as its input."""
        return float(size_of(flattened(self.config), HIDDEN) ** -0.5)

    @cached_property
    def tensors(self) -> dict[str, dict[str, Any]]:
        """The recipe for the checkpoint's weights."""
        config = flattened(self.config)
        dtype = config.get("dtype") or config.get("torch_dtype")
        return {
            key: {
                "shape": found["shape"],
                "dtype": dtype if dtype in ("float16", "bfloat16") else "float32",
                "mean": found["fill"],
                "spread": self.spread if found["shape"][1:] and not key.endswith("bias") else VECTOR_SPREAD,
                "seed": plain(key),
            }
            for key, found in self.stored.items()
        }


def write_seeded(folder: Path, file: str, tensors: Mapping[str, Any]) -> None:
    (folder / RECIPE).write_text(json.dumps({"file": file, "tensors": tensors}), "utf-8")
    write_weights(folder)


def write_model(layout: Layout, real: Path, folder: Path) -> None:
    """It gets the real model's tokenizer, template, generation config and processor."""
    folder.mkdir()
    for file in real.iterdir():
        if file.is_file() and (
            KEPT_FILES.fullmatch(file.name) or (file.suffix == ".py" and "auto_map" in layout.config)
        ):
            shutil.copyfile(file, folder / file.name)
    (folder / "config.json").write_text(json.dumps(layout.config, indent=2), "utf-8")
    write_seeded(folder, "model.safetensors", layout.tensors)
