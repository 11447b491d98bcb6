"""Turns what the user says an adapter was trained on into the keys of a spec's reference."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any

from lora_parity.core.engines import engine_type
from lora_parity.core.errors import InputError, unknown
from lora_parity.spec.load import LoadedEntry, Spec
from lora_parity.spec.schema import SettingsSection
from lora_parity_harness.model_files import BITSANDBYTES, BITSANDBYTES_KEYS

#: In these formats only the weights are quantised. int8 rounds the activations too.
FOUR_BIT_FORMATS = ("nf4", "fp4")
#: After a format's name, this says that it was used without double quantisation.
_SINGLE = "-single"
_VALUES = ("nf4", "fp4", "int8", f"nf4{_SINGLE}", f"fp4{_SINGLE}")


@dataclass(frozen=True)
class TrainedOn:
    """How bitsandbytes quantised the model as the trainer loaded it."""

    #: It is `nf4`, `fp4` or `int8`.
    format: str
    double_quantisation: bool = True

    @classmethod
    def parse(cls, text: str) -> TrainedOn:
        """Takes apart a value of --trained-on, or raises InputError."""
        value = text.strip().lower()
        if value not in _VALUES:
            raise InputError(f"--trained-on: {unknown('quantisation', text, _VALUES)}")
        return cls(value.removesuffix(_SINGLE), double_quantisation=not value.endswith(_SINGLE))

    @property
    def options(self) -> dict[str, Any]:
        """These are the options that the reference needs beside its setting."""
        return {} if self.double_quantisation else {"bnb_4bit_use_double_quant": False}

    def applied_to(self, spec: Spec) -> Spec:
        """Returns the spec with a reference that is quantised in this way, or raises InputError."""
        if spec.reference is None:
            return spec
        entry = spec.reference.entry
        settings = entry.settings or SettingsSection()
        if not engine_type(entry.engine[0]).training_library:
            raise spec.document.error(("reference",), "--trained-on needs a reference that runs peft.")
        if settings.quantization:
            cause = "the reference names its quantisation already, so leave out --trained-on."
            raise spec.document.error(("reference", "settings", "quantization"), cause)
        (engine,) = entry.engine
        options = entry.options.get(engine, {}) | {name: [value] for name, value in self.options.items()}
        keys = {"settings": settings.model_copy(update={"quantization": [self.format]}), "options": {engine: options}}
        reference = dataclasses.replace(spec.reference, entry=entry.model_copy(update=keys))
        return dataclasses.replace(spec, reference=reference)


def asks_for_bitsandbytes(spec: Spec) -> bool:
    """Returns whether the spec's reference is a training library whose setting has bitsandbytes hold the model."""
    entry = spec.reference.entry if spec.reference else None
    if entry is None or entry.settings is None or not engine_type(entry.engine[0]).training_library:
        return False
    return any(method in BITSANDBYTES for method in entry.settings.quantization)


def is_bitsandbytes_option(name: str) -> bool:
    """Returns whether an option of that name is a key of bitsandbytes' config."""
    return name.startswith(BITSANDBYTES_KEYS)


def without_bitsandbytes(loaded_entry: LoadedEntry) -> LoadedEntry:
    """Returns the entry without the setting and the options by which bitsandbytes would quantise its model."""
    entry = loaded_entry.entry
    settings = entry.settings
    if settings:
        others = [method for method in settings.quantization if method not in BITSANDBYTES]
        settings = settings.model_copy(update={"quantization": others})
    options = {}
    for engine, values in entry.options.items():
        options[engine] = {name: value for name, value in values.items() if not is_bitsandbytes_option(name)}
    return dataclasses.replace(loaded_entry, entry=entry.model_copy(update={"settings": settings, "options": options}))
