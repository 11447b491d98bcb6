"""A plan and its runs: each with its lock and settings, or with the reason why it can't happen."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path, PurePath
from typing import Any

from lora_parity.core.cache import Cache
from lora_parity.core.engines import is_script
from lora_parity.core.errors import RunFailure
from lora_parity.core.text import short_axis
from lora_parity.envs.index import Index
from lora_parity.envs.lock import Lock
from lora_parity.envs.quirks import Rule
from lora_parity.envs.runtimes.base import Launch, Poll, Runtime, RuntimeFacts
from lora_parity.envs.runtimes.existing import ExistingRuntime
from lora_parity.models.fetch import Source
from lora_parity.models.serving.views import Views
from lora_parity.results.command_values import SERVE, serve_name
from lora_parity.runner.kernels.base import Kernels
from lora_parity.runner.subject import Subject
from lora_parity.spec.load import Spec
from lora_parity.spec.serving.deployment import Deployment
from lora_parity.spec.serving.trimming import TrimmedCommand
from lora_parity.spec.variants import Variant
from lora_parity.spec.versions import short_label


@dataclass(frozen=True, eq=False)
class Run:
    """One engine in one environment with one set of settings."""

    variant: Variant
    label: str
    #: It is the plan's device, unless the entry asks for a CUDA or the run is kept off the GPU.
    device: str
    dtype: str
    #: Whether it loads the model's weights. It doesn't where the checks need only a tokenizer, and the engine can load
    #: one alone.
    loads_weights: bool
    subject: Subject
    kernels: Kernels
    #: It is None only in a run with a failure.
    lock: Lock | None = None
    #: Why it can't happen, if it can't.
    failure: RunFailure | None = None
    #: What it takes from its entry's `serve`, once it has a lock.
    command: TrimmedCommand | None = None

    def on_substitute(self, adapter: str) -> "Run":
        """Returns the same run on the model that is to answer in that adapter's place."""
        substitute = self.subject.substitutes[adapter]
        return replace(self, label=f"{self.label}, on {substitute.title}", subject=substitute)

    def with_only(self, names: Sequence[str | None]) -> "Run":
        """Returns the same run without its other adapters."""
        adapters = {name: source for name, source in self.adapters.items() if name in names}
        return replace(self, subject=replace(self.subject, adapters=adapters))

    def with_setting(self, name: str, value: object) -> "Run":
        """Returns the same run with one more of the spec's `settings`."""
        axes = self.variant.axes | {f"settings.{name}": value}
        return replace(self, variant=Variant(self.variant.loaded_entry, self.variant.engine, axes))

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
        return self.device == "cuda" and self.variant.engine_row.serving and not self.settings.get("eager")

    @property
    def options(self) -> dict[str, Any]:
        """The entry's `options` for this engine, which are passed on to it as they are."""
        return self.variant.under(f"options.{self.variant.engine}.")

    @property
    def settings(self) -> dict[str, Any]:
        """The `settings` that its engine is given. The choice of kernels is made before the engine starts."""
        settings = self.variant.under("settings.")
        if self.kernels.name:
            settings.pop("kernels", None)
        return settings

    @property
    def url(self) -> str | None:
        """The address of its server, if that runs already."""
        return self.variant.loaded_entry.entry.url

    @property
    def deployment(self) -> Deployment | None:
        """What its entry's `serve` starts."""
        return self.variant.loaded_entry.deployment

    @property
    def needless_checks(self) -> dict[str, str]:
        """The checks that test what its entry's command rules out, each with the reason."""
        if self.deployment and not self.deployment.can_swap:
            return {"swap": "its command doesn't let adapters be loaded while it runs"}
        return {}

    @property
    def command_files(self) -> dict[str, Path]:
        """The file that the server reads for each flag of `serve` that names a path."""
        flags = self.deployment.files if self.deployment else ()
        return {flag: self.variant.loaded_entry.files[f"--{flag}"] for flag in flags}

    @property
    def script(self) -> Path | None:
        """The file of its engine, if that is the user's own code."""
        return self.variant.loaded_entry.files.get(self.variant.engine)

    @property
    def files(self) -> dict[str, Path]:
        """The path of each option whose value is a file."""
        entry_files = self.variant.loaded_entry.files
        files = {}
        for name, value in self.options.items():
            if isinstance(value, str) and value in entry_files:
                files[name] = entry_files[value]
        return files

    @property
    def code(self) -> list[Path]:
        """The user's engine, and then the modules and packages beside it, which it may import."""
        script = self.script
        if script is None:
            return []
        modules = list(script.parent.glob("*.py"))
        for package_marker in script.parent.glob("*/__init__.py"):
            modules.extend(package_marker.parent.rglob("*.py"))
        return [script, *sorted(modules)]

    @property
    def coarse(self) -> bool:
        """Whether it may compute in half precision, or a coarser one."""
        return self.dtype != "float32" or bool(self.settings.get("autocast") or self.variant.engine_row.rounds_to)

    @property
    def generation(self) -> dict[str, Any]:
        """The generation settings of its entry."""
        return self.variant.loaded_entry.subject.generation

    @property
    def shims(self) -> list[str]:
        """The shims that its quirks ask for, each once and in their order."""
        shims: list[str] = []
        for rule in self.rules:
            shims.extend(rule.shims)
        return list(dict.fromkeys(shims))

    @property
    def env(self) -> dict[str, str]:
        """The environment variables of its engine. The entry's own override those of the quirks."""
        variables: dict[str, str] = {}
        for rule in self.rules:
            variables.update(rule.env)
        if self.command:
            variables.update(self.command.variables)
        return variables | self.variant.under("env.")

    @property
    def needs_kernels(self) -> bool:
        """Whether its engine's CPU kernels must be compiled first."""
        return any(rule.kernels for rule in self.rules)


@dataclass(frozen=True)
class Plan:
    """The runs of a spec, and the runtime and device that they are for."""

    spec: Spec
    cache: Cache
    index: Index
    runtime: RuntimeFacts
    device: str
    #: The number of tokens that the engines make room for.
    context: int
    #: Whether a run that is still to be added may be in half precision.
    expects_coarse: bool
    #: It reads what the files of the runs' models and adapters tell of a server's answers.
    views: Views
    #: The reference comes first.
    runs: list[Run]

    @property
    def coarse(self) -> bool:
        """Whether any run may be in half precision."""
        return self.expects_coarse or any(run.coarse for run in self.runs)

    @property
    def local_runtime(self) -> Runtime:
        """The runtime, for the code that builds and starts things. That code runs on the machine that has it."""
        assert isinstance(self.runtime, Runtime)
        return self.runtime

    def runtime_of(self, lock: Lock | None) -> RuntimeFacts:
        """Returns the plan's own runtime, unless the lock is that of an environment which exists."""
        if lock and lock.existing:
            return ExistingRuntime(self.cache, lock.existing, self.local_runtime.running)
        return self.runtime

    def module_of(self, run: Run) -> str:
        """Returns the name of the harness's module that starts a run's engine."""
        engine = run.variant.engine_row
        return engine.module_for_images if self.spec.has_images else engine.module

    def start(self, lock: Lock, launch: Launch) -> AbstractContextManager[Poll]:
        """Starts a program in the lock's environment, on this machine. It runs until the block ends."""
        runtime = self.runtime_of(lock)
        if isinstance(runtime, ExistingRuntime):
            return runtime.start(lock, launch)
        return self.local_runtime.start(lock, launch)

    @property
    def adapters(self) -> list[str | None]:
        """The name of the adapter in each cell of a run. Without adapters there is one cell, with None."""
        return [*self.spec.subject.adapters] or [None]


def run_name(variant: Variant) -> str:
    """Returns the engine's name, with its package's version where the entry pins it or it is installed already."""
    package = variant.package
    version = short_label(variant.pins[package]) if package in variant.pins else variant.installed
    if is_script(variant.engine):
        file_name = PurePath(variant.engine).name
        return f"{file_name} on {package} {version}" if version else file_name
    name = variant.engine_row.label or variant.engine
    return f"{name} {version}" if version else name


def labels(variants: Sequence[Variant]) -> list[str]:
    """Returns a short name for each variant: its `run_name`, and the axes that set the runs of its engine apart."""
    variants_by_engine = defaultdict(list)
    for variant in variants:
        variants_by_engine[variant.engine].append(variant)
    varying_by_engine = {engine: _varying_axes(group) for engine, group in variants_by_engine.items()}
    return [_label(variant, varying_by_engine[variant.engine]) for variant in variants]


def _varying_axes(variants: Sequence[Variant]) -> set[str]:
    """Returns the axes on which these variants don't all have the same value."""
    axes: set[str] = set()
    for variant in variants:
        axes.update(variant.axes)
    varying = set()
    for axis in axes:
        values = {repr(variant.axes.get(axis)) for variant in variants}
        if len(values) > 1:
            varying.add(axis)
    return varying


def _label(variant: Variant, varying_axes: set[str]) -> str:
    words = [run_name(variant)]
    version_axis = f"packages.{variant.package}"
    for axis, value in variant.axes.items():
        if axis in varying_axes and axis != version_axis:
            text = serve_name(value) if axis == SERVE else _value_text(value)
            words.append(f"{short_axis(axis)}={text}")
    return " ".join(words)


def _value_text(value: object) -> str:
    if isinstance(value, list):
        return "+".join(str(item) for item in value)
    return short_label(str(value))
