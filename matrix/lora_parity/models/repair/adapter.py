"""Holds an adapter as what it means: for each module, a low-rank update with the scale that peft gives it."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, TypedDict

import numpy as np

from lora_parity.core.features import Config, has_scale
from lora_parity.models.adapter_files import SAFETENSORS_FILE, AdapterFiles, AdapterKey, matrix_part
from lora_parity.models.conversions import Inexact, PeftForm, in_peft_form
from lora_parity.models.names import PEFT_PREFIX
from lora_parity.models.repair.outline import ModelOutline
from lora_parity.models.tensors import AnyTensor, Array, Computed, Tensor, write_tensors
from lora_parity.spec.locations import ADAPTER_CONFIG
from lora_parity_harness.module_places import layer_of
from lora_parity_harness.shrinking import LAYERS, size_of

#: It matches the name of an update to fused experts. peft wraps their module once for each of its parameters.
FUSED_EXPERTS = re.compile(r"(?P<module>.+\.experts)(?:\.base_layer)*")


class _ChangeKind(TypedDict):
    """The one field that every change has."""

    kind: str


class RepairChange(_ChangeKind, total=False):
    """One thing that a repair did. Its `kind` settles which other fields it has."""

    #: For "keys", these are how many were renamed, and the first of them before and after.
    #: For "dequantised", `actual` is the trainer's format and `expected` the new dtype.
    #: For "gguf_model", `actual` is the file's type.
    count: int
    actual: str
    expected: str
    #: For "experts", it is the new layout.
    layout: Literal["each", "fused"]
    #: For "partners" and "zeros", these are the modules that were added. For "targets", they are all listed ones.
    modules: list[str]
    #: For "rslora", "alpha_pattern" and "rank_pattern", it is the rank that every module now has.
    rank: int
    #: For "config_keys", these are the keys that were dropped.
    keys: list[str]
    #: For "merge", it says whether lm_head got weights of its own.
    untied: bool
    #: For a setting of a server of GGUF files, it says whether no case could show that it is right.
    untried: bool


class Unrepairable(Exception):
    """An adapter can't be repaired. The message says why, as part of a sentence."""


@dataclass(frozen=True)
class LowRankUpdate:
    """An update to one weight, which is `scale` times B times A."""

    a: AnyTensor
    b: AnyTensor
    scale: float
    is_embedding: bool = False
    #: For fused experts, A has each one's rows in turn, and B has each one's first column, then their second.
    experts: int = 1

    @property
    def rank(self) -> int:
        """For fused experts, it is the rank of each."""
        return self.a.shape[0] // self.experts

    @property
    def sizes(self) -> tuple[int, int]:
        """These are the sizes of its output and its input."""
        return self.b.shape[0], self.a.shape[1]

    def product(self) -> Array:
        """Returns the update as one matrix, with its outputs first."""
        return (self.scale * self.b.read()) @ self.a.read()

    def with_rank(self, rank: int) -> "LowRankUpdate":
        """Returns the same update at a higher rank, filled up with zeros."""
        if rank == self.rank:
            return self
        outputs, inputs = self.sizes
        along_middle_axis = [(0, 0), (0, rank - self.rank), (0, 0)]

        def padded_a() -> Array:
            by_expert = self.a.read().reshape(self.experts, -1, inputs)
            return np.pad(by_expert, along_middle_axis).reshape(-1, inputs)

        def padded_b() -> Array:
            by_expert = self.b.read().reshape(outputs, -1, self.experts)
            return np.pad(by_expert, along_middle_axis).reshape(outputs, -1)

        a = Computed([self.experts * rank, inputs], padded_a, self.a.dtype)
        b = Computed([outputs, self.experts * rank], padded_b, self.b.dtype)
        return replace(self, a=a, b=b)

    def with_scale(self, scale: float) -> "LowRankUpdate":
        """Returns the same update at another scale. B makes up for it, in float32 so that nothing is rounded away."""
        if abs(self.scale - scale) <= 1e-9 * abs(scale):
            return self
        b = Computed(self.b.shape, lambda: self.b.read() * (self.scale / scale))
        return replace(self, b=b, scale=scale)


@dataclass(frozen=True)
class LoraAdapter:
    """An adapter on its way through a repair, with the changes that were made to it so far."""

    config: dict[str, Any]
    #: Each is under the start of its keys, which is spelled as the model needs it.
    updates: dict[str, LowRankUpdate]
    #: These are the tensors other than A and B, by their keys.
    other_tensors: dict[str, AnyTensor]
    changes: list[RepairChange] = field(default_factory=list)
    #: It says whether peft applies the keys as the original file has them.
    keys_worked: bool = True

    def with_updates(self, updates: dict[str, LowRankUpdate]) -> "LoraAdapter":
        """Returns a copy that has these updates instead."""
        return replace(self, updates=updates)

    def with_change(self, change: RepairChange) -> "LoraAdapter":
        """Returns a copy that lists one more change."""
        return replace(self, changes=[*self.changes, change])

    def with_config(self, **values: object) -> "LoraAdapter":
        """Returns a copy with these values set in its config."""
        return replace(self, config=self.config | values)

    def without_config(self, keys: Iterable[str]) -> "LoraAdapter":
        """Returns a copy whose config lacks these keys."""
        dropped = set(keys)
        return replace(self, config={key: value for key, value in self.config.items() if key not in dropped})

    def write(self, folder: Path) -> None:
        """Writes the config and the weights into a folder that exists."""
        tensors = dict(self.other_tensors)
        for name, update in self.updates.items():
            tensors[name + matrix_part("A", is_embedding=update.is_embedding)] = update.a
            tensors[name + matrix_part("B", is_embedding=update.is_embedding)] = update.b
        (folder / ADAPTER_CONFIG).write_text(json.dumps(self.config, indent=2) + "\n", "utf-8")
        write_tensors(folder / SAFETENSORS_FILE, tensors)


def read_adapter(folder: Path, model: ModelOutline) -> LoraAdapter:
    """Returns the adapter in the folder, with its keys spelled as the model needs them. Raises Unrepairable."""
    files = AdapterFiles.read(folder)
    form = _repairable_form(files, model)
    tensors = form.tensors
    right_keys = {key: _right_key(key, model) for key in tensors}
    if len(set(right_keys.values())) < len(right_keys):
        raise Unrepairable("it has two tensors for one module, under keys that begin differently")

    matrices: dict[str, dict[str, Tensor]] = defaultdict(dict)
    other_tensors: dict[str, AnyTensor] = {}
    for key, right_key in right_keys.items():
        if right_key.matrix and right_key.is_matrix_as_peft_saves_it:
            matrices[right_key.prefix + right_key.module][right_key.matrix] = tensors[key]
        else:
            other_tensors[right_key.text] = tensors[key]
    if not matrices:
        raise Unrepairable("none of its keys is one that peft saves for LoRA")
    updates = {name: _read_update(form.config, name, pair, model) for name, pair in matrices.items()}
    if form.conversion:
        config = form.config | _exact_targets(updates, model)
        return LoraAdapter(config, updates, other_tensors, [RepairChange(kind=form.conversion)], keys_worked=False)

    renamed = [(key.text, right_key.text) for key, right_key in right_keys.items() if key != right_key]
    changes = [RepairChange(kind="safetensors")] if files.is_pickled else []
    if not renamed:
        return LoraAdapter(files.config, updates, other_tensors, changes)
    # An adapter that was trained on a vision model's text-only class works in peft, with that class.
    is_for_text_class = all(old == new.replace("language_model.", "") for old, new in renamed)
    first_old, first_new = renamed[0]
    changes.append(RepairChange(kind="keys", count=len(renamed), actual=first_old, expected=first_new))
    return LoraAdapter(files.config, updates, other_tensors, changes, keys_worked=is_for_text_class)


def _repairable_form(files: AdapterFiles, model: ModelOutline) -> PeftForm:
    """Returns the adapter as peft has it. Raises Unrepairable unless it is LoRA, can be read, and has a known scale."""
    if not files.is_lora:
        raise Unrepairable(f"this tool repairs only LoRA adapters, and its peft_type is {files.config['peft_type']}")
    try:
        form = in_peft_form(files, model.modules.config, [module.name for module in model.modules.linear])
    except Inexact as error:
        raise Unrepairable(f"it is not in peft's layout, and has no exact conversion: {error}") from error
    except ValueError as error:
        raise Unrepairable(str(error)) from error
    if not has_scale(form.config):
        raise Unrepairable("its `r` or `lora_alpha` is not a positive number, and only its trainer knows the right one")
    return form


def _exact_targets(updates: Mapping[str, LowRankUpdate], model: ModelOutline) -> dict[str, Any]:
    """Returns the keys of a config by which peft gives LoRA to just the modules that have these updates."""
    modules = sorted(name.removeprefix(PEFT_PREFIX) for name in updates)
    targets: dict[str, Any] = {"target_modules": modules}
    layers = {layer_of(module) for module in modules}
    if None not in layers and len(layers) < size_of(model.modules.config, LAYERS):
        targets["layers_to_transform"] = sorted(layer for layer in layers if layer is not None)
    return targets


def _right_key(key: AdapterKey, model: ModelOutline) -> AdapterKey:
    """Returns the key as peft and the engines need it. One that names no module stays as it is."""
    saved_key = key.without_adapter_name()
    if not saved_key.part:
        return key
    return AdapterKey.parse(model.right_name(saved_key.module) + saved_key.part)


def fused_parameter(config: Config, name: str) -> str:
    """Returns which parameter of fused experts an update is for. gate_up_proj comes first, so it is wrapped deeper."""
    targets_down_proj = "down_proj" in str(config.get("target_parameters"))
    if targets_down_proj and not name.endswith(".base_layer"):
        return "down_proj"
    return "gate_up_proj"


def _read_update(config: Config, name: str, pair: Mapping[str, Tensor], model: ModelOutline) -> LowRankUpdate:
    """Returns the update that a module's matrices stand for, given under "A" and "B". Raises Unrepairable."""
    are_float_matrices = all(len(matrix.shape) == 2 and matrix.is_float for matrix in pair.values())
    if len(pair) < 2 or not are_float_matrices:
        raise Unrepairable(f"it doesn't have the two matrices of a linear layer for {name}")
    a = pair["A"]
    b = pair["B"]
    # The config's patterns were written for the names that the adapter was trained with.
    original_key = AdapterKey.parse(a.key)
    trained_name = original_key.module
    experts = 1
    if fused := FUSED_EXPERTS.fullmatch(trained_name):
        stack = model.experts(name)
        if not stack:
            raise Unrepairable(f"this tool finds no unquantised experts in the model for {name}")
        trained_name = f"{fused['module']}.{fused_parameter(config, name)}"
        experts = stack.count
    rank = _value_from_pattern(config, "rank_pattern", trained_name, default=config["r"])
    if not 0 < rank * experts == a.shape[0] == b.shape[1]:
        raise Unrepairable(f"its config gives {name} rank {rank:g}, but its matrices are {a.shape} and {b.shape}")
    alpha = _value_from_pattern(config, "alpha_pattern", trained_name, default=config["lora_alpha"])
    scale = alpha / (rank**0.5 if config.get("use_rslora") else rank)
    return LowRankUpdate(a, b, scale, original_key.is_embedding, experts)


def _value_from_pattern(config: Config, config_key: str, module: str, default: float) -> float:
    """Returns the value of the first pattern under `config_key` that fits the end of the module's name."""
    patterns = config.get(config_key) or {}
    try:
        for pattern, value in patterns.items():
            if re.match(rf"(.*\.)?({pattern})$", module):
                return float(value)
    except (re.error, AttributeError, TypeError, ValueError) as error:
        raise Unrepairable(f"its {config_key} is not a mapping from patterns to numbers") from error
    return float(default)
