"""Looks for faults in an adapter's config and weights, before any engine loads them."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypedDict

from lora_parity.core.features import Config
from lora_parity.models.adapter_files import MLX_FILE, SAFETENSORS_FILE, AdapterFiles, AdapterKey
from lora_parity.models.base_models import weights_in
from lora_parity.models.completeness import linear_modules, missing_parts, shard_problems
from lora_parity.models.conversions import CONVERSIONS, Inexact, PeftForm, in_peft_form, layout_of
from lora_parity.models.image_modules import image_modules
from lora_parity.models.inert_pickle import Unsupported
from lora_parity.models.looks import Look
from lora_parity.models.model_fit import problems_with_model
from lora_parity.models.names import (
    last_part,
)
from lora_parity.models.processors import takes_images
from lora_parity.models.tensors import Tensor
from lora_parity.results.findings import Diagnosis
from lora_parity.results.wording import coded_cause
from lora_parity.spec.layouts import TrainerLayout
from lora_parity_harness.model_files import model_config, token_count
from lora_parity_harness.module_places import ModulePlace


class Inspection(TypedDict):
    """What an adapter's files show. It can be stored as JSON, from which each place comes back as a list."""

    #: It is the content of adapter_config.json.
    config: dict[str, Any]
    #: These are the short names, such as q_proj, of the modules that have matrices.
    modules: list[str]
    #: These are the places in the model where an update acts on text.
    places: list[ModulePlace]
    #: These are the modules with trained weights in the tower and in the projector, by the name of the part.
    image_modules: dict[str, list[str]]
    #: Each is a `Diagnosis` as JSON.
    problems: list[dict[str, Any]]
    #: Each is a remark for the user on something that is no fault.
    notes: list[str]
    #: These are as in a `Look`.
    looked_at: list[str]
    not_looked_at: list[str]
    doubts: list[str]


def inspect(adapter: Path, model: Path | None, config_of_model: Config | None = None) -> Inspection:
    """Returns what an adapter's own files show, also against the model's folder, or else against its config alone."""
    files = AdapterFiles.read(adapter)
    if model:
        config_of_model = model_config(str(model))
    config_of_model = config_of_model or {}
    look = Look(problems=list(_alpha_problems(files.config)), looked_at=["its config"])
    _look_at_weights(look, files, weights_in(model), config_of_model)
    keys = sorted(files.shapes, key=lambda key: key.text)
    places = dict.fromkeys(key.place for key in keys)
    return Inspection(
        config=files.config,
        modules=sorted({last_part(key.module) for key in keys if key.is_matrix}),
        places=[place for place in places if place],
        image_modules=image_modules(files) if takes_images(config_of_model) else {},
        problems=[problem.to_json() for problem in look.problems],
        notes=list(_vocabulary_notes(files, config_of_model)),
        looked_at=look.looked_at,
        not_looked_at=look.not_looked_at,
        doubts=look.doubts,
    )


def _vocabulary_notes(files: AdapterFiles, model: Config) -> Iterator[str]:
    """Yields a note if the adapter's embeddings have another number of tokens than the model's."""
    model_tokens = model.get("vocab_size")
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


def _look_at_weights(look: Look, files: AdapterFiles, weights: Mapping[str, Tensor], model: Config) -> None:
    """Adds what is wrong with the weights file, its values, and how its tensors fit the config and the model."""
    if not _can_be_read(look, files):
        look.not_looked_at.append("its tensors")
        return
    look.looked_at.append(f"the names, shapes and values of the tensors in {files.weights_file.name}")
    not_gathered = list(shard_problems(files.tensors))
    look.problems += not_gathered
    form = _in_peft_form(look, files, weights, model)
    look.problems += _value_problems(form.tensors if form else files.tensors)
    if not_gathered or form is None or not files.is_lora:
        look.not_looked_at.append("whether they are all there and fit the model")
        return
    matrices = {key: tensor for key, tensor in form.tensors.items() if key.is_matrix}
    if not matrices:
        look.problems.append(coded_cause("foreign_keys", key=next(iter(files.tensors)).text))
        return
    if weights:
        look.looked_at.append("whether they are all there and fit the model")
        look.problems += problems_with_model(form.config, matrices, weights, model)
    else:
        look.not_looked_at.append("whether they fit the model, whose weights are not here as safetensors")
    look.problems += missing_parts(form.config, form.tensors, weights, model)


def _can_be_read(look: Look, files: AdapterFiles) -> bool:
    """Says whether the weights file holds any values that can be read. If not, it adds the reason."""
    file_name = files.weights_file.name
    try:
        is_empty = files.weights_file_is_empty or all(0 in tensor.shape for tensor in files.tensors.values())
    except ValueError as error:
        reason = error.__cause__
        if isinstance(reason, Unsupported):
            look.doubts.append(f"Nothing is known of the weights in {file_name}: {reason}.")
        else:
            look.problems.append(coded_cause("adapter_unreadable", file=file_name, message=str(reason)))
        return False
    if is_empty:
        look.problems.append(coded_cause("adapter_empty", file=file_name))
    return not is_empty


def _in_peft_form(look: Look, files: AdapterFiles, weights: Mapping[str, Tensor], model: Config) -> PeftForm | None:
    """Returns the adapter as peft would have it, if that is known. Another trainer's layout is added as a problem."""
    layout = layout_of(files)
    try:
        form = in_peft_form(files, model, linear_modules(weights))
    except Inexact as error:
        assert layout
        look.problems.append(_layout_problem(layout, error))
        return None
    if form.conversion:
        look.problems.append(coded_cause(f"{form.conversion}_layout"))
    elif files.weights_file.name == MLX_FILE:
        look.problems.append(coded_cause("weights_name", actual=MLX_FILE, expected=SAFETENSORS_FILE))
    return form


def _layout_problem(layout: TrainerLayout, error: Inexact) -> Diagnosis:
    if layout in CONVERSIONS.values():
        return coded_cause("inexact_layout", layout=layout.description, message=str(error))
    return coded_cause("other_layout", layout=layout.description, conversion=layout.advice)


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
