"""Makes the miniature of a spec's model, and an adapter of its size for each of the real ones.

Nothing is written until a run needs the files. The code that writes them is slow to import, so it is imported late.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from lora_parity.core.cache import digest
from lora_parity.core.errors import JobError
from lora_parity.core.events import Listener
from lora_parity.core.resources import code_digest
from lora_parity.models.fetch import Source, Sources, generated_key
from lora_parity.results.shapes import MiniatureKeys
from lora_parity.runner.devices import gpus_asked_for
from lora_parity.runner.plan import Plan
from lora_parity.runner.subjects.miniature import Miniature
from lora_parity.runner.subjects.miniature_layout import LayoutFinder
from lora_parity.spec.load import LoadedEntry, Spec, SubjectSpec, Synthetic
from lora_parity.spec.locations import Location
from lora_parity.spec.variants import Variant
from lora_parity_harness.model_files import flattened
from lora_parity_harness.shrinking import FEWEST_ENCODER_LAYERS, HEAD_COUNT, Needs

#: Results say this of each of a miniature's files.
LABELS = {"miniature": True}


class MiniatureMaker:
    """Makes subjects in which one small model stands for the model of the reference, which is the first variant."""

    def __init__(
        self,
        spec: Spec,
        variants: Sequence[Variant],
        sources: Sources,
        listener: Listener,
        current_plan: Callable[[], Plan],
    ) -> None:
        reference = variants[0]
        self._spec = spec
        self._sources = sources
        self._listener = listener
        self._cache = current_plan().cache
        self._reference_subject = reference.loaded_entry.subject
        self._real_model = sources.get(self._reference_subject.model, "config")
        if reference.engine_row.remote:
            raise spec.document.error(("reference",), "a running server can't run a miniature.")
        if self._real_model.problem:
            # Every run fails with this problem, so no layout is ever asked for.
            self._model = self._real_model
            return

        needs = self._needs(variants, current_plan().device)
        sizes = dataclasses.asdict(needs)
        if needs.encoder_layers == FEWEST_ENCODER_LAYERS:
            # Results name a miniature by its recipe, which stays the same for one that needs no larger tower.
            del sizes["encoder_layers"]
        recipe = digest(self._real_model.digest, sizes, reference.engine, reference.pins)
        key = generated_key(recipe)
        where = self._reference_subject.model.where
        self._layout = LayoutFinder(self._real_model, where, needs, key, current_plan, listener)
        self._model = Source(
            name=self._real_model.name,
            digest=recipe,
            folder=functools.partial(self._cache.made, "miniatures", key, self._write_model),
            revision=self._real_model.revision,
            config=functools.cache(lambda: flattened(self._layout.estimate().config)),
            labels=LABELS,
            generated=True,
        )

    def subject(self, entry: LoadedEntry, tokenizer: Source) -> Miniature:
        """Returns the subject of one of the spec's entries."""
        wanted = entry.subject
        adapters = {name: self._adapter(given) for name, given in wanted.adapters.items()}
        has_own_weights = self._real_weights(wanted) != self._real_weights(self._reference_subject)
        return Miniature(self._model, tokenizer, adapters, describe=self._describe, has_own_weights=has_own_weights)

    def _needs(self, variants: Sequence[Variant], device: str) -> Needs:
        """Returns the sizes that are enough for every adapter, and to split the heads among any run's GPUs."""
        from lora_parity.models.small_adapter import needs_of

        most_gpus = max(gpus_asked_for(variant) for variant in variants)
        all_needs = [Needs(width=math.ceil(most_gpus / HEAD_COUNT))]
        for adapter in self._real_adapters(self._reference_subject):
            if isinstance(adapter, Location):
                all_needs.append(needs_of(self._outline(adapter), self._real_model.config()))
        return Needs(
            layers=max(needs.layers for needs in all_needs),
            experts=max(needs.experts for needs in all_needs),
            width=max(needs.width for needs in all_needs),
            real_head_size=device == "cuda",
            encoder_layers=max(needs.encoder_layers for needs in all_needs),
        )

    def _real_adapters(self, subject: SubjectSpec) -> list[Location | Synthetic]:
        """Returns the subject's adapters and merged checkpoints, in the order of their names.

        In place of one that is small already, it gives the spec's own adapter, which that was made from.
        """
        given_by_name = subject.adapters | subject.merged
        adapters: list[Location | Synthetic] = []
        for name in sorted(given_by_name):
            given = given_by_name[name]
            if isinstance(given, Location) and given.already_shrunk:
                given = self._spec.subject.adapters[name]
            adapters.append(given)
        return adapters

    def _real_weights(self, subject: SubjectSpec) -> list[Path | str | Synthetic]:
        """Returns a list that is equal for two subjects if they name the same real model and adapters."""
        weights: list[Path | str | Synthetic] = []
        for given in (subject.model, *self._real_adapters(subject)):
            if isinstance(given, Location):
                weights.append(given.folder or given.text)
            else:
                weights.append(given)
        return weights

    def _outline(self, adapter: Location) -> dict[str, Any]:
        """Returns the real adapter's config and the shapes of its tensors, as `outline_of` gives them."""
        from lora_parity.models.small_adapter import outline_of

        source = self._sources.get(adapter, "adapter")
        if source.problem:
            return {"config": {}, "tensors": {}}
        key = digest(source.key, code_digest("models"))
        try:
            return self._cache.remember("outlines", key, lambda: outline_of(source.folder()))
        except ValueError as error:
            raise JobError(f"{adapter.where}: no miniature can be made of this adapter: {error}.") from error

    def _adapter(self, given: Location | Synthetic) -> Source:
        """Returns the adapter that stands for the given one on the miniature."""
        if isinstance(given, Synthetic):
            return self._sources.synthetic(given, self._model, self._spec.subject.model.where)
        real = self._sources.get(given, "adapter")
        if real.problem or self._model.problem:
            return real
        if given.already_shrunk:
            return dataclasses.replace(real, labels=LABELS)
        recipe = digest(real.digest, self._model.digest)
        write = functools.partial(self._write_adapter, given, real)
        folder = functools.partial(self._cache.made, "adapters", generated_key(recipe), write)
        return Source(real.name, recipe, folder, labels=LABELS, generated=True)

    def _write_adapter(self, given: Location, real: Source, folder: Path) -> None:
        from lora_parity.models.small_adapter import write_adapter

        write_adapter(self._outline(given), real.folder(), self._layout.exact(), folder)

    def _write_model(self, folder: Path) -> None:
        from lora_parity.models.miniature import write_model

        layout = self._layout.exact()
        with self._listener.step("writing the miniature's weights"):
            write_model(layout, self._real_model.folder(), folder)

    def _describe(self) -> MiniatureKeys:
        """Returns what a matrix says of the miniature."""
        summary = self._layout.best_known()
        description = MiniatureKeys(architecture=summary.architecture, shrunk=summary.shrunk)
        if "quantization_config" in self._real_model.config():
            description["unquantised"] = True
        return description
