"""Reads an adapter's files and takes its keys apart. No other module of this package opens an adapter."""

import json
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from lora_parity.models.names import PEFT_PREFIX
from lora_parity.models.tensors import Tensor, tensors_in
from lora_parity.models.torch_files import pickled_tensors
from lora_parity.spec.document import read_text
from lora_parity.spec.locations import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from lora_parity_harness.module_places import EXPERT, NOT_FOR_TEXT, ModulePlace, layer_of, place_of

SAFETENSORS_FILE, PICKLE_FILE, MLX_FILE = ADAPTER_WEIGHTS
#: git leaves a small text that starts with this in the place of a large file that it didn't fetch.
LFS_POINTER_START = b"version https://git-lfs"

_PREFIX_AND_MODULE = rf"(?P<prefix>{re.escape(PEFT_PREFIX)}|)(?P<module>.+?)"
#: This is the key of lora_A or lora_B.
_MATRIX_KEY = re.compile(
    rf"{_PREFIX_AND_MODULE}(?P<part>\.lora_(?P<embedding>embedding_)?(?P<matrix>[AB])(?P<suffix>\..*|))"
)
#: This is the key of another of LoRA's tensors, such as DoRA's magnitudes.
_OTHER_LORA_KEY = re.compile(rf"{_PREFIX_AND_MODULE}(?P<part>\.lora_.*)")
#: This is the key of trained tokens, or of a copy of one of the model's tensors.
_SAVED_KEY = re.compile(rf"{_PREFIX_AND_MODULE}(?P<part>\.token_adapter\..*|(?:\.base_layer)?\.[^.]+)")
#: A state dict has the adapter's name in its keys, where a file that peft saved has none.
_ADAPTER_NAME = re.compile(r"(\.lora_\w+)\.default\b|\.modules_to_save\.default")


@dataclass(frozen=True)
class AdapterKey:
    """The key of one of an adapter's tensors, taken apart. `prefix`, `module` and `part` add up to `text`."""

    text: str
    #: It is peft's prefix, or empty if the key lacks that.
    prefix: str
    #: An example is model.layers.0.self_attn.q_proj.
    module: str
    #: It says which of the module's tensors this is, such as .lora_A.weight. It is empty if the key has no dot.
    part: str
    #: It is set for any key within lora_A or lora_B, and so for lora_B.bias too. See `is_matrix`.
    matrix: Literal["A", "B"] | None = None
    #: It says whether the matrix is spelled lora_embedding_A or lora_embedding_B.
    is_embedding: bool = False
    #: It is what follows the matrix's letter, such as .weight, .bias or .default.weight.
    suffix: str = ""

    @classmethod
    def parse(cls, text: str) -> "AdapterKey":
        """Takes any key apart, whether or not peft could have saved it."""
        match = _MATRIX_KEY.fullmatch(text)
        if match:
            return cls(
                text,
                match["prefix"],
                match["module"],
                match["part"],
                matrix="A" if match["matrix"] == "A" else "B",
                is_embedding=bool(match["embedding"]),
                suffix=match["suffix"],
            )
        match = _OTHER_LORA_KEY.fullmatch(text) or _SAVED_KEY.fullmatch(text)
        if match:
            return cls(text, match["prefix"], match["module"], match["part"])
        return cls(text, prefix="", module=text, part="")

    def without_adapter_name(self) -> "AdapterKey":
        """Returns the key as peft would save it, if it comes from a state dict and so holds the name "default"."""
        return AdapterKey.parse(_ADAPTER_NAME.sub(r"\1", self.text))

    @property
    def is_lora(self) -> bool:
        """It is true for LoRA's tensors, and false for trained tokens and copies of the model's tensors."""
        return self.part.startswith(".lora_")

    @property
    def is_matrix(self) -> bool:
        """It is true for the weights of A or B, with or without ".weight" but with no adapter's name."""
        return self.matrix is not None and self.suffix in ("", ".weight")

    @property
    def is_matrix_as_peft_saves_it(self) -> bool:
        """It is true only for peft's exact spelling, which has ".weight" for a linear layer and not an embedding."""
        return self.matrix is not None and self.part == matrix_part(self.matrix, is_embedding=self.is_embedding)

    @property
    def is_for_text(self) -> bool:
        """It is false in a part of the model that text never passes through, such as a vision encoder."""
        return not NOT_FOR_TEXT.search(self.text)

    @property
    def layer(self) -> int | None:
        """It is the number of the layer, or None outside the layers."""
        return layer_of(self.text)

    @property
    def expert(self) -> int | None:
        """It is the number of the expert, or None unless the tensor is a single expert's."""
        match = EXPERT.search(self.text)
        return int(match[1]) if match else None

    @property
    def place(self) -> ModulePlace | None:
        """It is where the update acts, or None unless this is LoRA's tensor in a module that text passes through."""
        return place_of(self.text)


def matrix_part(matrix: Literal["A", "B"], *, is_embedding: bool) -> str:
    """Returns what peft puts after a module's name in the key of one of its two matrices."""
    return f".lora_embedding_{matrix}" if is_embedding else f".lora_{matrix}.weight"


def read_weights(file: Path) -> dict[str, Tensor]:
    """Returns the tensors in a safetensors file or in one of torch's, whose pickle is read and never run.

    Raises ValueError with the reason if the file is damaged, and Unsupported if it may be sound.
    """
    with file.open("rb") as stream:
        if stream.read(len(LFS_POINTER_START)) == LFS_POINTER_START:
            raise ValueError("it is a git LFS pointer, and not the file itself")
    if file.suffix != ".safetensors":
        return pickled_tensors(file)
    try:
        return tensors_in([file])
    except ValueError as error:
        raise ValueError(str(error.__cause__)) from error


@dataclass(frozen=True)
class AdapterFiles:
    """An adapter's folder. The weights file is opened only when its tensors are asked for."""

    folder: Path
    #: It is the content of adapter_config.json.
    config: dict[str, Any]
    #: It is the first of `ADAPTER_WEIGHTS` that is there.
    weights_file: Path

    @classmethod
    def read(cls, folder: Path) -> "AdapterFiles":
        """Reads the config, and finds the weights file."""
        # A constant such as NaN is kept as text, since it has no place in the JSON that this tool writes.
        config = json.loads(read_text(folder / ADAPTER_CONFIG), parse_constant=str)
        present = [name for name in ADAPTER_WEIGHTS if (folder / name).is_file()]
        return cls(folder, config, folder / next(iter(present), SAFETENSORS_FILE))

    @property
    def is_lora(self) -> bool:
        """It is false if the config names another of peft's methods, such as IA3."""
        return str(self.config.get("peft_type", "LORA")).upper() == "LORA"

    @property
    def is_pickled(self) -> bool:
        return self.weights_file.name == PICKLE_FILE

    @property
    def weights_file_is_empty(self) -> bool:
        return self.weights_file.stat().st_size == 0

    @cached_property
    def tensors(self) -> dict[AdapterKey, Tensor]:
        """These are the tensors in the weights file. Raises ValueError from the error of `read_weights`."""
        try:
            stored = read_weights(self.weights_file)
        except ValueError as error:
            raise ValueError(f"{self.weights_file.name} can't be read ({error})") from error
        return {AdapterKey.parse(text): tensor for text, tensor in stored.items()}

    @cached_property
    def shapes(self) -> dict[AdapterKey, list[int]]:
        """These are the shapes of the tensors. There are none if the weights file can't be read."""
        try:
            return {key: tensor.shape for key, tensor in self.tensors.items()}
        except ValueError:
            return {}
