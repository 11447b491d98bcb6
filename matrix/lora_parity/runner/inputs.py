"""Each run's model, tokenizer and adapters: the real ones if they fit the machine, or their miniatures."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from lora_parity.core.cache import Cache
from lora_parity.core.checks import needs_weights
from lora_parity.core.errors import InputError, JobError, ParityError, RunFailure
from lora_parity.core.events import Listener
from lora_parity.core.text import gigabytes
from lora_parity.envs.runtimes.base import Runtime
from lora_parity.models.fetch import Source, Sources
from lora_parity.runner.devices import alike, host_memory
from lora_parity.runner.miniatures import Miniatures
from lora_parity.runner.plan import Plan
from lora_parity.spec.load import Spec, Synthetic
from lora_parity.spec.locations import Location, folder_problem
from lora_parity.spec.variants import Variant

MINIATURE = "With --miniature, a small random model of its architecture is run, for which no weights are needed."


class NeedsMiniature(ParityError):
    """The model can be run here only as a miniature. It is always one of the two below."""


class NoWeights(InputError, NeedsMiniature):
    pass


class TooLarge(JobError, NeedsMiniature):
    pass


class Inputs:
    """The first of `variants` is the reference. Until `settle`, no weights are hashed."""

    def __init__(
        self, spec: Spec, variants: Sequence[Variant], cache: Cache, listener: Listener, *, refresh: bool, lenient: bool
    ) -> None:
        self._spec, self._variants, self._listener, self._lenient = spec, variants, listener, lenient
        consolidated = any(variant.kind.prefers_consolidated for variant in variants)
        self._sources = Sources(cache, listener, refresh=refresh, lenient=lenient, consolidated=consolidated)
        self._miniatures: Miniatures | None = None
        #: In a lenient plan, what stands for a model that can't be run here.
        self._unfit: dict[str, Source] = {}
        for variant in variants:
            self._sources.get(variant.side.subject.model, "config")

    def config(self) -> dict[str, Any]:
        """That of the reference's real model."""
        return self._sources.get(self._variants[0].side.subject.model, "config").config()

    def settle(self, plan: Callable[[], Plan]) -> None:
        spec, reference = self._spec, self._variants[0]
        model = reference.side.subject.model
        if spec.file.miniature:
            self._miniatures = Miniatures(spec, self._variants, self._sources, self._listener, plan)
        elif error := _why_unfit(plan(), reference, outline := self._sources.get(model, "config")):
            if not self._lenient:
                raise error
            self._listener.note(str(error))
            self._unfit[model.text] = dataclasses.replace(
                outline, problem="the model can be run here only with --miniature", local=False
            )
        for variant in self._variants:
            self.of(variant)
            self.merged(variant)

    def of(self, variant: Variant) -> tuple[Source, Source, dict[str, Source]]:
        subject = variant.side.subject
        adapters = {name: self._adapter(given) for name, given in subject.adapters.items()}
        return self._model(subject.model), self._sources.get(subject.tokenizer, "tokenizer"), adapters

    def merged(self, variant: Variant) -> dict[str, tuple[Source, Source]]:
        """Each checkpoint is run with its own tokenizer, unless it has none or the entry names one."""
        subject, found = variant.side.subject, {}
        for name, given in subject.merged.items():
            model = self._sources.get(given, "config" if self._miniatures and not given.small else "model")
            if self._miniatures and given.small:
                model = dataclasses.replace(model, miniature=self._miniatures.model.miniature)
            lacking = given.folder and folder_problem(given.folder, "tokenizer")
            tokenizer = subject.tokenizer if lacking or variant.side.entry.tokenizer else given
            found[name] = model, self._sources.get(tokenizer, "tokenizer")
        return found

    def check(self, variant: Variant) -> None:
        """Raises RunFailure if they can't be had."""
        model, tokenizer, adapters = self.of(variant)
        for source in (model, tokenizer, *adapters.values(), *(own for own, _ in self.merged(variant).values())):
            if source.problem:
                raise RunFailure("not_run", source.problem)
        if self._miniatures:
            self._miniatures.check(variant)

    def _model(self, location: Location) -> Source:
        if self._miniatures:
            return self._miniatures.model
        return self._unfit.get(location.text) or self._sources.get(location, "model")

    def _adapter(self, given: Location | Synthetic) -> Source:
        if isinstance(given, Synthetic):
            # It follows the spec's own model, so an entry's quantised copy of that gets the same one.
            model = self._spec.subject.model
            return self._sources.synthetic(given, self._model(model), model.where)
        return self._miniatures.adapter(given) if self._miniatures else self._sources.get(given, "adapter")


def _why_unfit(plan: Plan, reference: Variant, model: Source) -> ParityError | None:
    """Only what is sure to fail: the weights alone are counted, and options may put them elsewhere."""
    loads_it = reference.kind.training_library or reference.kind.serving
    if not loads_it or not needs_weights(plan.spec.checks) or reference.under("options."):
        return None
    named = f"{reference.side.subject.model.where}: `{model.name}`"
    if model.local and not model.parameters and model.config().get("model_type"):
        return NoWeights(f"{named} holds no weights. {MINIATURE}")
    on_cpu = plan.device == "cpu"
    memory = host_memory() * isinstance(plan.runtime, Runtime) if on_cpu else sum(alike(plan.runtime.machine))
    dtype = reference.axes.get("dtype", "float32" if on_cpu else "float16")
    needed = model.parameters * (4 if dtype == "float32" else 2)
    if not memory or needed <= memory or "settings.quantization" in reference.axes:
        return None
    if "quantization_config" in model.config() and model.parameters // 2 <= memory:
        return None
    return TooLarge(
        f"{named} won't fit: its weights take about {gigabytes(needed)} in {dtype}, and "
        f"{'this machine has' if on_cpu else 'the GPUs have'} {gigabytes(memory)} of memory. {MINIATURE}"
    )
