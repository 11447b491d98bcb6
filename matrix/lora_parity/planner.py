"""Makes a plan from a spec."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Callable

from lora_parity.cache import Cache
from lora_parity.devices import check_gpu, check_runnable, default_dtype, gpus_needed
from lora_parity.environments.cuda import for_cuda
from lora_parity.environments.index import Index
from lora_parity.environments.lock import Lock, Target
from lora_parity.environments.pythons import python_choices
from lora_parity.environments.quirks import quirks
from lora_parity.environments.resolve import Resolver, Wish
from lora_parity.environments.wheels import Wheels
from lora_parity.errors import InputError, RunFailure
from lora_parity.events import Listener
from lora_parity.labels import labels
from lora_parity.ladder import needs_weights
from lora_parity.plan import Plan, Run
from lora_parity.runtimes.choose import choose_runtime
from lora_parity.runtimes.machine import host_machine
from lora_parity.sources.fetch import Source, Sources
from lora_parity.spec.builtin import LONG_TEXT_TOKENS
from lora_parity.spec.load import Spec
from lora_parity.spec.schema import is_script
from lora_parity.spec.variants import Variant, expand, family
from lora_parity.spec.versions import with_cuda

#: Tokens that a chat template may add to a case.
TEMPLATE_TOKENS = 128


class Supply:
    """Where releases and commits come from."""

    def __init__(
        self,
        spec: Spec,
        cache: Cache,
        listener: Listener,
        *,
        refresh: bool = False,
        wheel_urls: dict[str, str] | None = None,
    ) -> None:
        if refresh and cache.offline:
            raise InputError("--refresh asks the network again, so it can't go with --offline.")
        self.cache = cache
        self.refresh = refresh
        entries = [side.entry for side in filter(None, [spec.reference, *spec.matrix])]
        # One for each CUDA only has other builds of the same releases.
        others = [
            url
            for given in (spec.file.indexes, *(entry.indexes for entry in entries))
            for url in given
            if "{cuda}" not in url
        ]
        self.index = Index(cache, refresh=refresh, others=list(dict.fromkeys(others)))
        self.wheels = Wheels(cache, listener, templates=wheel_urls, refresh=refresh)


class Planner:
    """Adds runs to a plan one at a time. `variants` are like those that will come; the first is the reference."""

    def __init__(
        self, spec: Spec, variants: list[Variant], supply: Supply, listener: Listener, *, lenient: bool = False
    ) -> None:
        """With `lenient`, a model that the hub withholds fails its runs and not the plan."""
        cache, index, refresh = supply.cache, supply.index, supply.refresh
        self._sources = Sources(cache, listener, refresh=refresh, lenient=lenient)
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
            cuda_image=spec.file.cuda_image,
            pythons={variant.axes["python"] for variant in variants if "python" in variant.axes},
            refresh=refresh,
        )
        self.wheels = supply.wheels
        self.resolver = Resolver(cache, index, listener, refresh=refresh)
        self._pythons = python_choices(index, runtime.pythons(), [{}, *(variant.pins for variant in variants)])[0]
        spec = spec.on(device)
        coarse = any(_may_be_coarse(variant, device) for variant in variants)
        self.plan = Plan(spec, cache, index, runtime, device, _context(spec, variants), coarse, [])

    def _device(self, variant: Variant) -> str:
        return "cpu" if variant.engine == "openai" else "cuda" if "cuda" in variant.axes else self.plan.device

    def wish(self, variant: Variant) -> Wish:
        """Raises RunFailure if a pinned commit has no wheel."""
        entry = variant.side.entry
        engines = tuple(sorted({family(engine, entry) for engine in entry.engine}))
        pins = self.wheels.pins(variant.pins) | self.targets(variant)[0].wheel_pins
        weights = needs_weights(self.plan.spec.checks) or any(map(is_script, entry.engine))
        chosen = (quirks().settings.get(f"{name}={value}", {}) for name, value in variant.under("settings.").items())
        also = {package for needs in chosen for engine in engines for package in needs.get(engine, ()) if weights}
        return Wish(engines, pins, tuple(entry.force), self._device(variant), weights, extras=tuple(sorted(also)))

    def targets(self, variant: Variant) -> list[Target]:
        """An address with `{cuda}` in it is for the runs that name one."""
        open_choice = python_choices(self.plan.index, self._pythons, [variant.pins])[0]
        pythons = [variant.axes["python"]] if "python" in variant.axes else open_choice
        entry, cuda = variant.side.entry, variant.axes.get("cuda")
        indexes, wheels = (
            tuple(with_cuda(url, cuda or "") for url in given if cuda or "{cuda}" not in url)
            for given in (self.plan.spec.file.indexes + entry.indexes, entry.wheels)
        )
        return [Target(python, self.plan.runtime.machine.platform, indexes, wheels) for python in pythons]

    def lock(self, variant: Variant, wish: Wish, targets: list[Target], label: str, near: Lock | None = None) -> Lock:
        lock = self.resolver.lock(wish, targets, label, near)
        return for_cuda(self.resolver, wish, lock, variant.axes["cuda"], label) if "cuda" in variant.axes else lock

    def add(self, variant: Variant, label: str, find_lock: Callable[[], Lock] | None = None) -> Run:
        """`find_lock` takes the place of resolving the variant's own pins, and may raise RunFailure."""
        plan, machine, device = self.plan, self.plan.runtime.machine, self._device(variant)
        model, tokenizer, adapters = _sources(plan.spec, variant, self._sources)
        reference = variant.side is plan.spec.reference
        default = default_dtype(variant.engine, reference, model.parameters, machine, device)
        dtype = variant.axes.get("dtype", default)
        dtype = default if (variant.engine, dtype) == ("openai", "auto") else dtype
        lock, rules, failure = None, [], None
        try:
            if find_lock:
                lock = find_lock()
            else:
                lock = self.lock(
                    variant, self.wish(variant), self.targets(variant), label, _neighbour(variant, plan.runs)
                )
            lock = dataclasses.replace(lock, origins=self.wheels.origins)
            package = quirks().engines[variant.family].package
            rules = quirks().applying({package: lock.pins[package]}, device)
            for source in (model, tokenizer, *adapters.values()):
                if source.problem:
                    raise RunFailure("not_run", source.problem)
            gpus = gpus_needed(variant, dtype, model.parameters, machine, device)
            check_runnable(variant, lock, rules, machine, plan.device, gpus)
            plan.runtime.base(lock.target.python)
        except RunFailure as error:
            failure = _with_hardware(error, variant, plan)
        light = variant.engine == "openai" or (variant.engine == "hf" and not needs_weights(plan.spec.checks))
        plan.runs.append(
            Run(variant, label, device, dtype, not light, model, tokenizer, adapters, lock, rules, failure)
        )
        return plan.runs[-1]


def make_plan(spec: Spec, cache: Cache, listener: Listener, *, refresh: bool = False, lenient: bool = False) -> Plan:
    if spec.reference is None:
        raise spec.document.error((), "`reference` is missing. Name the run whose answers count as right.")
    supply = Supply(spec, cache, listener, refresh=refresh)
    variants = expand(spec, spec.reference, supply.index.meant_by)
    planner = Planner(spec, variants, supply, listener, lenient=lenient)
    for variant, label in zip(variants, labels(variants), strict=True):
        planner.add(variant, label)
    return planner.plan


def _with_hardware(failure: RunFailure, variant: Variant, plan: Plan) -> RunFailure:
    """A run that this machine could not make anyway is skipped, whatever else is in its way."""
    try:
        check_gpu(variant, plan.runtime.machine, plan.device)
    except RunFailure as lacking:
        if failure.status == "not_run":
            return RunFailure("skipped", f"{lacking}. Also, {failure}")
    return failure


def _may_be_coarse(variant: Variant, device: str) -> bool:
    default = "float32" if device == "cpu" and variant.engine != "openai" else None
    return variant.axes.get("dtype", default) != "float32" or bool(variant.axes.get("settings.autocast"))


def _sources(spec: Spec, variant: Variant, sources: Sources) -> tuple[Source, Source, dict[str, Source]]:
    subject = variant.side.subject
    # Synthetic adapters follow the spec's own model, so an entry's quantised copy of it gets the same ones.
    adapters = {name: sources.adapter(given, spec.subject.model) for name, given in subject.adapters.items()}
    return sources.get(subject.model, "model"), sources.get(subject.tokenizer, "tokenizer"), adapters


def _neighbour(variant: Variant, earlier: list[Run]) -> Lock | None:
    """The latest lock that was asked for the same things but for one package's version."""
    for run in reversed(earlier):
        other = run.variant
        alike = (
            other.axes.get("cuda") == variant.axes.get("cuda")
            and other.side.entry.engine == variant.side.entry.engine
            and other.pins.keys() == variant.pins.keys()
        )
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
