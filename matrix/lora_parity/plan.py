"""From a spec to runs: each with its lock and settings, or with the reason why it can't happen."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from packaging.version import Version

from lora_parity.cache import Cache
from lora_parity.environments.index import Index
from lora_parity.environments.lock import Lock, Target
from lora_parity.environments.pythons import python_choices
from lora_parity.environments.quirks import Rule, quirks
from lora_parity.environments.resolve import Resolver, Wish
from lora_parity.errors import RunFailure
from lora_parity.events import Listener
from lora_parity.ladder import needs_weights
from lora_parity.runtimes.base import Runtime
from lora_parity.runtimes.choose import choose_runtime
from lora_parity.runtimes.machine import Machine, host_machine
from lora_parity.sources.fetch import Source, Sources
from lora_parity.spec.load import Spec
from lora_parity.spec.variants import Variant, expand

#: Bytes of GPU memory that a parameter takes in float32, with room to work in.
FLOAT32_BYTES = 5
#: Tokens that a chat template may add to a case.
TEMPLATE_TOKENS = 128


@dataclass(frozen=True)
class Run:
    variant: Variant
    label: str
    dtype: str
    #: False where the checks need only a tokenizer, and the engine can load one alone.
    weights: bool
    model: Source
    tokenizer: Source
    adapters: dict[str, Source]
    lock: Lock | None
    #: The quirks of this run's engine.
    rules: list[Rule]
    failure: RunFailure | None

    @property
    def options(self) -> dict[str, Any]:
        return self.variant.under(f"options.{self.variant.engine}.")

    @property
    def generation(self) -> dict[str, Any]:
        return self.variant.side.subject.generation

    @property
    def shims(self) -> list[str]:
        return [shim for rule in self.rules for shim in rule.shims]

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
    runtime: Runtime
    device: str
    #: Tokens for the engines to make room for.
    context: int
    #: The reference comes first.
    runs: list[Run]

    @property
    def adapters(self) -> list[str | None]:
        """One for each cell of a run."""
        return [*self.spec.subject.adapters] or [None]


def make_plan(spec: Spec, cache: Cache, listener: Listener, *, refresh: bool = False) -> Plan:
    if spec.reference is None:
        raise spec.document.error((), "`reference` is missing. Name the run whose answers count as right.")
    index = Index(cache, refresh=refresh)
    variants = expand(spec, spec.reference, index.meant_by)
    sources = Sources(cache, listener, refresh=refresh)
    subjects = [_sources(spec, variant, sources) for variant in variants]
    host = host_machine(cache)
    device = spec.file.device if spec.file.device != "auto" else "cuda" if host.gpus else "cpu"
    runtime = choose_runtime(
        spec.file.runtime,
        cache,
        host,
        listener,
        gpu=device == "cuda" and bool(host.gpus),
        base_image=spec.file.base_image,
        pythons={variant.axes["python"] for variant in variants if "python" in variant.axes},
        refresh=refresh,
    )
    machine = runtime.machine
    resolver = Resolver(cache, index, listener, refresh=refresh)
    choices = python_choices(index, runtime.pythons(), [variant.pins for variant in variants])
    runs: list[Run] = []
    for variant, label, pythons, (model, tokenizer, adapters) in zip(
        variants, labels(variants), choices, subjects, strict=True
    ):
        entry = variant.side.entry
        wish = Wish(
            tuple(sorted(set(entry.engine))), variant.pins, tuple(entry.force), device, needs_weights(spec.checks)
        )
        pythons = [variant.axes["python"]] if "python" in variant.axes else pythons
        lock, rules, failure = None, [], None
        try:
            lock = resolver.lock(wish, [Target(p, machine.platform) for p in pythons], label, _neighbour(variant, runs))
            package = quirks().engines[variant.engine].package
            rules = quirks().applying({package: lock.pins[package]}, device)
            check_runnable(variant, lock, rules, machine, device)
            runtime.base(lock.target.python)
        except RunFailure as error:
            failure = error
        dtype = variant.axes.get("dtype") or default_dtype(variant.engine, not runs, model.parameters, machine, device)
        weights = wish.weights or not quirks().engines[variant.engine].with_weights
        runs.append(Run(variant, label, dtype, weights, model, tokenizer, adapters, lock, rules, failure))
    return Plan(spec, cache, index, runtime, device, _context(spec, runs), runs)


def _sources(spec: Spec, variant: Variant, sources: Sources) -> tuple[Source, Source, dict[str, Source]]:
    subject = variant.side.subject
    # Synthetic adapters follow the spec's own model, so an entry's quantised copy of it gets the same ones.
    adapters = {name: sources.adapter(given, spec.subject.model) for name, given in subject.adapters.items()}
    return sources.get(subject.model, "model"), sources.get(subject.tokenizer, "tokenizer"), adapters


def labels(variants: Sequence[Variant]) -> list[str]:
    """Short names: the engine's package and version, and whichever axes set runs of one engine apart."""

    def label(variant: Variant) -> str:
        package = quirks().engines[variant.engine].package
        named = [package, variant.pins[package]] if package in variant.pins else [package]
        apart = [
            f"{axis.rpartition('.')[2]}={'+'.join(map(str, value)) if isinstance(value, list) else value}"
            for axis, value in variant.axes.items()
            if axis != f"packages.{package}" and len(seen[variant.engine, axis]) > 1
        ]
        return " ".join(named + apart)

    axes = {(variant.engine, axis) for variant in variants for axis in variant.axes}
    seen = {(engine, axis): {repr(v.axes.get(axis)) for v in variants if v.engine == engine} for engine, axis in axes}
    return [label(variant) for variant in variants]


def _neighbour(variant: Variant, earlier: list[Run]) -> Lock | None:
    """The latest lock that was asked for the same things but for one package's version."""
    for run in reversed(earlier):
        other = run.variant
        alike = other.side.entry.engine == variant.side.entry.engine and other.pins.keys() == variant.pins.keys()
        if run.lock and alike and len(variant.pins.items() - other.pins.items()) <= 1:
            return run.lock
    return None


def check_runnable(variant: Variant, lock: Lock, rules: list[Rule], machine: Machine, device: str) -> None:
    cuda = variant.axes.get("cuda")
    if (cuda or device == "cuda") and not machine.gpus:
        raise RunFailure("skipped", f"it asks for CUDA{f' {cuda}' if cuda else ''}, and this machine has no NVIDIA GPU")
    if cuda and device != "cuda":
        raise RunFailure("skipped", f"it asks for CUDA {cuda}, but the device is the CPU")
    if cuda and lock.cuda and cuda != lock.cuda:
        reason = f"the index's torch {lock.pins['torch']} is built for CUDA {lock.cuda}, not {cuda}"
        raise RunFailure("unresolvable", f"{reason}, and builds from other indexes are not supported")
    if device == "cuda" and lock.cuda and Version(lock.cuda).major >= 13:
        driver = machine.gpus[0]["driver"]
        if int(driver.split(".")[0]) < 580:
            raise RunFailure("skipped", f"CUDA {lock.cuda} needs NVIDIA driver 580 or later, and this is {driver}")
    for rule in rules:
        if rule.skip:
            raise RunFailure("skipped", rule.reason)
        if rule.kernels and "avx2" not in machine.cpu_features:
            raise RunFailure(
                "skipped", f"vLLM on the CPU needs Linux on x86-64 with AVX2, and this is {machine.cpu or machine.arch}"
            )


def default_dtype(engine: str, reference: bool, parameters: int, machine: Machine, device: str) -> str:
    """On a GPU only transformers applies LoRA in float32."""
    if device == "cpu":
        return "float32"
    memory = machine.gpus[0]["memory_mib"] * 2**20 if machine.gpus else 0
    return "float32" if reference and engine == "hf" and parameters * FLOAT32_BYTES <= memory else "float16"


def _context(spec: Spec, runs: list[Run]) -> int:
    """No token is shorter than a byte. A power of two keeps most changes to the cases from changing it."""
    longest = max(len(json.dumps(case.prompt, ensure_ascii=False).encode()) for case in spec.cases)
    tokens = longest + TEMPLATE_TOKENS + max(run.generation["max_new_tokens"] for run in runs)
    return max(1024, 1 << int(tokens - 1).bit_length())
