"""Tells whether an adapter is given the model that its config says it was trained on."""

import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from lora_parity.core.features import Config
from lora_parity.models.file_lists import safetensors_of
from lora_parity.models.names import place_in_model
from lora_parity.models.tensors import Tensor, look_alike, tensors_in
from lora_parity.results.findings import Diagnosis
from lora_parity.results.wording import coded_cause
from lora_parity.spec.locations import Location
from lora_parity_harness.model_files import model_config

HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
#: Publishers mark a quantised model by such a part of its name.
QUANTISED_NAME = re.compile(r"(?i)[-_.](bnb|[2-8]-?bit|nf4|awq|gptq|int[48]|fp8|nvfp4|w[48]a(8|16))(?![a-z0-9])")
#: A mirror may add these to a model's name, or leave them out.
_MIRRORS_WORDS = re.compile(r"^meta-|-(bf16|mlx)(?=-|$)")
#: A path such as models/base reads like an id on the hub. One that starts with such a folder is taken for a path.
_FOLDER_NAME = re.compile(
    r"(?i)(\w+[-_])?(models?|checkpoints?|ckpts?|outputs?|out|pretrained|data|weights|saves|runs|cache|base|llms?|hf)/.*"
)
#: The hub's client keeps a model in such a folder.
_HUB_CACHE = re.compile(r"(.*/)?models--(?P<owner>[^/]+?)--(?P<name>[^/]+)/snapshots/\w+/?")
#: Of two models, at most about this many tensors are compared, and of each matrix so many rows.
MOST_TENSORS = 500
ROWS = 4


@dataclass(frozen=True)
class GivenModel:
    """The model that an adapter is to be used with, as far as it is known."""

    #: It is its path or its hub id, as the user wrote it.
    name: str
    hub_id: str | None = None
    #: It is None unless its weights are on this machine.
    folder: Path | None = None
    #: It is None if it is not known.
    config: Config | None = None

    @classmethod
    def at(cls, location: Location, folder: Path | None, config: Config | None) -> "GivenModel":
        """Returns the model at a location. `folder` holds its weights, if they are on this machine."""
        hub_id = None if location.folder else location.text.partition("@")[0]
        return cls(location.text, hub_id, folder, config)

    def weights(self) -> dict[str, Tensor]:
        """Returns its tensors. There are none unless they are at hand in safetensors files that can be read."""
        return weights_in(self.folder)


@dataclass(frozen=True)
class BaseComparison:
    """Whether the given model is the trainer's."""

    #: It is false if nothing shows that either way.
    compared: bool
    problem: Diagnosis | None = None


def weights_in(model: Path | None) -> dict[str, Tensor]:
    """Returns the tensors in a model's folder. There are none if its safetensors files are missing or damaged."""
    try:
        return tensors_in(safetensors_of(model)) if model else {}
    except ValueError:
        return {}


def named_base(config: Config) -> str | None:
    """Returns the base model that peft's or MLX's config names."""
    named = config.get("base_model_name_or_path", config.get("model"))
    return named if isinstance(named, str) and named else None


def folders_named(path: str | None, adapter: Path | None) -> list[Path]:
    """Returns the folders that a path in an adapter's config may mean.

    A relative path was the trainer's, who may have stood where the adapter is or above it.
    """
    if path is None:
        return []
    starts = [Path.cwd(), adapter, adapter.parent] if adapter else [Path.cwd()]
    return [start / path for start in starts if os.path.isfile(start / path / "config.json")]


def compare_base(config: Config, adapter: Path | None, model: GivenModel) -> BaseComparison:
    """Compares the model with the one in the adapter's config: by their files if both are here, or else by name."""
    named = named_base(config)
    if named is None:
        return BaseComparison(compared=False)
    comparisons = [_compare_files(folder, model) for folder in folders_named(named, adapter)]
    if comparisons:
        # Any of the folders may be the one that was meant.
        return min(comparisons, key=lambda comparison: comparison.problem is not None)
    named_id = _hub_id_in(named)
    given_id = model.hub_id or (_id_in_hub_cache(str(model.folder)) if model.folder else None)
    if named_id and given_id and _plain_name(named_id) == _plain_name(given_id):
        return BaseComparison(compared=True)
    expected = named_id or _short(named)
    actual = given_id or _short(model.name)
    if QUANTISED_NAME.search(Path(expected).name) and _is_unquantised(model):
        return BaseComparison(True, coded_cause("quantised_base", expected=expected, actual=actual))
    if named_id and given_id:
        return BaseComparison(True, coded_cause("another_model", expected=expected, actual=actual))
    return BaseComparison(compared=False)


def _hub_id_in(named: str) -> str | None:
    """Returns the model of the hub that a config names, or None if it names a path that says nothing of the model."""
    if HUB_ID.fullmatch(named) and not _FOLDER_NAME.fullmatch(named):
        return named
    return _id_in_hub_cache(named)


def _id_in_hub_cache(path: str) -> str | None:
    match = _HUB_CACHE.fullmatch(path)
    return f"{match['owner']}/{match['name']}" if match else None


def _is_unquantised(model: GivenModel) -> bool:
    """Says whether the model is known not to be quantised: by its config, or without that by its id on the hub."""
    if model.config:
        return not _quantisation(model.config)
    return model.hub_id is not None and not QUANTISED_NAME.search(model.hub_id)


def _plain_name(hub_id: str) -> str:
    """Returns a model's name without its owner, since one may only mirror another's model."""
    return _MIRRORS_WORDS.sub("", hub_id.split("/")[-1].lower())


def _short(path: str) -> str:
    """Returns the last two parts of a path. Results are shared, and the rest may be private."""
    return "/".join(Path(path).parts[-2:]).lstrip("/") or path


def _quantisation(config: Config) -> object:
    """Returns the name of the method by which a model is quantised, or None if it isn't."""
    settings = config.get("quantization_config") or config.get("quantization")
    if not settings:
        return None
    return settings.get("quant_method", "unnamed") if isinstance(settings, dict) else "unnamed"


def _compare_files(trained_on: Path, model: GivenModel) -> BaseComparison:
    if model.folder and trained_on.samefile(model.folder):
        return BaseComparison(compared=True)
    expected = _short(str(trained_on))
    actual = _short(model.name)
    method = _quantisation(model_config(str(trained_on)))
    other_weights = BaseComparison(True, coded_cause("other_weights", expected=expected, actual=actual))
    if model.config and method != _quantisation(model.config):
        if _quantisation(model.config):
            return other_weights
        if model.folder and has_other_plain_weights(trained_on, model.folder):
            return other_weights
        return BaseComparison(True, coded_cause("quantised_base", expected=expected, actual=actual))
    trained_weights = _by_place(weights_in(trained_on))
    given_weights = _by_place(model.weights())
    places = sorted(trained_weights.keys() & given_weights.keys())
    if not places:
        return BaseComparison(compared=False)
    for place in places[:: math.ceil(len(places) / MOST_TENSORS)]:
        # Tokens that were added leave the first rows as they are.
        if not look_alike(trained_weights[place], given_weights[place], rows=ROWS):
            return other_weights
    return BaseComparison(compared=True)


def has_other_plain_weights(quantised: Path, model: Path) -> bool:
    """Returns whether the norms, which no quantisation changes, show that the first was not made from the second."""
    quantised_weights = _by_place(weights_in(quantised))
    given_weights = _by_place(weights_in(model))
    for place in quantised_weights.keys() & given_weights.keys():
        if "norm" in place and not look_alike(quantised_weights[place], given_weights[place]):
            return True
    return False


def _by_place(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Returns the tensors that NumPy can read, which those in 8-bit floats are not, by their places in the model."""
    return {place_in_model(key): tensor for key, tensor in weights.items() if tensor.is_float or tensor.dtype[0] != "F"}
