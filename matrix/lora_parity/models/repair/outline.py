"""What a rewrite must know of the model: the names and sizes of its modules, and how it stores its experts."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from lora_parity.models.modules import ExpertStack, Module, TextModules
from lora_parity.models.names import last_part, loaded_name, plain, unwrapped
from lora_parity_harness.module_places import layer_of

#: An expert's gate, up and down projections, in the spellings that checkpoints have.
EXPERT_MODULES = (("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2"))


def _start(name: str) -> str:
    """The part before the layer's number."""
    return re.split(r"\.\d+\.", name, maxsplit=1)[0]


@dataclass(frozen=True)
class ModelOutline:
    #: In full size.
    modules: TextModules
    #: The checkpoint, which may be a miniature's.
    stored: TextModules

    @classmethod
    def of(cls, model: Path) -> "ModelOutline":
        return cls(modules := TextModules(model), modules)

    @classmethod
    def without_weights(cls, config: Path, shapes: Mapping[str, list[int]], miniature: Path) -> "ModelOutline":
        return cls(TextModules(config, shapes), TextModules(miniature))

    @property
    def wrapped(self) -> bool:
        return "vision_config" in self.modules.config

    @cached_property
    def _starts(self) -> dict[str, str]:
        starts = {_start(key.rpartition(".")[0]) for key in self.modules.weights}
        return {plain(start): start for start in starts}

    def right_name(self, module: str) -> str:
        """The start of a key that peft and the engines take for this module of an adapter."""
        own = unwrapped(module)
        start = _start(own)
        return loaded_name(start, self._starts.get(plain(start), start), wrapped=self.wrapped) + own[len(start) :]

    @cached_property
    def _linear(self) -> dict[str, Module]:
        return {plain(module.name): module for module in self.modules.linear}

    def linear(self, name: str) -> Module | None:
        return self._linear.get(plain(name))

    @cached_property
    def _stacks(self) -> dict[int | None, ExpertStack]:
        return {layer_of(stack.name): stack for stack in self.modules.expert_stacks}

    def experts(self, name: str) -> ExpertStack | None:
        """Those of the layer that a module is in."""
        return self._stacks.get(layer_of(name))

    @cached_property
    def expert_names(self) -> tuple[str, tuple[str, str, str]] | None:
        """Those of the block that holds the experts, and of each one's modules. None if they are stored as one."""
        names = {last_part(module.name) for module in self.stored.each_expert}
        known = next((spelling for spelling in EXPERT_MODULES if names == set(spelling)), None)
        return known and (last_part(self.stored.each_expert[0].name.partition(".experts.")[0]), known)
