"""A look at a merged checkpoint, beside the model and the adapter that it should have been made of."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from lora_parity.models.names import EMBEDDING_NAMES, last_part
from lora_parity.models.repair.adapter import Unrepairable, read_adapter
from lora_parity.models.repair.merging import HEAD, MergedModel, checkpoint_of, place_in_model
from lora_parity.models.repair.outline import ModelOutline
from lora_parity.models.tensors import FLOATS, Array, Computed, Tensor
from lora_parity.results.model import Diagnosis
from lora_parity.results.wording import coded_cause
from lora_parity.spec.locations import chat_template
from lora_parity_harness.model_files import json_in, model_config

#: Raise it when `inspect_export` would find something else, since what it finds is cached.
EXPORT_VERSION = 1
#: One weight is read for each name of a module, up to this many, and this many of its values are compared.
SAMPLED_WEIGHTS, SAMPLED_VALUES = 8, 1 << 18
#: A scale must explain all but this share of the squared change to the weights.
UNEXPLAINED = 0.1
SAME_SCALE = 0.02


def inspect_export(export: Path, model: Path, adapter: Path, tokenizers: tuple[Path, Path]) -> list[Diagnosis]:
    """`tokenizers` are the reference's and the export's."""
    found = []
    if (template := chat_template(tokenizers[0])) and template != chat_template(tokenizers[1]):
        found.append(coded_cause("merge_template"))
    if lost := sorted(_stop_tokens(model) - _stop_tokens(export)):
        found.append(coded_cause("merge_stop_token", stops=lost))
    # What this tool can't merge itself, the reference's trials may still explain.
    with contextlib.suppress(Unrepairable):
        stored = {place_in_model(key): tensor for key, tensor in checkpoint_of(export).items()}
        tied = model_config(str(export)).get("tie_word_embeddings")
        had_head = any(place_in_model(key) == HEAD for key in checkpoint_of(model))
        lacks_head = stored and HEAD not in stored and (tied is False or had_head)
        found += [coded_cause("merge_head_lost")] if lacks_head else []
        outline = ModelOutline.of(model)
        right = MergedModel(read_adapter(adapter, outline), model, outline)
        if right.untied and not lacks_head and (tied or HEAD not in stored):
            found.append(coded_cause("merge_head_tied"))
        found += _in_weights(list(_samples(right, stored)))
    return found


def _stop_tokens(folder: Path) -> set[int]:
    configs = json_in(str(folder), "generation_config.json"), model_config(str(folder))
    given: Any = next((config["eos_token_id"] for config in configs if config.get("eos_token_id") is not None), [])
    return {token for token in (given if isinstance(given, list) else [given]) if isinstance(token, int)}


@dataclass(frozen=True)
class _Sample:
    base: Array
    update: Array
    exported: Array
    dtype: str

    def rounded(self, values: Array) -> Array:
        return values.astype(self.dtype).astype(np.float32)

    def miss(self, factor: float) -> float:
        """The model may have been rounded before the merge too."""
        starts = self.base, self.rounded(self.base)
        return min(_energy(self.exported - self.rounded(start + factor * self.update)) for start in starts)


def _energy(values: Array) -> float:
    return float(np.square(values, dtype=np.float64).sum())


def _samples(right: MergedModel, stored: dict[str, Tensor]) -> Iterator[_Sample]:
    """The embeddings are large, and have faults of their own."""
    keys = (key for key, own in right.tensors.items() if isinstance(own, Computed) and key in right.original)
    by_name = {last_part(key.removesuffix(".weight")): key for key in keys if not key.endswith("bias")}
    for key in [key for name, key in by_name.items() if name not in (*EMBEDDING_NAMES, "lm_head")][:SAMPLED_WEIGHTS]:
        own = stored.get(place_in_model(key))
        if own and own.plain and own.shape == right.original[key].shape:
            base, merged, exported = (
                tensor.read().ravel()[:SAMPLED_VALUES].copy()
                for tensor in (right.original[key], right.tensors[key], own)
            )
            yield _Sample(base, merged - base, exported, FLOATS[own.dtype])


def _in_weights(samples: list[_Sample]) -> Iterator[Diagnosis]:
    """Finds the scale at which merging, with the export's rounding, gives the export's weights."""
    size = sum(_energy(sample.update) for sample in samples)
    change = sum(_energy(sample.exported - sample.base) for sample in samples)
    if not (0 < size < np.inf and np.isfinite(change)):
        return
    fitted = sum(float(np.dot(np.float64(s.exported - s.base), s.update)) for s in samples) / size
    misses = {factor: sum(sample.miss(factor) for sample in samples) for factor in (1, 0, 2, round(fitted, 2))}
    factor = min(misses, key=misses.__getitem__)
    if misses[factor] > UNEXPLAINED * change:
        return
    if factor == 0:
        yield coded_cause("merge_missing")
    elif abs(factor - 1) > SAME_SCALE:
        yield coded_cause("merge_twice") if factor == 2 else coded_cause("merge_scaled", factor=factor)
    elif (dtype := samples[0].dtype) in ("float16", "bfloat16"):
        lost = sum(_energy(s.update[s.exported == s.rounded(s.base)]) for s in samples) / size
        error = (sum(_energy(s.exported - s.base - s.update) for s in samples) / size) ** 0.5
        yield coded_cause("merge_rounded", actual=dtype, share=round(lost, 4), error=round(error, 4))
