"""The modules that text passes through, read from a checkpoint's headers and named as transformers loads them."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from lora_parity.models.file_lists import safetensors_of
from lora_parity.models.names import EMBEDDING_NAMES, last_part
from lora_parity.models.tensors import Tensor, tensors_in
from lora_parity_harness.model_files import model_config
from lora_parity_harness.module_places import EXPERT, NOT_FOR_TEXT, layer_of
from lora_parity_harness.shrinking import LAYERS, size_of

#: They choose among experts or weigh them, and adapters leave them alone.
ROUTERS = ("gate", "router", "shared_expert_gate")
#: The types of model whose linear layers are Conv1D, which stores its inputs first.
CONV1D = ("gpt2", "openai-gpt")
#: From a checkpoint's name to the loaded module's: in any model, and in a vision-language wrapper.
LOADED = {r"^(h|wte)\.": r"transformer.\1."}
LOADED_IN_WRAPPER = {
    r"^(language_model\.)?model\.(?!language_model)": "model.language_model.",
    r"^language_model\.lm_head": "lm_head",
}


@dataclass(frozen=True)
class Module:
    name: str
    weight: Tensor
    inputs_first: bool = False

    @property
    def sizes(self) -> tuple[int, int]:
        """Of its output and its input."""
        first, second = self.weight.shape
        return (second, first) if self.inputs_first else (first, second)


@dataclass(frozen=True)
class ExpertStack:
    """One layer's experts, as the one module that transformers 5 makes of them."""

    name: str
    count: int
    hidden: int
    inner: int
    #: One of their weights.
    weight: Tensor

    @property
    def module_sizes(self) -> list[tuple[int, int]]:
        """The outputs and inputs of one expert's gate, up and down projections."""
        return [(self.inner, self.hidden), (self.inner, self.hidden), (self.hidden, self.inner)]


class TextModules:
    def __init__(self, folder: Path, shapes: Mapping[str, list[int]] | None = None) -> None:
        """With `shapes`, the folder needs only a config, and no weight can be read."""
        self.config = config = model_config(str(folder))
        tensors = {key: Tensor(folder, key, shape, "F32") for key, shape in (shapes or {}).items()}
        renamings = LOADED | (LOADED_IN_WRAPPER if "vision_config" in config else {})
        self.weights: dict[str, Tensor] = {}
        for key, tensor in (tensors or tensors_in(safetensors_of(folder))).items():
            for stored, loaded in renamings.items():
                key = re.sub(stored, loaded, key)
            # Layers beyond the last predict further tokens, and are not loaded.
            loaded_layer = (layer_of(key) or 0) < (size_of(config, LAYERS) or float("inf"))
            if tensor.plain and loaded_layer and not NOT_FOR_TEXT.search(key):
                self.weights[key] = tensor

    def _in_layers(self, dimensions: int) -> list[Module]:
        inputs_first = self.config.get("model_type") in CONV1D
        return [
            Module(key.removesuffix(".weight"), tensor, inputs_first)
            for key, tensor in self.weights.items()
            if key.endswith(".weight") and len(tensor.shape) == dimensions and layer_of(key) is not None
        ]

    @cached_property
    def linear(self) -> list[Module]:
        """Those in the layers, but for the experts and their routers."""
        return [m for m in self._in_layers(2) if last_part(m.name) not in ROUTERS and not EXPERT.search(m.name)]

    @cached_property
    def each_expert(self) -> list[Module]:
        return [module for module in self._in_layers(2) if EXPERT.search(module.name)]

    @cached_property
    def projections(self) -> list[Module]:
        """The linear layers that can be named without also naming the experts."""
        taken = {last_part(module.name) for module in self.each_expert}
        taken |= {"gate_proj", "up_proj", "down_proj"} if self.expert_stacks else set()
        return [module for module in self.linear if last_part(module.name) not in taken]

    @cached_property
    def norms(self) -> list[Module]:
        return self._in_layers(1)

    @cached_property
    def embedding(self) -> Module | None:
        names = (key.removesuffix(".weight") for key in self.weights)
        found = next((name for name in names if last_part(name) in EMBEDDING_NAMES), None)
        return Module(found, self.weights[f"{found}.weight"], inputs_first=True) if found else None

    @cached_property
    def head(self) -> Module | None:
        """A tied one is not in the checkpoint."""
        weight = self.weights.get("lm_head.weight") or (self.embedding and self.embedding.weight)
        return Module("lm_head", weight) if weight else None

    @cached_property
    def expert_stacks(self) -> list[ExpertStack]:
        layers: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for key, tensor in self.weights.items():
            if ".experts." in key and "bias" not in key:
                layers[key.partition(".experts.")[0]][key] = tensor
        hidden, stacks = self.config.get("hidden_size", 1), []
        for name, tensors in layers.items():
            smallest = min(tensors.values(), key=lambda tensor: tensor.shape[-1] * tensor.shape[-2])
            numbers = {found[1] for found in map(EXPERT.search, tensors) if found}
            inner = smallest.shape[-1] * smallest.shape[-2] // hidden
            loaded = name.replace("block_sparse_moe", "mlp") + ".experts"
            stacks.append(ExpertStack(loaded, len(numbers) or smallest.shape[0], hidden, inner, smallest))
        return stacks
