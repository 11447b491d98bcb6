"""Tells a rewrite what it must know of the model: the names and sizes of its modules, and how it stores experts."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from lora_parity.models.modules import ExpertStack, Module, TextModules
from lora_parity.models.names import (
    NUMBER_IN_NAME,
    bare_name,
    block_of_experts,
    last_part,
    name_for_peft,
    parent_name,
    without_training_wrappers,
)
from lora_parity_harness.module_places import layer_of

#: These are an expert's gate, up and down projections, in each spelling that checkpoints have.
EXPERT_SPELLINGS = (("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2"))


class ExpertNames(NamedTuple):
    """The names in a checkpoint that stores each expert by itself."""

    #: It is the block of a layer that holds the experts, such as mlp.
    block: str
    #: These are each expert's gate, up and down projections.
    modules: tuple[str, str, str]


def _before_layer_number(name: str) -> str:
    """Returns the start of a name, such as model.layers. Outside the layers, that is the whole name."""
    return NUMBER_IN_NAME.split(name, maxsplit=1)[0]


@dataclass(frozen=True)
class ModelOutline:
    """A model's modules, looked up by the names that an adapter has for them."""

    #: These have the model's true sizes.
    modules: TextModules
    #: These show how a checkpoint is laid out. They may be those of a smaller model of the same architecture.
    stored: TextModules

    @classmethod
    def of(cls, model: Path) -> "ModelOutline":
        """Returns the outline of a model whose weights are in the folder."""
        modules = TextModules(model)
        return cls(modules, modules)

    @classmethod
    def without_weights(cls, config: Path, shapes: Mapping[str, list[int]], smaller_model: Path) -> "ModelOutline":
        """Returns the outline of a model from the folder with its config, and the shapes of its tensors.

        `smaller_model` is the folder of a model of the same architecture, whose checkpoint is laid out alike.
        """
        return cls(TextModules(config, shapes), TextModules(smaller_model))

    @cached_property
    def _starts_by_bare_name(self) -> dict[str, str]:
        starts = {_before_layer_number(parent_name(key)) for key in self.modules.weights}
        return {bare_name(start): start for start in starts}

    def right_name(self, module: str) -> str:
        """Returns how a key must start for peft and the engines to apply it to this module of an adapter."""
        name = without_training_wrappers(module)
        start = _before_layer_number(name)
        start_in_model = self._starts_by_bare_name.get(bare_name(start), start)
        right_start = name_for_peft(start, start_in_model, is_vision_model=self.modules.is_vision_model)
        return right_start + name.removeprefix(start)

    @cached_property
    def _linear_by_bare_name(self) -> dict[str, Module]:
        return {bare_name(module.name): module for module in self.modules.linear}

    def linear(self, name: str) -> Module | None:
        """Returns the linear module that an adapter means by this name, unless it is an expert's or a router."""
        return self._linear_by_bare_name.get(bare_name(name))

    @cached_property
    def _stacks_by_layer(self) -> dict[int | None, ExpertStack]:
        return {layer_of(stack.name): stack for stack in self.modules.expert_stacks}

    def experts(self, name: str) -> ExpertStack | None:
        """Returns the experts of the layer that the named module is in."""
        return self._stacks_by_layer.get(layer_of(name))

    @property
    def stores_experts_fused(self) -> bool:
        """It says whether the checkpoint has all of a layer's experts in one tensor."""
        return bool(self.stored.expert_stacks) and not self.stored.expert_modules

    @cached_property
    def expert_names(self) -> ExpertNames | None:
        """These are None unless the checkpoint stores each expert by itself, in a known spelling."""
        modules = self.stored.expert_modules
        names = {last_part(module.name) for module in modules}
        for spelling in EXPERT_SPELLINGS:
            if names == set(spelling):
                block = last_part(block_of_experts(modules[0].name))
                return ExpertNames(block, spelling)
        return None
