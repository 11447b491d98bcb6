"""From a spec to runs: each with its lock and settings, or with the reason why it can't happen."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from lora_parity.cache import Cache
from lora_parity.devices import check_runnable, default_dtype
from lora_parity.environments.index import Index
from lora_parity.environments.lock import Lock, Target
from lora_parity.environments.pythons import python_choices
from lora_parity.environments.quirks import Rule, quirks
from lora_parity.environments.resolve import Resolver, Wish
from lora_parity.environments.wheels import Wheels
from lora_parity.errors import RunFailure
from lora_parity.events import Listener
from lora_parity.labels import labels
from lora_parity.ladder import needs_weights
from lora_parity.runtimes.base import Runtime
from lora_parity.runtimes.choose import choose_runtime
from lora_parity.runtimes.machine import host_machine
from lora_parity.sources.fetch import Source, Sources
from lora_parity.spec.builtin import LONG_TEXT_TOKENS
from lora_parity.spec.load import Spec
from lora_parity.spec.variants import Variant, expand

#: Tokens that a chat template may add to a case.
TEMPLATE_TOKENS = 128


@dataclass(frozen=True, eq=False)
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
    #: Whether it is the reference once more, run only to measure noise.
    twin: bool = False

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
    #: Whether any run may be in half precision.
    coarse: bool
    #: The reference comes first.
    runs: list[Run]

    @property
    def adapters(self) -> list[str | None]:
        """One for each cell of a run."""
        return [*self.spec.subject.adapters] or [None]


class Supply:
    """Where releases and commits come from."""

    def __init__(
        self, cache: Cache, listener: Listener, *, refresh: bool = False, wheel_urls: dict[str, str] | None = None
    ) -> None:
        self.cache = cache
        self.refresh = refresh
        self.index = Index(cache, refresh=refresh)
        self.wheels = Wheels(cache, listener, templates=wheel_urls, refresh=refresh)


class Planner:
    """Adds runs to a plan one at a time. `variants` are like those that will come; the first is the reference."""

    def __init__(self, spec: Spec, variants: list[Variant], supply: Supply, listener: Listener) -> None:
        cache, index, refresh = supply.cache, supply.index, supply.refresh
        self._sources = Sources(cache, listener, refresh=refresh)
        for variant in variants:
            _sources(spec, variant, self._sources)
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
        self.wheels = supply.wheels
        self.resolver = Resolver(cache, index, listener, refresh=refresh)
        self._pythons = python_choices(index, runtime.pythons(), [{}, *(variant.pins for variant in variants)])[0]
        spec = spec.on(device)
        coarse = any(v.axes.get("dtype", "float32" if device == "cpu" else None) != "float32" for v in variants)
        self.plan = Plan(spec, cache, index, runtime, device, _context(spec, variants), coarse, [])

    def wish(self, variant: Variant) -> Wish:
        """Raises RunFailure if a pinned commit has no wheel."""
        entry, plan = variant.side.entry, self.plan
        engines = tuple(sorted(set(entry.engine)))
        pins = self.wheels.pins(variant.pins)
        return Wish(engines, pins, tuple(entry.force), plan.device, needs_weights(plan.spec.checks))

    def targets(self, variant: Variant) -> list[Target]:
        open_choice = python_choices(self.plan.index, self._pythons, [variant.pins])[0]
        pythons = [variant.axes["python"]] if "python" in variant.axes else open_choice
        return [Target(python, self.plan.runtime.machine.platform) for python in pythons]

    def add(self, variant: Variant, label: str, find_lock: Callable[[], Lock] | None = None) -> Run:
        """`find_lock` takes the place of resolving the variant's own pins, and may raise RunFailure."""
        plan, machine = self.plan, self.plan.runtime.machine
        lock, rules, failure = None, [], None
        try:
            if find_lock:
                lock = find_lock()
            else:
                lock = self.resolver.lock(
                    self.wish(variant), self.targets(variant), label, _neighbour(variant, plan.runs)
                )
            lock = dataclasses.replace(lock, origins=self.wheels.origins)
            package = quirks().engines[variant.engine].package
            rules = quirks().applying({package: lock.pins[package]}, plan.device)
            check_runnable(variant, lock, rules, machine, plan.device)
            plan.runtime.base(lock.target.python)
        except RunFailure as error:
            failure = error
        model, tokenizer, adapters = _sources(plan.spec, variant, self._sources)
        reference = variant.side is plan.spec.reference
        dtype = variant.axes.get("dtype") or default_dtype(
            variant.engine, reference, model.parameters, machine, plan.device
        )
        weights = needs_weights(plan.spec.checks) or not quirks().engines[variant.engine].with_weights
        plan.runs.append(Run(variant, label, dtype, weights, model, tokenizer, adapters, lock, rules, failure))
        return plan.runs[-1]


def make_plan(spec: Spec, cache: Cache, listener: Listener, *, refresh: bool = False) -> Plan:
    if spec.reference is None:
        raise spec.document.error((), "`reference` is missing. Name the run whose answers count as right.")
    supply = Supply(cache, listener, refresh=refresh)
    variants = expand(spec, spec.reference, supply.index.meant_by)
    planner = Planner(spec, variants, supply, listener)
    for variant, label in zip(variants, labels(variants), strict=True):
        planner.add(variant, label)
    return planner.plan


def _sources(spec: Spec, variant: Variant, sources: Sources) -> tuple[Source, Source, dict[str, Source]]:
    subject = variant.side.subject
    # Synthetic adapters follow the spec's own model, so an entry's quantised copy of it gets the same ones.
    adapters = {name: sources.adapter(given, spec.subject.model) for name, given in subject.adapters.items()}
    return sources.get(subject.model, "model"), sources.get(subject.tokenizer, "tokenizer"), adapters


def _neighbour(variant: Variant, earlier: list[Run]) -> Lock | None:
    """The latest lock that was asked for the same things but for one package's version."""
    for run in reversed(earlier):
        other = run.variant
        alike = other.side.entry.engine == variant.side.entry.engine and other.pins.keys() == variant.pins.keys()
        if run.lock and alike and len(variant.pins.items() - other.pins.items()) <= 1:
            return run.lock
    return None


def _context(spec: Spec, variants: list[Variant]) -> int:
    """No token is shorter than a byte. A power of two keeps most changes to the cases from changing it."""
    cases = [*(spec.task or spec).cases, *spec.stress.cases]
    longest = max(len(json.dumps([case.prompt, case.choices], ensure_ascii=False).encode()) for case in cases)
    tokens = longest + TEMPLATE_TOKENS + max(variant.side.subject.generation["max_new_tokens"] for variant in variants)
    tokens = max(tokens, LONG_TEXT_TOKENS if spec.stress.long else 0)
    return max(1024, 1 << int(tokens - 1).bit_length())
