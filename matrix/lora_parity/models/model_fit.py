"""Holds an adapter's matrices against the names and shapes of its model's weights."""

import re
from collections.abc import Iterator, Mapping

from lora_parity.core.features import Config
from lora_parity.core.text import first_difference
from lora_parity.models.adapter_files import AdapterKey
from lora_parity.models.names import (
    bare_name,
    block_of_experts,
    in_first_layer,
    name_for_peft,
    parent_name,
    with_loaded_block,
)
from lora_parity.models.tensors import Tensor
from lora_parity.results.findings import Diagnosis
from lora_parity.results.wording import coded_cause
from lora_parity_harness.model_files import token_count
from lora_parity_harness.module_places import layer_of


def problems_with_model(
    config: Config, matrices: Mapping[AdapterKey, Tensor], weights: Mapping[str, Tensor], model: Config
) -> Iterator[Diagnosis]:
    """Yields the ways in which the matrices don't fit the model, given its weights and its config."""
    is_vision_model = "vision_config" in model
    yield from _key_problems(config, list(matrices), weights, is_vision_model=is_vision_model)
    # Block-diagonal matrices are stored without their zeros, so their shapes are not those of their layers.
    if not config.get("use_bdlora"):
        yield from _shape_problems(config, matrices, weights)


def _key_problems(
    config: Config, keys: list[AdapterKey], weights: Mapping[str, Tensor], *, is_vision_model: bool
) -> Iterator[Diagnosis]:
    """Yields a problem for keys that name no module of the model, and one for keys that misspell a module's name.

    peft applies a key only if it starts with its prefix and the loaded module's whole name. Engines are more lenient.
    """
    model_modules = _modules_by_bare_name(config, weights)
    replicated_layers = range(_replicated_layer_count(config))
    strays = []
    misnamed = []
    for key in keys:
        module = re.sub(r"(\.base_layer)+$", "", key.module)
        is_replicated = layer_of(module) in replicated_layers
        original = in_first_layer(module) if is_replicated else module
        in_checkpoint = model_modules.get(bare_name(original))
        if in_checkpoint is None:
            strays.append(key.text)
        elif not is_replicated:
            actual = key.prefix + module
            expected = name_for_peft(module, in_checkpoint, is_vision_model=is_vision_model)
            if actual != expected:
                misnamed.append((actual, expected))
    if strays:
        yield coded_cause("stray_keys", count=len(strays), total=len(keys), key=strays[0])
    if misnamed:
        actual, expected = _differing_starts(*misnamed[0])
        yield coded_cause("misnamed_keys", count=len(misnamed), total=len(keys), actual=actual, expected=expected)


def _modules_by_bare_name(config: Config, weights: Mapping[str, Tensor]) -> dict[str, str]:
    """Returns the name of each module that an adapter may be on, under its name without wrappers."""
    names = {parent_name(key) for key in weights}
    if config.get("target_parameters"):
        # Experts that a checkpoint holds one by one are loaded as one module.
        names |= {f"{block_of_experts(name)}.experts" for name in names if ".experts." in name}
    names |= {with_loaded_block(name) for name in names}
    # A tied lm_head is not in the checkpoint.
    return {"lm_head": "lm_head"} | {bare_name(name): name for name in names}


def _replicated_layer_count(config: Config) -> int:
    """Returns how many layers the model has after `layer_replication`, or 0 if that is absent or malformed.

    The copies go on counting from the model's layers, so a key may name a layer that the checkpoint lacks.
    """
    spans = config.get("layer_replication")
    if not isinstance(spans, list) or not all(_is_span(span) for span in spans):
        return 0
    return sum(end - start for start, end in spans)


def _is_span(span: object) -> bool:
    return isinstance(span, list) and [type(bound) for bound in span] == [int, int]


def _differing_starts(actual: str, expected: str) -> tuple[str, str]:
    """Returns the two names without the end that they share.

    One shared part is kept, so that neither start is empty or begins the other by chance.
    """
    actual_parts = actual.split(".")
    expected_parts = expected.split(".")
    shared = min(first_difference(actual_parts[::-1], expected_parts[::-1]), len(actual_parts), len(expected_parts))
    dropped = shared - 1
    actual_start = actual_parts[: len(actual_parts) - dropped]
    expected_start = expected_parts[: len(expected_parts) - dropped]
    return ".".join(actual_start), ".".join(expected_start)


def _shape_problems(
    config: Config, matrices: Mapping[AdapterKey, Tensor], weights: Mapping[str, Tensor]
) -> Iterator[Diagnosis]:
    """Yields a problem if any matrix has a rank that the config doesn't give, or a width that its layer lacks."""
    layer_shapes = {}
    for name, weight in weights.items():
        if name.endswith(".weight") and weight.is_float:
            layer_shapes[bare_name(parent_name(name))] = weight.shape
    ranks = _configured_ranks(config)
    misfits = []
    for key, matrix in matrices.items():
        layer_shape = layer_shapes.get(bare_name(key.module), [])
        if len(layer_shape) != 2 or len(matrix.shape) != 2:
            continue
        rank, width = matrix.shape if key.matrix == "A" else matrix.shape[::-1]
        # Added tokens are no fault.
        width_fits = width in _fitting_widths(config, key, layer_shape) or token_count({key.text: matrix.shape})
        if rank not in ranks or not width_fits:
            misfits.append((key.text, matrix.shape, layer_shape))
    if misfits:
        first_key, shape, layer_shape = misfits[0]
        yield coded_cause(
            "adapter_shapes",
            count=len(misfits),
            key=first_key,
            shape=shape,
            layer_shape=layer_shape,
            rank=_described_rank(config),
        )


def _configured_ranks(config: Config) -> list[object]:
    ranks: list[object] = [config.get("r")]
    rank_pattern = config.get("rank_pattern")
    if isinstance(rank_pattern, dict):
        ranks.extend(rank_pattern.values())
    return ranks


def _fitting_widths(config: Config, key: AdapterKey, layer_shape: list[int]) -> list[int]:
    """Returns the sizes that a matrix may have beside its rank: the layer's inputs for A, and its outputs for B."""
    # Embeddings and GPT-2's layers are stored the other way round, and the config need not say so.
    if key.is_embedding or config.get("fan_in_fan_out") or ".c_" in key.module:
        return layer_shape
    outputs, inputs = layer_shape
    return [inputs] if key.matrix == "A" else [outputs]


def _described_rank(config: Config) -> str:
    rank = config.get("r")
    if isinstance(rank, str):
        return f'"{rank}", which is text and not a number'
    return str(rank)
