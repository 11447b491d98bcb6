"""Lists the modules that text passes through, from a checkpoint's headers, and names them as transformers does."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from lora_parity.models.file_lists import safetensors_of
from lora_parity.models.names import EMBEDDING_NAMES, block_of_experts, last_part, with_loaded_block
from lora_parity.models.tensors import Tensor, tensors_in
from lora_parity_harness.model_files import model_config
from lora_parity_harness.module_places import EXPERT, NOT_FOR_TEXT, layer_of
from lora_parity_harness.shrinking import LAYERS, size_of

#: These modules choose among experts or weigh them, and adapters leave them alone.
ROUTERS = ("gate", "router", "shared_expert_gate")
#: In these types of model the linear layers are Conv1D, which stores its inputs first.
CONV1D_MODELS = ("gpt2", "openai-gpt")
#: These substitutions turn a checkpoint's name into the loaded module's, in any model.
RENAMINGS = {r"^(h|wte)\.": r"transformer.\1."}
#: These follow in a model that wraps a language model and a vision encoder.
VISION_MODEL_RENAMINGS = {
    r"^(language_model\.)?model\.(?!language_model)": "model.language_model.",
    r"^language_model\.lm_head": "lm_head",
}


@dataclass(frozen=True)
class Module:
    """One of a model's modules, under the name that it has once it is loaded."""

    name: str
    weight: Tensor
    #: It says whether the weight has a row for each input, as in an embedding or a Conv1D.
    inputs_first: bool = False

    @property
    def sizes(self) -> tuple[int, int]:
        """These are the sizes of its output and its input."""
        rows, columns = self.weight.shape
        return (columns, rows) if self.inputs_first else (rows, columns)


@dataclass(frozen=True)
class ExpertStack:
    """One layer's experts, as the one module that transformers 5 makes of them."""

    name: str
    count: int
    #: It is the size of an expert's input and output.
    hidden: int
    #: It is the size between an expert's up and down projections.
    inner: int
    #: It is one of their weights, which shows how large their values are.
    weight: Tensor

    @property
    def module_sizes(self) -> list[tuple[int, int]]:
        """These are the outputs and inputs of one expert's gate, up and down projections."""
        return [(self.inner, self.hidden), (self.inner, self.hidden), (self.hidden, self.inner)]

    @property
    def parameter_sizes(self) -> dict[str, tuple[int, int]]:
        """These are one expert's outputs and inputs in each of the module's two parameters."""
        return {"gate_up_proj": (2 * self.inner, self.hidden), "down_proj": (self.hidden, self.inner)}


def target_parameters(experts_module: str) -> list[str]:
    """Returns the `target_parameters` of an adapter on fused experts, given the name of any layer's experts."""
    block_and_module = ".".join(experts_module.split(".")[-2:])
    return [f"{block_and_module}.gate_up_proj", f"{block_and_module}.down_proj"]


class TextModules:
    """The unquantised modules of a model that text passes through."""

    def __init__(self, folder: Path, shapes: Mapping[str, list[int]] | None = None) -> None:
        """With the `shapes` of the model's tensors, the folder needs only a config, and no weight can be read."""
        self.config = model_config(str(folder))
        if shapes:
            tensors = {key: Tensor(folder, key, shape, "F32") for key, shape in shapes.items()}
        else:
            tensors = tensors_in(safetensors_of(folder))
        layer_count = size_of(self.config, LAYERS) or math.inf
        #: These are the tensors, under the keys that they have in the loaded model.
        self.weights: dict[str, Tensor] = {}
        for stored_key, tensor in tensors.items():
            key = self._loaded_key(stored_key)
            # Layers beyond the last predict further tokens, and are not loaded.
            is_loaded = (layer_of(key) or 0) < layer_count
            if tensor.is_float and is_loaded and not NOT_FOR_TEXT.search(key):
                self.weights[key] = tensor

    @property
    def is_vision_model(self) -> bool:
        """It says whether the language model is wrapped together with a vision encoder."""
        return "vision_config" in self.config

    @property
    def has_conv1d(self) -> bool:
        """It says whether the linear layers store their inputs first."""
        return self.config.get("model_type") in CONV1D_MODELS

    def _loaded_key(self, key: str) -> str:
        renamings = RENAMINGS | VISION_MODEL_RENAMINGS if self.is_vision_model else RENAMINGS
        for pattern, replacement in renamings.items():
            key = re.sub(pattern, replacement, key)
        return key

    def _in_layers(self, dimensions: int) -> list[Module]:
        """Returns the modules within the layers whose weight has this many dimensions."""
        modules = []
        for key, tensor in self.weights.items():
            if key.endswith(".weight") and len(tensor.shape) == dimensions and layer_of(key) is not None:
                modules.append(Module(key.removesuffix(".weight"), tensor, self.has_conv1d))
        return modules

    @cached_property
    def linear(self) -> list[Module]:
        """These are the linear modules within the layers, but for the experts and their routers."""
        outside_experts = [module for module in self._in_layers(2) if not EXPERT.search(module.name)]
        return [module for module in outside_experts if last_part(module.name) not in ROUTERS]

    @cached_property
    def expert_modules(self) -> list[Module]:
        """These are the linear modules of single experts. There are none if a layer's experts are stored as one."""
        return [module for module in self._in_layers(2) if EXPERT.search(module.name)]

    @cached_property
    def projections(self) -> list[Module]:
        """These are the linear modules that an adapter can name without also naming the experts."""
        expert_names = {last_part(module.name) for module in self.expert_modules}
        if self.expert_stacks:
            expert_names |= {"gate_proj", "up_proj", "down_proj"}
        return [module for module in self.linear if last_part(module.name) not in expert_names]

    @cached_property
    def norms(self) -> list[Module]:
        """These are the norms within the layers."""
        return self._in_layers(1)

    @cached_property
    def embedding(self) -> Module | None:
        """It is the module that embeds tokens, or None if it has no known name."""
        for key in self.weights:
            name = key.removesuffix(".weight")
            if last_part(name) in EMBEDDING_NAMES:
                return Module(name, self.weights[f"{name}.weight"], inputs_first=True)
        return None

    @cached_property
    def head(self) -> Module | None:
        """It is lm_head. A tied one is not in the checkpoint, and has the embedding's weight."""
        if "lm_head.weight" in self.weights:
            return Module("lm_head", self.weights["lm_head.weight"])
        if self.embedding:
            return Module("lm_head", self.embedding.weight)
        return None

    @cached_property
    def expert_stacks(self) -> list[ExpertStack]:
        """These are the experts of each layer that has some, however the checkpoint stores them."""
        weights_by_block: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for key, tensor in self.weights.items():
            if ".experts." in key and "bias" not in key:
                weights_by_block[block_of_experts(key)][key] = tensor
        return [self._expert_stack(block, weights) for block, weights in weights_by_block.items()]

    def _expert_stack(self, block: str, weights: Mapping[str, Tensor]) -> ExpertStack:
        hidden = self.config.get("hidden_size", 1)
        # The smallest weight holds one projection, where another may hold both gate and up.
        smallest = min(weights.values(), key=_values_per_expert)
        inner = _values_per_expert(smallest) // hidden
        numbers = {match[1] for match in map(EXPERT.search, weights) if match}
        count = len(numbers) or smallest.shape[0]
        return ExpertStack(f"{with_loaded_block(block)}.experts", count, hidden, inner, smallest)


def _values_per_expert(weight: Tensor) -> int:
    return weight.shape[-1] * weight.shape[-2]
