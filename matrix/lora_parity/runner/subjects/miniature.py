"""The subject that is a miniature: a small random model of the real one's architecture, with adapters to fit."""

import dataclasses
import functools
import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lora_parity.core.cache import Cache, digest
from lora_parity.core.checks import needs_weights
from lora_parity.core.errors import InputError, JobError, ParityError, RunFailure
from lora_parity.core.events import Listener
from lora_parity.core.resources import LAYOUT_MAKER, code_digest
from lora_parity.core.text import gigabytes
from lora_parity.envs.runtimes import choose_runtime
from lora_parity.envs.runtimes.base import Runtime
from lora_parity.envs.runtimes.ledger import in_use
from lora_parity.models.fetch import Source, Sources, generated_key
from lora_parity.runner.devices import alike, host_memory, parallel_ways
from lora_parity.runner.plan import Plan
from lora_parity.runner.programs import build_environment, launch, run_to_end
from lora_parity.runner.subject import Subject
from lora_parity.spec.load import LoadedEntry, Spec, SubjectSpec, Synthetic
from lora_parity.spec.locations import Location
from lora_parity.spec.variants import Variant
from lora_parity_harness.model_files import flattened, stored_config
from lora_parity_harness.shrinking import HEAD_COUNT, Needs, changes, shrunk

ONLY_AS_MINIATURE = "the model can be run here only with --miniature"
#: What results say of each of its files.
LABELS = {"miniature": True}
MINIATURE = "With --miniature, a small random model of its architecture is run, for which no weights are needed."


class NeedsMiniature(ParityError):
    """The model can be run here only as a miniature. It is always one of the two below."""


class NoWeights(InputError, NeedsMiniature):
    pass


class TooLarge(JobError, NeedsMiniature):
    pass


@dataclass(frozen=True)
class Miniature(Subject):
    kind: str = "miniature"
    has_trained_weights: bool = False
    caveat: str = "on the miniature"
    command_options: tuple[str, ...] = ("--miniature",)
    #: Returns its architecture, and the sizes that were shrunk.
    describe: Callable[[], dict[str, Any]] = dict
    #: Whether the entry has another model or other adapters than the reference.
    has_own_weights: bool = False

    def check(self, variant: Variant) -> None:
        """Raises RunFailure also if what sets this run apart lies in weights, which a miniature doesn't have."""
        super().check(variant)
        if variant.kind.remote:
            raise RunFailure("skipped", "a running server has the real model, and the reference only a miniature")
        if self.has_own_weights:
            raise RunFailure("skipped", "it has a model or an adapter of its own, whose weights no miniature has")
        method = variant.axes.get("settings.quantization")
        if method not in (None, "none", "bitsandbytes"):
            raise RunFailure("skipped", f"a miniature is not quantised, so it can't be run with {method}")

    def facts(self) -> dict[str, Any]:
        return {} if self.model.problem else {"miniature": self.describe()}


class MiniatureMaker:
    """One small model stands for the spec's model in every run. It is made when the first of them needs it."""

    def __init__(
        self, spec: Spec, variants: Sequence[Variant], sources: Sources, listener: Listener, plan: Callable[[], Plan]
    ) -> None:
        from lora_parity.models.small_adapter import needs_of

        cache, device = plan().cache, plan().device
        self._spec, self._sources, self._cache, self._listener, self._plan = spec, sources, cache, listener, plan
        self._subject = variants[0].side.subject
        self._real = real = sources.get(self._subject.model, "config")
        if variants[0].kind.remote:
            raise spec.document.error(("reference",), "a running server can't run a miniature.")
        if real.problem:
            self.model = real
            return
        own = [given for given in self._real_adapters(self._subject).values() if isinstance(given, Location)]
        ways = max(map(parallel_ways, variants))
        wanted = [Needs(width=math.ceil(ways / HEAD_COUNT)), *(needs_of(self._outline(a), real.config()) for a in own)]
        most = {name: max(getattr(needs, name) for needs in wanted) for name in ("layers", "experts", "width")}
        self._needs = Needs(**most, real_head_size=device == "cuda")
        recipe = digest(real.digest, dataclasses.asdict(self._needs), variants[0].engine, variants[0].pins)
        self._key = generated_key(recipe)
        folder = functools.partial(cache.made, "miniatures", self._key, self._write_model)
        config = functools.cache(lambda: flattened(self._estimate()["config"]))
        self.model = Source(real.name, recipe, folder, real.revision, config=config, labels=LABELS, generated=True)

    def subject(self, entry: LoadedEntry) -> Miniature:
        wanted = entry.subject
        adapters = {}
        for name, given in wanted.adapters.items():
            if isinstance(given, Synthetic):
                adapters[name] = self._sources.synthetic(given, self.model, self._spec.subject.model.where)
            else:
                adapters[name] = self._adapter(given)
        entrys_files, references_files = (
            _texts(named.model, *self._real_adapters(named).values()) for named in (wanted, self._subject)
        )
        tokenizer = self._sources.get(wanted.tokenizer, "tokenizer")
        return Miniature(
            self.model, tokenizer, adapters, describe=self._facts, has_own_weights=entrys_files != references_files
        )

    def _real_adapters(self, subject: SubjectSpec) -> dict[str, Location | Synthetic]:
        """For each that is small already, the spec's own, which it was made from."""
        return {
            name: self._spec.subject.adapters[name] if isinstance(given, Location) and given.small else given
            for name, given in sorted((subject.adapters | subject.merged).items())
        }

    def _outline(self, adapter: Location) -> dict[str, Any]:
        from lora_parity.models.small_adapter import outline_of

        source = self._sources.get(adapter, "adapter")
        if source.problem:
            return {"config": {}, "tensors": {}}
        try:
            key = digest(source.key, code_digest("models"))
            return self._cache.remember("outlines", key, lambda: outline_of(source.folder()))
        except ValueError as error:
            raise JobError(f"{adapter.where}: no miniature can be made of this adapter: {error}.") from error

    def _adapter(self, given: Location) -> Source:
        real = self._sources.get(given, "adapter")
        if real.problem or self.model.problem:
            return real
        if given.small:
            return dataclasses.replace(real, labels=LABELS)

        def write(folder: Path) -> None:
            from lora_parity.models.miniature import Layout
            from lora_parity.models.small_adapter import write_adapter

            write_adapter(self._outline(given), real.folder(), Layout(**self._layout()), folder)

        recipe = digest(real.digest, self.model.digest)
        folder = functools.partial(self._cache.made, "adapters", generated_key(recipe), write)
        return Source(real.name, recipe, folder, labels=LABELS, generated=True)

    def _estimate(self) -> dict[str, Any]:
        """Of the layout, as far as config.json alone tells. It builds no environment."""
        stored = stored_config(str(self._real.folder()))
        try:
            config = shrunk(stored, {}, self._needs)
        except ValueError:
            config = stored
        name = (stored.get("architectures") or [stored.get("model_type")])[0]
        return {"config": config, "architecture": str(name), "shrunk": dict(changes(stored, {}, config))}

    def _facts(self) -> dict[str, Any]:
        known = self._cache.read("layouts", self._key) or self._estimate()
        quantised = {"unquantised": True} if "quantization_config" in self._real.config() else {}
        return {"architecture": known["architecture"], "shrunk": known["shrunk"], **quantised}

    def _write_model(self, folder: Path) -> None:
        from lora_parity.models.miniature import Layout, write_model

        layout = Layout(**self._layout())
        with self._listener.step("writing the miniature's weights"):
            write_model(layout, self._real.folder(), folder)

    def _layout(self) -> dict[str, Any]:
        try:
            with self._cache.exclusive(f"layouts-{self._key}"):
                return self._cache.remember("layouts", self._key, self._work_out_layout)
        except RunFailure as failure:
            raise JobError(
                f"The miniature needs the reference's environment ({failure.status}): {failure}"
            ) from failure

    def _work_out_layout(self) -> dict[str, Any]:
        """In the reference's environment. With a cluster, that is built on this machine too."""
        plan, file, real = self._plan(), self._spec.file, self._real.folder()
        if not isinstance(plan.runtime, Runtime):
            here, _ = choose_runtime(file.model_copy(update={"device": "cpu"}), self._cache, self._listener)
            plan = dataclasses.replace(plan, runtime=here)
        reference, log = plan.runs[0], self._cache.root / "logs" / f"miniature-{self._key}.log"
        if reference.lock is None:
            assert reference.failure
            raise reference.failure
        log.parent.mkdir(parents=True, exist_ok=True)
        asked = json.dumps(dataclasses.asdict(self._needs) | {"trust_remote_code": file.trust_remote_code})
        with in_use(self._cache, plan.local_runtime, reference.lock), self._cache.scratch() as folder:
            build_environment(plan, reference, reference.lock, log, self._listener)
            program = launch(
                plan, reference.lock, LAYOUT_MAKER, [real, asked, folder], log=log, folder=folder, readable=[real]
            )
            with self._listener.step("shrinking the model"):
                problem = run_to_end(plan, reference.lock, program, file.timeout)
            if problem:
                raise JobError(
                    f"{self._subject.model.where}: this tool could not make a miniature of the model with "
                    f"transformers {reference.lock.pins.get('transformers')}, which says nothing of the model or of "
                    f"any engine: {problem}\nIts log is {log}"
                )
            return dict(json.loads((folder / "layout.json").read_bytes()))


def real_shapes(cache: Cache, miniature: Source) -> dict[str, list[int]]:
    """Of the tensors of the model that it stands for."""
    miniature.folder()
    return dict(cache.read("layouts", miniature.key)["real"])


def _texts(*given: Location | Synthetic) -> list[object]:
    return [one.folder or one.text if isinstance(one, Location) else one for one in given]


def why_unfit(plan: Plan, reference: Variant, model: Source) -> ParityError | None:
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
