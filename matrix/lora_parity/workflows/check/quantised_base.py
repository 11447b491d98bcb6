"""Finds out whether the adapter that `check` is given was trained on a quantised model, and on which."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from lora_parity.core.errors import HubError, InputError
from lora_parity.models.base_models import QUANTISED_NAME
from lora_parity.models.fetch import Sources
from lora_parity.spec.locations import Location
from lora_parity.spec.quantised import TrainedOn
from lora_parity.spec.serving.command import ServerCommand
from lora_parity.spec.serving.deployment import is_same_place, model_of
from lora_parity.workflows.check.adapter import GivenAdapter, as_in_spec
from lora_parity.workflows.check.options import CheckOptions
from lora_parity_harness.model_files import bitsandbytes_format


@dataclass(frozen=True)
class QuantisedBase:
    """The trainer's quantised model, and the model that the server is taken to have."""

    trained_on: TrainedOn
    #: The spec's `model`.
    model: Location
    #: The checkpoint that the trainer loaded, if that is stored quantised.
    checkpoint: Location | None = None

    def reference(self, plain_reference: Mapping[str, Any]) -> dict[str, object]:
        """Returns the spec's reference, given the one that an unquantised trainer would get."""
        reference: dict[str, object] = {**plain_reference, "settings": {"quantization": self.trained_on.format}}
        if self.trained_on.options:
            reference["options"] = {plain_reference["engine"]: self.trained_on.options}
        if self.checkpoint and not is_same_place(self.checkpoint, self.model):
            reference["model"] = as_in_spec(self.checkpoint)
        return reference

    @property
    def note(self) -> str:
        """The sentences that tell the user what the reference is."""
        name = self.trained_on.format.upper()
        if self.checkpoint is None:
            how = "with" if self.trained_on.double_quantisation else "without"
            detail = "" if self.trained_on.format == "int8" else f", {how} double quantisation"
            return f"The reference has the model in {name}{detail}."
        text = f"The adapter was trained on {self.checkpoint.text}, which is in {name}, so the reference has that."
        if is_same_place(self.checkpoint, self.model):
            text += " If your server has the unquantised model, name that with --model."
        return text


def quantised_base(
    options: CheckOptions, adapter: GivenAdapter, model: Location, command: ServerCommand | None, sources: Sources
) -> QuantisedBase | None:
    """Returns what the adapter was trained on if that was quantised by bitsandbytes, or raises InputError.

    `model` is the one that the user gave, or else the one in the adapter's config.
    """
    if not options.subject.has_trained_weights:
        return None
    for checkpoint in (model, _named_base(adapter)):
        stored_format = bitsandbytes_format(_config_of(checkpoint, sources)) if checkpoint else None
        if checkpoint is None or stored_format is None:
            continue
        if options.trained_on:
            reason = f"{checkpoint.text} is stored in {stored_format.upper()}, and is taken as it is"
            raise InputError(f"--trained-on would have no effect, since {reason}.")
        served = None if options.model else _unquantised_model_of(command, sources)
        return QuantisedBase(TrainedOn(stored_format), served or model, checkpoint)

    if options.trained_on is None:
        return None
    if "quantization_config" in _config_of(model, sources):
        raise InputError(f"--trained-on: {model.text} is quantised already. Give the original with --model.")
    return QuantisedBase(options.trained_on, model)


def _named_base(adapter: GivenAdapter) -> Location | None:
    """Returns the model in the adapter's config, if it is on this machine or its name says that it is quantised."""
    try:
        named = adapter.base_model(None)
    except InputError:
        return None
    return named if named.folder or QUANTISED_NAME.search(named.text) else None


def _unquantised_model_of(command: ServerCommand | None, sources: Sources) -> Location | None:
    """Returns the model that a command serves adapters on, if it is known not to be quantised."""
    served = model_of(command, "--serve") if command and command.adapters else None
    config = _config_of(served, sources) if served else {}
    return served if config and "quantization_config" not in config else None


def _config_of(model: Location, sources: Sources) -> dict[str, Any]:
    """Returns a model's config, which is empty if the model can't be had."""
    try:
        return sources.get(model, "config").config()
    except (InputError, HubError):
        return {}
