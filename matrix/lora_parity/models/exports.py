"""Looks for faults in an export, which is a checkpoint that a user made by merging an adapter into its model."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from lora_parity.models.names import EMBEDDING_AND_HEAD_NAMES, last_part
from lora_parity.models.repair.adapter import Unrepairable, read_adapter
from lora_parity.models.repair.checkpoints import HEAD, checkpoint_of, place_in_model
from lora_parity.models.repair.merging import MergedModel
from lora_parity.models.repair.outline import ModelOutline
from lora_parity.models.stop_tokens import stop_ids_in
from lora_parity.models.tensors import FLOATS, AnyTensor, Array, Computed, Tensor
from lora_parity.results.findings import Diagnosis
from lora_parity.results.wording import coded_cause
from lora_parity.spec.locations import chat_template
from lora_parity_harness.model_files import model_config

#: One weight is read for each name of a module, up to this many.
SAMPLED_WEIGHTS = 8
#: This many values of each of those weights are compared.
SAMPLED_VALUES = 1 << 18
#: A scale must explain all but this share of the squared change to the weights.
UNEXPLAINED = 0.1
#: A scale that is this close to 1 counts as right.
SAME_SCALE = 0.02


def inspect_export(export: Path, model: Path, adapter: Path, tokenizers: tuple[Path, Path]) -> list[Diagnosis]:
    """Returns the ways in which the export differs from a right merge of the adapter into the model.

    `tokenizers` are the folders of the reference's tokenizer and of the export's.
    """
    problems = []
    reference_tokenizer, export_tokenizer = tokenizers
    template = chat_template(reference_tokenizer)
    if template and template != chat_template(export_tokenizer):
        problems.append(coded_cause("merge_template"))
    lost_stop_tokens = sorted(stop_ids_in(model) - stop_ids_in(export))
    if lost_stop_tokens:
        problems.append(coded_cause("merge_stop_token", stops=lost_stop_tokens))
    # What this tool can't merge itself, the reference's trials may still explain. What was found until then is kept.
    with contextlib.suppress(Unrepairable):
        for problem in _checkpoint_problems(export, model, adapter):
            problems.append(problem)
    return problems


def _checkpoint_problems(export: Path, model: Path, adapter: Path) -> Iterator[Diagnosis]:
    """Yields what is wrong with the export's lm_head and weights. Raises Unrepairable where it can't go on."""
    exported = {place_in_model(key): tensor for key, tensor in checkpoint_of(export).items()}
    export_is_tied = model_config(str(export)).get("tie_word_embeddings")
    model_has_head = any(place_in_model(key) == HEAD for key in checkpoint_of(model))
    needs_head = export_is_tied is False or model_has_head
    lost_head = bool(exported) and needs_head and HEAD not in exported
    if lost_head:
        yield coded_cause("merge_head_lost")

    outline = ModelOutline.of(model)
    right_merge = MergedModel(read_adapter(adapter, outline), model, outline)
    shares_head = export_is_tied or HEAD not in exported
    if right_merge.untied and shares_head and not lost_head:
        yield coded_cause("merge_head_tied")
    yield from _update_problems(_samples(right_merge, exported))


@dataclass(frozen=True)
class _WeightSample:
    """The first values of one weight: in the model, in the adapter's update, and in the export."""

    base: Array
    update: Array
    exported: Array
    #: It is the export's dtype, in NumPy's spelling.
    dtype: str

    @property
    def change(self) -> Array:
        """It is what the export added to the model's values."""
        return self.exported - self.base

    def rounded(self, values: Array) -> Array:
        """Returns the values as the export's dtype would hold them."""
        return values.astype(self.dtype).astype(np.float32)

    def squared_error(self, scale: float) -> float:
        """Returns how far the export is from a merge at this scale. The model may have been rounded before it too."""
        errors = []
        for base in (self.base, self.rounded(self.base)):
            merged = self.rounded(base + scale * self.update)
            errors.append(sum_of_squares(self.exported - merged))
        return min(errors)


def sum_of_squares(values: Array) -> float:
    return float(np.square(values, dtype=np.float64).sum())


def _samples(right_merge: MergedModel, exported: Mapping[str, Tensor]) -> list[_WeightSample]:
    """Returns samples of the weights that the adapter changes, where the export has them unquantised."""
    samples = []
    for key in sampled_keys(right_merge):
        original = right_merge.original[key]
        in_export = exported.get(place_in_model(key))
        if in_export and in_export.is_float and in_export.shape == original.shape:
            base = _first_values(original)
            update = _first_values(right_merge.tensors[key]) - base
            samples.append(_WeightSample(base, update, _first_values(in_export), FLOATS[in_export.dtype]))
    return samples


def sampled_keys(right_merge: MergedModel) -> list[str]:
    """Returns the key of one changed weight for each name of a module.

    The embeddings and lm_head are left out, since they are large and have faults of their own.
    """
    keys_by_name = {}
    for key, tensor in right_merge.tensors.items():
        is_changed = isinstance(tensor, Computed) and key in right_merge.original
        name = last_part(key.removesuffix(".weight"))
        if is_changed and not key.endswith("bias") and name not in EMBEDDING_AND_HEAD_NAMES:
            keys_by_name[name] = key
    return list(keys_by_name.values())[:SAMPLED_WEIGHTS]


def _first_values(tensor: AnyTensor) -> Array:
    """Returns a copy of the tensor's first values, so that the rest of it can be freed."""
    return tensor.read().ravel()[:SAMPLED_VALUES].copy()


def _update_problems(samples: list[_WeightSample]) -> Iterator[Diagnosis]:
    """Yields a problem if the update was merged at a wrong scale, or was rounded to half precision."""
    update_size = sum(sum_of_squares(sample.update) for sample in samples)
    scale = _merged_scale(samples, update_size)
    if scale is None:
        return
    if scale == 0:
        yield coded_cause("merge_missing")
    elif scale == 2:
        yield coded_cause("merge_twice")
    elif abs(scale - 1) > SAME_SCALE:
        yield coded_cause("merge_scaled", factor=scale)
    elif samples[0].dtype in ("float16", "bfloat16"):
        yield _rounding_problem(samples, update_size)


def _merged_scale(samples: list[_WeightSample], update_size: float) -> float | None:
    """Returns the scale at which merging, with the export's rounding, gives the export's weights, if any does."""
    change_size = sum(sum_of_squares(sample.change) for sample in samples)
    if not (0 < update_size < np.inf and np.isfinite(change_size)):
        return None
    overlap = sum(float(np.dot(sample.change.astype(np.float64), sample.update)) for sample in samples)
    least_squares_scale = round(overlap / update_size, 2)
    errors = {}
    for scale in (1, 0, 2, least_squares_scale):
        errors[scale] = sum(sample.squared_error(scale) for sample in samples)
    best_scale = min(errors, key=lambda scale: errors[scale])
    if errors[best_scale] > UNEXPLAINED * change_size:
        return None
    return best_scale


def _rounding_problem(samples: list[_WeightSample], update_size: float) -> Diagnosis:
    """Returns the share of the update that was rounded away altogether, and the relative error of what was merged."""
    lost_size = 0.0
    error_size = 0.0
    for sample in samples:
        unchanged = sample.exported == sample.rounded(sample.base)
        lost_size += sum_of_squares(sample.update[unchanged])
        error_size += sum_of_squares(sample.change - sample.update)
    share = lost_size / update_size
    error = (error_size / update_size) ** 0.5
    return coded_cause("merge_rounded", actual=samples[0].dtype, share=round(share, 4), error=round(error, 4))
