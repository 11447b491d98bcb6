"""What a run judges: a model, its tokenizer and its adapters, as files."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from lora_parity.analysis.records.sides import SideRule
from lora_parity.core.cache import Cache
from lora_parity.core.errors import RunFailure
from lora_parity.models.fetch import Source
from lora_parity.models.saved_processors import SavedProcessor
from lora_parity.spec.variants import Variant


@dataclass(frozen=True)
class Subject:
    """The real files that a spec names. The other kinds are in `subjects`, and differ only through what is here."""

    model: Source
    tokenizer: Source
    adapters: Mapping[str, Source]
    #: The image processor that was saved with the adapters, if the cases have images and it is not the model's.
    processor: SavedProcessor | None = None
    #: For each of the spec's adapters that is not among `adapters`, the model that is to answer as it does.
    substitutes: Mapping[str, Substitute] = field(default_factory=dict)
    #: The user's own copies in the engine's format: of adapters by their names, and of the model under None.
    exports: Mapping[str | None, Source] = field(default_factory=dict)
    #: The type that its model is quantised to where the run's settings name none.
    quantization: str | None = None
    #: The name by which a rule of the quirks can apply to this kind of subject alone.
    kind: str = "real"
    #: Whether its weights are the trained ones. Other weights show the same faults on any case.
    has_trained_weights: bool = True
    #: If no user has ever started an engine on such files, this ends the sentence "It doesn't start ...".
    caveat: str = ""
    #: What a printed command needs in order to judge the same kind of subject.
    command_options: tuple[str, ...] = ()

    def check(self, variant: Variant) -> None:
        """Raises RunFailure if this run can't be made on it."""
        substitutes = [substitute.model for substitute in self.substitutes.values()]
        for source in (self.model, self.tokenizer, *self.adapters.values(), *substitutes):
            if source.problem:
                raise RunFailure("not_run", source.problem)

    def facts(self) -> dict[str, Any]:
        """Returns what a matrix says of it, beyond its files' names and digests."""
        return {}

    def adapter_source(self, adapter: str) -> Source:
        """Returns the files that hold that adapter's update."""
        if adapter in self.substitutes:
            return self.substitutes[adapter].weights
        return self.adapters[adapter]

    def sources(self, adapter: str | None) -> dict[str, Source]:
        """Returns the files that one cell was measured on, by their role."""
        sources = {"model": self.model, "tokenizer": self.tokenizer}
        if None in self.exports:
            sources["exported_model"] = self.exports[None]
        if adapter is None:
            return sources
        sources["tokenizer"] = self.substitutes.get(adapter, self).tokenizer
        sources["adapter"] = self.adapter_source(adapter)
        if adapter in self.exports:
            sources["exported_adapter"] = self.exports[adapter]
        return sources


@dataclass(frozen=True)
class Substitute(Subject):
    """A model that should answer without an adapter as the spec's model does with one. It gets an engine of its own."""

    #: What a run's label calls it.
    title: str = ""

    @property
    def weights(self) -> Source:
        """The files that hold the adapter's update."""
        return self.model

    def side_rules(self, cache: Cache, original: Subject | None, adapter: str) -> list[SideRule]:
        """Returns how it bears on a verdict. Its files are held against `original`, if that has its weights here."""
        return []
