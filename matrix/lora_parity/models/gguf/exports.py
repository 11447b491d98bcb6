"""Reads a user's GGUF file: what it is, and whether a merged one holds the adapter's update."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, TypedDict

import gguf
import numpy as np

from lora_parity.core.errors import InputError
from lora_parity.models.exports import sampled_keys, sum_of_squares
from lora_parity.models.repair.adapter import Unrepairable, read_adapter
from lora_parity.models.repair.merging import MergedModel
from lora_parity.models.repair.outline import ModelOutline
from lora_parity.models.tensors import FLOATS, Array
from lora_parity.results.findings import Diagnosis
from lora_parity.results.wording import coded_cause
from lora_parity.spec.gguf.exports import Export
from lora_parity_harness.model_files import model_config

#: No quantisation moves a weight by more than this share of its size. One that is further off is another weight.
SAME_WEIGHT = 0.4
#: A scale counts as right if it is this close to 1, or within so many of its standard errors.
SAME_SCALE = 0.05
STANDARD_ERRORS = 5


class Header(TypedDict):
    """What a GGUF file says that it is."""

    kind: Literal["model", "adapter"]
    #: It is a value of `quantization`, such as q4_k_m or f16. It is empty if the file doesn't say.
    type: str


def _opened(file: Path, text: str) -> gguf.GGUFReader:
    try:
        return gguf.GGUFReader(file)
    except (ValueError, IndexError, KeyError, OverflowError) as error:
        raise InputError(f"`{text}` is cut short, damaged, or newer than this tool can read: {error}.") from error


def read_header(export: Export) -> Header:
    """Returns what an export is, or raises InputError. A large vocabulary makes this take seconds."""
    if export.path.is_dir():
        return Header(kind="adapter" if (export.path / "adapter_config.json").exists() else "model", type="")
    fields = _opened(export.path, export.text).fields
    values = {key: fields[key].contents() for key in ("general.type", "general.file_type") if key in fields}
    type_names = {known.value: known.name.partition("_")[2].lower() for known in gguf.LlamaFileType}
    is_adapter = values.get("general.type") == "adapter"
    return Header(
        kind="adapter" if is_adapter else "model", type=type_names.get(values.get("general.file_type", -1), "")
    )


@dataclass(frozen=True)
class _Sample:
    """One weight: in the model, in the adapter's update, and in the export."""

    base: Array
    update: Array
    exported: Array
    #: GGUF's name for the type that the export has it in.
    type_name: str

    def rounding_limit(self, scale: float) -> tuple[str, Array | float]:
        """Returns the coarsest type that the exported values went through, and the largest change that it undoes."""
        if self.type_name not in ("F32", "F16", "BF16"):
            error = self.exported - self.base - scale * self.update
            # Errors of rounding are spread evenly, so the largest is the root of 3 times their standard deviation.
            return self.type_name.lower(), float(3**0.5 * error.std())
        in_bfloat16 = self.exported.astype(FLOATS["BF16"]).astype(np.float32)
        # Converting bfloat16 to float16 changes only the few values that are next to zero.
        if np.mean(in_bfloat16 == self.exported) > 0.99:
            return "bfloat16", np.abs(self.base) * np.float32(2**-8)
        if self.type_name == "F16":
            return "float16", np.abs(self.base) * np.float32(2**-11)
        return "float32", 0.0


def inspect_merged(export: Export, model: Path, adapter: Path) -> list[Diagnosis]:
    """Returns how the export's weights differ from the model's with the adapter's update, as far as can be told."""
    # What this tool can't merge itself, the reference's trials may still explain.
    with contextlib.suppress(Unrepairable):
        outline = ModelOutline.of(model)
        right_merge = MergedModel(read_adapter(adapter, outline), model, outline)
        return _update_problems(list(_samples(export, right_merge, model)))
    return []


def _samples(export: Export, right_merge: MergedModel, model: Path) -> Iterator[_Sample]:
    """Yields those of the changed weights that can be found again in the export."""
    if export.path.is_dir():
        return
    readers = [_opened(file, export.text) for file in export.files]
    tensors = {tensor.name: tensor for reader in readers for tensor in reader.tensors}
    architecture = readers[0].fields.get("general.architecture")
    architectures = {name: known for known, name in gguf.MODEL_ARCH_NAMES.items()}
    if architecture is None or architecture.contents() not in architectures:
        return
    config = model_config(str(model))
    names = gguf.get_tensor_name_map(architectures[architecture.contents()], config.get("num_hidden_layers", 0))
    head_size = config.get("head_dim") or config.get("hidden_size", 0) // config.get("num_attention_heads", 1)

    for key in sampled_keys(right_merge):
        tensor = tensors.get(names.get_name(key, try_suffixes=[".weight"]) or "")
        base = right_merge.original[key].read()
        if tensor is None or tensor.n_elements != base.size:
            continue
        try:
            stored = gguf.dequantize(tensor.data, tensor.tensor_type).reshape(base.shape)
        except NotImplementedError:
            continue
        update = right_merge.tensors[key].read() - base
        largest_change = SAME_WEIGHT**2 * sum_of_squares(base) + 4 * sum_of_squares(update)
        exported = min(_row_orders(stored, head_size), key=lambda values: sum_of_squares(values - base))
        if sum_of_squares(exported - base) <= largest_change:
            yield _Sample(base, update, exported, tensor.tensor_type.name)


def _row_orders(stored: Array, head_size: int) -> Iterator[Array]:
    """Yields a weight as it is stored, and with the order of rows undone that llama.cpp's RoPE has for Llama."""
    yield stored
    if head_size and head_size % 2 == 0 and len(stored) % head_size == 0:
        yield stored.reshape(-1, head_size // 2, 2, *stored.shape[1:]).swapaxes(1, 2).reshape(stored.shape)


def _update_problems(samples: list[_Sample]) -> list[Diagnosis]:
    """Returns a problem if the export has the update at another scale than 1, by least squares."""
    update_size = sum(sum_of_squares(sample.update) for sample in samples)
    if not 0 < update_size < np.inf:
        return []
    changes = [(sample.exported - sample.base).astype(np.float64) for sample in samples]
    pairs = list(zip(samples, changes, strict=True))
    scale = sum(float(np.vdot(change, sample.update)) for sample, change in pairs) / update_size
    variance = 0.0
    for sample, change in pairs:
        variance += float(np.var(change - scale * sample.update)) * sum_of_squares(sample.update)
    margin = max(SAME_SCALE, STANDARD_ERRORS * variance**0.5 / update_size)
    if not abs(scale - 1) > margin:
        return []

    limits = [sample.rounding_limit(scale) for sample in samples]
    too_small = 0.0
    for sample, (_, limit) in zip(samples, limits, strict=True):
        too_small += sum_of_squares(sample.update[np.abs(sample.update) < limit])
    if scale < 1 and too_small / update_size >= (1 - scale) / 2:
        return [coded_cause("export_rounded", actual=limits[0][0], share=round(min(1 - scale, 1), 2))]
    if abs(scale) <= margin:
        return [coded_cause("merge_missing")]
    if abs(scale - 2) <= margin:
        return [coded_cause("merge_twice")]
    return [coded_cause("merge_scaled", factor=round(scale, 2))]
