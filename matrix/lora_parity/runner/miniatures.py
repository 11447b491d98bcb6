"""The sources that stand for the spec's model and adapters with `miniature`."""

import dataclasses
import functools
import json
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from lora_parity.core.cache import Cache, digest
from lora_parity.core.errors import JobError, RunFailure
from lora_parity.core.events import Listener
from lora_parity.core.resources import LAYOUT_MAKER, harness_digest
from lora_parity.envs.runtimes import choose_runtime
from lora_parity.envs.runtimes.base import Runtime
from lora_parity.envs.runtimes.ledger import in_use
from lora_parity.models.fetch import Source, Sources
from lora_parity.runner.devices import parallel_ways
from lora_parity.runner.plan import Plan
from lora_parity.runner.setups import build_environment, launch, run_to_end
from lora_parity.spec.load import Spec, SubjectSpec, Synthetic
from lora_parity.spec.locations import Location
from lora_parity.spec.variants import Variant
from lora_parity_harness.model_files import flattened, stored_config
from lora_parity_harness.shrinking import HEAD_COUNT, Needs, changes, shrunk


class Miniatures:
    """One small model stands for the spec's model in every run. It is made when the first of them needs it."""

    def __init__(
        self, spec: Spec, variants: Sequence[Variant], sources: Sources, listener: Listener, plan: Callable[[], Plan]
    ) -> None:
        from lora_parity.models.miniature import MINIATURE_VERSION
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
        versions = MINIATURE_VERSION, harness_digest(LAYOUT_MAKER), variants[0].engine, variants[0].pins
        self._key = digest(real.digest, dataclasses.asdict(self._needs), versions)
        folder = functools.partial(cache.made, "miniatures", self._key, self._write_model)
        config = functools.cache(lambda: flattened(self._estimate()["config"]))
        self.model = Source(real.name, self._key, folder, real.revision, config=config, miniature=self._facts)

    def _real_adapters(self, subject: SubjectSpec) -> dict[str, Location | Synthetic]:
        """For each that is small already, the spec's own, which it was made from."""
        return {
            name: self._spec.subject.adapters[name] if isinstance(given, Location) and given.small else given
            for name, given in sorted((subject.adapters | subject.merged).items())
        }

    def _outline(self, adapter: Location) -> dict[str, Any]:
        from lora_parity.models.miniature import MINIATURE_VERSION
        from lora_parity.models.small_adapter import outline_of

        source = self._sources.get(adapter, "adapter")
        if source.problem:
            return {"config": {}, "tensors": {}}
        try:
            key = digest(source.digest, MINIATURE_VERSION)
            return self._cache.remember("outlines", key, lambda: outline_of(source.folder()))
        except ValueError as error:
            raise JobError(f"{adapter.where}: no miniature can be made of this adapter: {error}.") from error

    def adapter(self, given: Location) -> Source:
        real = self._sources.get(given, "adapter")
        if real.problem or self.model.problem:
            return real
        if given.small:
            return dataclasses.replace(real, miniature=dict)

        def write(folder: Path) -> None:
            from lora_parity.models.miniature import Layout
            from lora_parity.models.small_adapter import write_adapter

            write_adapter(self._outline(given), real.folder(), Layout(**self._layout()), folder)

        key = digest(real.digest, self._key)
        return Source(real.name, key, functools.partial(self._cache.made, "adapters", key, write), miniature=dict)

    def check(self, variant: Variant) -> None:
        """Raises RunFailure if what sets this run apart lies in weights, which a miniature doesn't have."""
        own, shared = (_texts(s.model, *self._real_adapters(s).values()) for s in (variant.side.subject, self._subject))
        if variant.kind.remote:
            raise RunFailure("skipped", "a running server has the real model, and the reference only a miniature")
        if own != shared:
            raise RunFailure("skipped", "it has a model or an adapter of its own, whose weights no miniature has")
        if (method := variant.axes.get("settings.quantization")) not in (None, "none", "bitsandbytes"):
            raise RunFailure("skipped", f"a miniature is not quantised, so it can't be run with {method}")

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
    return dict(cache.read("layouts", miniature.digest)["real"])


def _texts(*given: Location | Synthetic) -> list[object]:
    return [one.folder or one.text if isinstance(one, Location) else one for one in given]
