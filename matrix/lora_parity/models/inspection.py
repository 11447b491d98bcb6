"""Looks for faults in an adapter's files, before any engine loads them. Pickled weights are never opened."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypedDict

from lora_parity.core.features import Config
from lora_parity.core.text import first_difference
from lora_parity.models.adapter_files import AdapterFiles, AdapterKey
from lora_parity.models.file_lists import safetensors_of
from lora_parity.models.names import (
    bare_name,
    block_of_experts,
    in_first_layer,
    last_part,
    name_for_peft,
    parent_name,
    with_loaded_block,
)
from lora_parity.models.tensors import Tensor, tensors_in
from lora_parity.results.findings import Diagnosis
from lora_parity.results.wording import coded_cause
from lora_parity_harness.model_files import model_config, token_count
from lora_parity_harness.module_places import ModulePlace, layer_of

HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


class Inspection(TypedDict):
    """What an adapter's files show. It can be stored as JSON, from which each place comes back as a list."""

    #: It is the content of adapter_config.json.
    config: dict[str, Any]
    #: These are the short names, such as q_proj, of the modules that have matrices.
    modules: list[str]
    #: These are the places in the model where an update acts on text.
    places: list[ModulePlace]
    #: Each is a `Diagnosis` as JSON.
    problems: list[dict[str, Any]]
    #: Each is a remark for the user on something that is no fault.
    notes: list[str]


def inspect(adapter: Path, model: Path | None, model_id: str | None) -> Inspection:
    """Returns what an adapter's files show, also against the model's files and its name on the hub if given."""
    files = AdapterFiles.read(adapter)
    problems = [
        *_alpha_problems(files.config),
        *_weight_problems(files, model),
        *_base_model_problems(files.config, model_id),
    ]
    keys = sorted(files.shapes, key=lambda key: key.text)
    places = dict.fromkeys(key.place for key in keys)
    return Inspection(
        config=files.config,
        modules=sorted({last_part(key.module) for key in keys if key.is_matrix}),
        places=[place for place in places if place],
        problems=[problem.to_json() for problem in problems],
        notes=list(_vocabulary_notes(files, model)),
    )


def _vocabulary_notes(files: AdapterFiles, model: Path | None) -> Iterator[str]:
    """Yields a note if the adapter's embeddings have another number of tokens than the model's."""
    model_tokens = model_config(str(model)).get("vocab_size") if model else None
    if not model_tokens:
        return
    adapter_tokens = token_count({key.text: shape for key, shape in files.shapes.items()})
    if adapter_tokens not in (None, model_tokens):
        yield (
            f"it has {adapter_tokens:,} tokens and the model {model_tokens:,}, so `hf` resizes the embeddings. "
            "Others may refuse it"
        )


def _alpha_problems(config: Config) -> Iterator[Diagnosis]:
    if config.get("lora_alpha") == 0 and not config.get("alpha_pattern"):
        yield coded_cause("alpha_zero")


def _base_model_problems(config: Config, model_id: str | None) -> Iterator[Diagnosis]:
    """Yields a problem if the adapter was trained on another model of the hub.

    A path says nothing about the model in it. Owners are not compared, since one may only mirror another's model.
    """
    trained_on = str(config.get("base_model_name_or_path"))
    if not model_id or not HUB_ID.fullmatch(trained_on):
        return
    if _without_owner(trained_on) != _without_owner(model_id):
        yield coded_cause("another_model", expected=trained_on, actual=model_id)


def _without_owner(hub_id: str) -> str:
    return hub_id.split("/")[-1].lower()


def _weight_problems(files: AdapterFiles, model: Path | None) -> Iterator[Diagnosis]:
    """Yields what is wrong with the weights file, its values, and how its tensors fit the model."""
    file_name = files.weights_file.name
    if files.weights_file_is_empty:
        yield coded_cause("adapter_empty", file=file_name)
        return
    if files.is_pickled:
        return
    try:
        tensors = files.tensors
    except ValueError as error:
        yield coded_cause("adapter_unreadable", file=file_name, message=str(error.__cause__))
        return
    if all(0 in tensor.shape for tensor in tensors.values()):
        yield coded_cause("adapter_empty", file=file_name)
        return
    yield from _value_problems(tensors)
    matrices = {key: tensor for key, tensor in tensors.items() if key.is_matrix}
    if files.is_lora and not matrices:
        yield coded_cause("foreign_keys", key=next(iter(tensors)).text)
    if model:
        yield from _problems_with_model(files.config, matrices, model)


def _value_problems(tensors: Mapping[AdapterKey, Tensor]) -> Iterator[Diagnosis]:
    """Yields a problem for values that are not finite, and for an adapter that is still as training starts it."""
    values = {key: tensor.degenerate_value() for key, tensor in tensors.items()}
    not_finite = [key for key, value in values.items() if value == "nan"]
    if not_finite:
        yield coded_cause("adapter_nan", count=len(not_finite), key=not_finite[0].text)
    started_at_zero = [key for key in tensors if _starts_at_zero(key)]
    if started_at_zero and all(values[key] == "0" for key in started_at_zero):
        yield coded_cause("adapter_zero")


def _starts_at_zero(key: AdapterKey) -> bool:
    """Says whether training starts this tensor at zero. That is B for a linear layer, and A for an embedding."""
    zero_matrix = "A" if key.is_embedding else "B"
    return key.is_matrix and key.matrix == zero_matrix


def _problems_with_model(config: Config, matrices: Mapping[AdapterKey, Tensor], model: Path) -> Iterator[Diagnosis]:
    """Yields the ways in which the matrices don't fit the model, if its weights can be read."""
    try:
        weights = tensors_in(safetensors_of(model))
    except ValueError:
        return
    if not weights:
        return
    is_vision_model = "vision_config" in model_config(str(model))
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
