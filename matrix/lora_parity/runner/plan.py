"""A plan and its runs: each with its lock and settings, or with the reason why it can't happen."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path, PurePath
from typing import Any, cast

from lora_parity.core.cache import Cache
from lora_parity.core.engines import is_script
from lora_parity.core.errors import RunFailure
from lora_parity.envs.index import Index
from lora_parity.envs.lock import Lock
from lora_parity.envs.quirks import Rule
from lora_parity.envs.runtimes.base import Launch, Poll, Runtime, RuntimeFacts
from lora_parity.envs.runtimes.existing import ExistingRuntime
from lora_parity.models.fetch import Source
from lora_parity.runner.kernels.base import Kernels
from lora_parity.runner.subject import Subject
from lora_parity.spec.load import Spec
from lora_parity.spec.variants import Variant
from lora_parity.spec.versions import brief


@dataclass(frozen=True, eq=False)
class Run:
    variant: Variant
    label: str
    #: The plan's, unless its entry asks for a CUDA.
    device: str
    dtype: str
    #: False where the checks need only a tokenizer, and the engine can load one alone.
    weights: bool
    subject: Subject
    kernels: Kernels
    lock: Lock | None = None
    failure: RunFailure | None = None

    def on_substitute(self, adapter: str) -> "Run":
        """Returns the same run on the model that is to answer in that adapter's place."""
        substitute = self.subject.substitutes[adapter]
        return replace(self, label=f"{self.label}, on {substitute.title}", subject=substitute)

    def with_setting(self, name: str, value: object) -> "Run":
        """Returns the same run with one more of the spec's `settings`."""
        axes = self.variant.axes | {f"settings.{name}": value}
        return replace(self, variant=Variant(self.variant.side, self.variant.engine, axes))

    @property
    def model(self) -> Source:
        return self.subject.model

    @property
    def tokenizer(self) -> Source:
        return self.subject.tokenizer

    @property
    def adapters(self) -> Mapping[str, Source]:
        return self.subject.adapters

    @property
    def rules(self) -> Sequence[Rule]:
        """The quirks of this run's engine."""
        return self.kernels.rules

    @property
    def compiled(self) -> bool:
        """Whether its engine compiles the model, whose blocks are then not called one by one."""
        return self.device == "cuda" and self.variant.kind.serving and not self.settings.get("eager")

    @property
    def options(self) -> dict[str, Any]:
        return self.variant.under(f"options.{self.variant.engine}.")

    @property
    def settings(self) -> dict[str, Any]:
        """Those that its engine is given. The choice of kernels is made before that starts."""
        given = self.variant.under("settings.")
        return {name: value for name, value in given.items() if name != "kernels" or not self.kernels.name}

    @property
    def url(self) -> str | None:
        return self.variant.side.entry.url

    @property
    def script(self) -> Path | None:
        return self.variant.side.files.get(self.variant.engine)

    @property
    def files(self) -> dict[str, Path]:
        """The options whose values are files."""
        known = self.variant.side.files
        return {name: known[value] for name, value in self.options.items() if isinstance(value, str) and value in known}

    @property
    def code(self) -> list[Path]:
        """The user's engine, and the modules and packages beside it, which it may import."""
        if (script := self.script) is None:
            return []
        packages = (marker.parent for marker in script.parent.glob("*/__init__.py"))
        return [script, *sorted([*script.parent.glob("*.py"), *(f for p in packages for f in p.rglob("*.py"))])]

    @property
    def coarse(self) -> bool:
        return self.dtype != "float32" or bool(self.settings.get("autocast"))

    @property
    def generation(self) -> dict[str, Any]:
        return self.variant.side.subject.generation

    @property
    def shims(self) -> list[str]:
        return list(dict.fromkeys(shim for rule in self.rules for shim in rule.shims))

    @property
    def env(self) -> dict[str, str]:
        return {name: value for rule in self.rules for name, value in rule.env.items()} | self.variant.under("env.")

    @property
    def needs_kernels(self) -> bool:
        return any(rule.kernels for rule in self.rules)


@dataclass(frozen=True)
class Plan:
    spec: Spec
    cache: Cache
    index: Index
    runtime: RuntimeFacts
    device: str
    #: Tokens for the engines to make room for.
    context: int
    #: Whether a run that is still to be added may be in half precision.
    expects_coarse: bool
    #: The reference comes first.
    runs: list[Run]

    @property
    def coarse(self) -> bool:
        """Whether any run may be in half precision."""
        return self.expects_coarse or any(run.coarse for run in self.runs)

    @property
    def local_runtime(self) -> Runtime:
        """For the code that builds and starts things, which runs on the machine that has the runtime."""
        assert isinstance(self.runtime, Runtime)
        return self.runtime

    def runtime_of(self, lock: Lock | None) -> RuntimeFacts:
        """The plan's own, unless the lock is that of an environment which exists."""
        existing = lock and lock.existing
        return ExistingRuntime(self.cache, existing, self.local_runtime.running) if existing else self.runtime

    def start(self, lock: Lock, launch: Launch) -> AbstractContextManager[Poll]:
        return cast(Runtime, self.runtime_of(lock)).start(lock, launch)

    @property
    def adapters(self) -> list[str | None]:
        """One for each cell of a run."""
        return [*self.spec.subject.adapters] or [None]


def run_name(variant: Variant) -> str:
    """The engine, with its package's version where the entry pins it."""
    package = variant.package
    version = brief(variant.pins[package]) if package in variant.pins else variant.installed
    if is_script(variant.engine):
        return " ".join(filter(None, [PurePath(variant.engine).name, version and f"on {package}", version]))
    return " ".join(filter(None, [variant.kind.label or variant.engine, version]))


def labels(variants: Sequence[Variant]) -> list[str]:
    """Short names: the engine's package and version, and whichever axes set runs of one engine apart."""

    def label(variant: Variant) -> str:
        package = variant.package
        apart = [
            f"{axis.rpartition('.')[2]}={'+'.join(map(str, value)) if isinstance(value, list) else brief(str(value))}"
            for axis, value in variant.axes.items()
            if axis != f"packages.{package}" and len(seen[variant.engine, axis]) > 1
        ]
        return " ".join([run_name(variant), *apart])

    axes = {(variant.engine, axis) for variant in variants for axis in variant.axes}
    seen = {(engine, axis): {repr(v.axes.get(axis)) for v in variants if v.engine == engine} for engine, axis in axes}
    return [label(variant) for variant in variants]
