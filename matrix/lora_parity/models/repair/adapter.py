"""An adapter as what it means: for each module, a low-rank update with the scale that peft gives it."""

import json
import re
from collections import defaultdict
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from lora_parity.core.features import Config, has_scale
from lora_parity.models.names import PEFT_PREFIX
from lora_parity.models.repair.outline import ModelOutline
from lora_parity.models.tensors import AnyTensor, Array, Computed, Tensor, tensors_in, write_tensors
from lora_parity.spec.document import read_text
from lora_parity.spec.locations import ADAPTER_CONFIG, ADAPTER_WEIGHTS

#: A key's module, and the rest.
KEY = re.compile(r"(?:base_model\.model\.)?(.+?)(\.lora_.*|\.token_adapter\..*|(?:\.base_layer)?\.[^.]+)")
MATRIX = re.compile(r"(.+)\.lora_(?:embedding_([AB])|([AB])\.weight)")
#: peft wraps the experts' module once for each of its parameters.
FUSED = re.compile(r"(.+\.experts)((?:\.base_layer)*)")
#: A state dict has the adapter's name in its keys.
ADAPTER_NAME = re.compile(r"(\.lora_\w+)\.default\b|\.modules_to_save\.default")

#: What a rewrite did: its `kind`, and the figures that go with that.
ChangeFields = dict[str, Any]


class Unrepairable(Exception):
    """Its message says why, as part of a sentence."""


@dataclass(frozen=True)
class LowRankUpdate:
    """`scale` times B times A."""

    a: AnyTensor
    b: AnyTensor
    scale: float
    embedding: bool = False
    #: For fused experts: A has each one's rows in turn, and B has each one's first column, then their second.
    experts: int = 1

    @property
    def rank(self) -> int:
        return self.a.shape[0] // self.experts

    @property
    def sizes(self) -> tuple[int, int]:
        """Of its output and its input."""
        return self.b.shape[0], self.a.shape[1]

    def product(self) -> Array:
        return (self.scale * self.b.read()) @ self.a.read()

    def with_rank(self, rank: int) -> "LowRankUpdate":
        """Filled up with zeros."""
        if rank == self.rank:
            return self
        (outputs, inputs), count, more = self.sizes, self.experts, [(0, 0), (0, rank - self.rank), (0, 0)]
        a = Computed(
            [count * rank, inputs],
            lambda: np.pad(self.a.read().reshape(count, -1, inputs), more).reshape(-1, inputs),
            self.a.dtype,
        )
        b = Computed(
            [outputs, count * rank],
            lambda: np.pad(self.b.read().reshape(outputs, -1, count), more).reshape(outputs, -1),
            self.b.dtype,
        )
        return replace(self, a=a, b=b)

    def with_scale(self, scale: float) -> "LowRankUpdate":
        """B makes up for it, in float32, so that nothing is rounded away."""
        if abs(self.scale - scale) <= 1e-9 * abs(scale):
            return self
        return replace(self, b=Computed(self.b.shape, lambda: self.b.read() * (self.scale / scale)), scale=scale)


@dataclass(frozen=True)
class LoraAdapter:
    config: dict[str, Any]
    #: By their keys' start, which is the one that the model needs.
    updates: dict[str, LowRankUpdate]
    others: dict[str, AnyTensor]
    changes: list[ChangeFields] = field(default_factory=list)
    #: Whether peft applies the keys as the file has them.
    keys_worked: bool = True

    def changed(self, kind: str, **figures: Any) -> "LoraAdapter":
        return replace(self, changes=[*self.changes, {"kind": kind, **figures}])

    def configured(self, *without: str, **values: Any) -> "LoraAdapter":
        return replace(self, config={key: own for key, own in self.config.items() if key not in without} | values)

    def write(self, folder: Path) -> None:
        tensors = dict(self.others)
        for name, update in self.updates.items():
            key = f"{name}.lora_embedding_{{}}" if update.embedding else f"{name}.lora_{{}}.weight"
            tensors |= {key.replace("{}", "A"): update.a, key.replace("{}", "B"): update.b}
        (folder / ADAPTER_CONFIG).write_text(json.dumps(self.config, indent=2) + "\n", "utf-8")
        write_tensors(folder / ADAPTER_WEIGHTS[0], tensors)


def read_adapter(folder: Path, model: ModelOutline) -> LoraAdapter:
    """With its keys mended. Raises Unrepairable."""
    config, tensors = _files(folder)
    matrices: dict[str, dict[str, Tensor]] = defaultdict(dict)
    others: dict[str, AnyTensor] = {}
    rights = {key: _right_key(key, model) for key in tensors}
    if len(set(rights.values())) < len(rights):
        raise Unrepairable("it has two tensors for one module, under keys that begin differently")
    for key, right in rights.items():
        if found := MATRIX.fullmatch(right):
            matrices[found[1]][found[2] or found[3]] = tensors[key]
        else:
            others[right] = tensors[key]
    if not matrices:
        raise Unrepairable("none of its keys is one that peft saves for LoRA")
    updates = {name: _update(config, name, pair, model) for name, pair in matrices.items()}
    adapter = LoraAdapter(config, updates, others)
    if not (wrong := [(key, right) for key, right in rights.items() if key != right]):
        return adapter
    text_class = all(key == right.replace("language_model.", "") for key, right in wrong)
    adapter = replace(adapter, keys_worked=text_class)
    return adapter.changed("keys", count=len(wrong), actual=wrong[0][0], expected=wrong[0][1])


def _files(folder: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    config = json.loads(read_text(folder / ADAPTER_CONFIG), parse_constant=str)
    if str(config.get("peft_type", "LORA")).upper() != "LORA":
        raise Unrepairable(f"this tool repairs only LoRA adapters, and its peft_type is {config['peft_type']}")
    if not (folder / ADAPTER_WEIGHTS[0]).is_file():
        raise Unrepairable(f"this tool doesn't open {ADAPTER_WEIGHTS[1]}, which is a pickle. Save it as safetensors")
    if not has_scale(config):
        raise Unrepairable("its `r` or `lora_alpha` is not a positive number, and only its trainer knows the right one")
    try:
        return config, tensors_in([folder / ADAPTER_WEIGHTS[0]])
    except ValueError as error:
        raise Unrepairable(str(error)) from error


def _right_key(key: str, model: ModelOutline) -> str:
    found = KEY.fullmatch(ADAPTER_NAME.sub(r"\1", key))
    return model.right_name(found[1]) + found[2] if found else key


def parameter_of(config: Config, name: str) -> str:
    """For fused experts, the one that an update is for. gate_up_proj comes first, and so is wrapped deeper."""
    targets = str(config.get("target_parameters"))
    return "gate_up_proj" if name.endswith(".base_layer") or "down_proj" not in targets else "down_proj"


def _from_pattern(config: Config, key: str, module: str, default: float) -> float:
    """The first pattern that fits the end of the name counts."""
    try:
        fitting = (own for text, own in (config.get(key) or {}).items() if re.match(rf"(.*\.)?({text})$", module))
        return float(next(fitting, default))
    except (re.error, AttributeError, TypeError, ValueError) as error:
        raise Unrepairable(f"its {key} is not a mapping from patterns to numbers") from error


def _update(config: Config, name: str, pair: dict[str, Tensor], model: ModelOutline) -> LowRankUpdate:
    if len(pair) < 2 or not all(len(matrix.shape) == 2 and matrix.plain for matrix in pair.values()):
        raise Unrepairable(f"it doesn't have the two matrices of a linear layer for {name}")
    a, b, count = pair["A"], pair["B"], 1
    # Patterns were written for the names that it was trained with.
    module = a.key.partition(".lora_")[0].removeprefix(PEFT_PREFIX)
    if fused := FUSED.fullmatch(module):
        if not (stack := model.experts(name)):
            raise Unrepairable(f"this tool finds no unquantised experts in the model for {name}")
        module, count = f"{fused[1]}.{parameter_of(config, name)}", stack.count
    rank = _from_pattern(config, "rank_pattern", module, config["r"])
    if not 0 < rank * count == a.shape[0] == b.shape[1]:
        raise Unrepairable(f"its config gives {name} rank {rank:g}, but its matrices are {a.shape} and {b.shape}")
    alpha = _from_pattern(config, "alpha_pattern", module, config["lora_alpha"])
    scale = alpha / (rank**0.5 if config.get("use_rslora") else rank)
    return LowRankUpdate(a, b, scale, ".lora_embedding_" in a.key, count)
