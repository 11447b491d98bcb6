"""Makes a plan from a spec."""

import dataclasses
import json
import threading
from collections import defaultdict
from collections.abc import Callable, Hashable

from lora_parity.core.cache import Cache
from lora_parity.core.checks import needs_weights
from lora_parity.core.engines import family, is_script
from lora_parity.core.errors import RunFailure
from lora_parity.core.events import Listener
from lora_parity.core.threads import side_by_side
from lora_parity.envs.index import python_choices
from lora_parity.envs.lock import Lock, Target
from lora_parity.envs.quirks import quirks
from lora_parity.envs.resolve import LockRequest, Resolver, for_cuda
from lora_parity.envs.wheels import PackageSources
from lora_parity.models.fetch import Sources
from lora_parity.runner.devices import check_gpu, check_runnable, default_dtype, gpus_needed
from lora_parity.runner.existing import existing_locks
from lora_parity.runner.gpu_needs import builds_for, check_needs, check_wheels, half_dtype, old_driver
from lora_parity.runner.kernels.choice import KernelChooser
from lora_parity.runner.plan import Plan, Run, labels
from lora_parity.runner.subjects import Subjects
from lora_parity.runner.worker import Executor
from lora_parity.spec.cases import LONG_TEXT_TOKENS, past_the_models_limits
from lora_parity.spec.load import Spec
from lora_parity.spec.variants import Variant, expand
from lora_parity.spec.versions import GIT, with_cuda


class Neighbours:
    """Finds the earlier run whose lock a new one should stay close to.

    Two variants are neighbours if they ask for the same things, but for one package's version.
    """

    def __init__(self) -> None:
        self._adding = threading.Lock()
        self._variants: list[Variant] = []
        self._lines: dict[Hashable, list[int]] = defaultdict(list)
        #: For each variant's id: its number, and each line that it is on with how many came before it there.
        self._places: dict[int, tuple[int, list[tuple[list[int], int]]]] = {}
        self._depths: list[int] = []
        self._locks: dict[int, Lock] = {}

    def add(self, variant: Variant) -> int:
        """Returns its depth, which is greater than that of every earlier neighbour."""
        pins, kind = variant.pins, (variant.axes.get("cuda"), *variant.side.entry.engine)
        keys = [(kind, name, frozenset(pins.items() - {(name, pins.get(name))})) for name in pins or [""]]
        with self._adding:
            number, lines = len(self._variants), [self._lines[key] for key in keys]
            self._variants.append(variant)
            self._places[id(variant)] = number, [(line, len(line)) for line in lines]
            self._depths.append(1 + max((self._depths[line[-1]] for line in lines if line), default=0))
            for line in lines:
                line.append(number)
            return self._depths[number]

    def resolved(self, variant: Variant, lock: Lock) -> None:
        self._locks[self._places[id(variant)][0]] = lock

    def lock_near(self, variant: Variant) -> Lock | None:
        """That of the latest earlier neighbour which has one."""
        latest = (
            next((line[at] for at in reversed(range(before)) if line[at] in self._locks), -1)
            for line, before in self._places[id(variant)][1]
        )
        return self._locks.get(max(latest))


#: Tokens that a chat template may add to a case.
TEMPLATE_TOKENS = 128
RESOLVED_AT_ONCE = 8
#: The platform that every engine has wheels for.
LINUX = "x86_64-manylinux_2_36"


class Planner:
    """Adds runs to a plan one at a time. `variants` are like those that will come; the first is the reference."""

    def __init__(
        self,
        spec: Spec,
        variants: list[Variant],
        package_sources: PackageSources,
        executor: Executor,
        listener: Listener,
        *,
        lenient: bool = False,
        alike: bool = False,
    ) -> None:
        """With `lenient`, a model that the hub withholds fails its runs and not the plan.

        With `alike`, all runs of an engine take the same kind of kernels, so that only their packages differ.
        """
        for note in spec.notes:
            listener.note(note)
        cache, index, refresh = package_sources.cache, package_sources.index, package_sources.refresh
        consolidated = any(variant.kind.prefers_consolidated for variant in variants)
        sources = Sources(cache, listener, refresh=refresh, lenient=lenient, consolidated=consolidated)
        # A wrong model's name is told before any runtime is looked for.
        models = [sources.get(variant.side.subject.model, "config") for variant in variants]
        self._existing = existing_locks(spec, variants, cache)
        runtime, device = executor.settle({variant.axes["python"] for variant in variants if "python" in variant.axes})
        self._neighbours = Neighbours()
        self.wheels = package_sources.wheels
        self.resolver = Resolver(cache, index, listener, refresh=refresh)
        self._pythons = python_choices(index, runtime.pythons(), [{}, *(variant.pins for variant in variants)])[0]
        spec = spec.on(device)
        if spec.stress.long and needs_weights(spec.checks):
            spec = dataclasses.replace(spec, stress=past_the_models_limits(spec.stress, models[0].config()))
        #: The identities of the variants that the driver is too old for, and that run on the CPU.
        self._moved_to_cpu: set[str] = set()
        self._listener = listener
        self.plan = Plan(spec, cache, index, runtime, device, _context(spec, variants), False, [])
        self._subjects = Subjects(variants, sources, lambda: self.plan, listener, lenient=lenient)
        kept_alike = variants if alike and device == "cpu" else []
        self._kernels = KernelChooser(spec, [(variant, self._subjects.of(variant)) for variant in kept_alike])
        coarse = any(_may_be_coarse(variant, device) or self._kernels.may_be_coarse(variant) for variant in variants)
        self.plan = dataclasses.replace(self.plan, expects_coarse=coarse)

    def _device(self, variant: Variant) -> str:
        on_cpu = variant.kind.remote or self._kernels.needs_cpu(variant)
        on_cpu = on_cpu or variant.identity in self._moved_to_cpu
        return "cpu" if on_cpu else "cuda" if "cuda" in variant.axes else self.plan.device

    def request(self, variant: Variant) -> LockRequest:
        """Raises RunFailure if a pinned commit has no wheel."""
        entry = variant.side.entry
        engines = tuple(sorted({family(engine, entry.packages) for engine in entry.engine}))
        pins = self.wheels.pins(variant.pins) | self.targets(variant)[0].wheel_pins
        weights = needs_weights(self.plan.spec.checks) or any(map(is_script, entry.engine))
        chosen = (quirks().settings.get(f"{name}={value}", {}) for name, value in variant.under("settings.").items())
        also = {package for needs in chosen for engine in engines for package in needs.get(engine, ()) if weights}
        return LockRequest(
            engines, pins, tuple(entry.force), self._device(variant), weights, extras=tuple(sorted(also))
        )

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

    def lock(
        self, variant: Variant, request: LockRequest, targets: list[Target], label: str, near: Lock | None = None
    ) -> Lock:
        lock = self.resolver.lock(request, targets, label, near)
        return for_cuda(self.resolver, request, lock, variant.axes["cuda"], label) if "cuda" in variant.axes else lock

    def add(self, variant: Variant, label: str, find_lock: Callable[[], Lock] | None = None) -> Run:
        """`find_lock` takes the place of resolving the variant's own pins, and may raise RunFailure."""
        self._neighbours.add(variant)
        run = self._run(variant, label, find_lock)
        self.plan.runs.append(run)
        return run

    def add_all(self, variants: list[Variant]) -> None:
        """Those whose locks can't depend on each other's are resolved side by side."""
        variants = list(map(self._with_version, variants))
        named = list(zip(variants, labels(variants), strict=True))
        waves: dict[int, list[tuple[Variant, str]]] = {}
        for variant, label in named:
            waves.setdefault(self._neighbours.add(variant), []).append((variant, label))
        done = (side_by_side(lambda pair: self._run(*pair), waves[depth], RESOLVED_AT_ONCE) for depth in sorted(waves))
        runs = {id(run.variant): run for wave in done for run in wave}
        self.plan.runs.extend(runs[id(variant)] for variant in variants)

    def _with_version(self, variant: Variant) -> Variant:
        lock = variant.environment and self._existing[variant.environment, variant.package]
        return dataclasses.replace(variant, installed=lock.pins[variant.package]) if lock else variant

    def _own_lock(self, variant: Variant, label: str) -> Lock:
        if variant.environment:
            return self._existing[variant.environment, variant.package]
        request, targets, machine = self.request(variant), self.targets(variant), self.plan.runtime.machine
        check_wheels(request, targets[0])
        try:
            return self.lock(variant, request, targets, label, self._neighbours.lock_near(variant))
        except RunFailure as failure:
            if failure.status != "unresolvable" or (machine.system, machine.arch) == ("Linux", "x86_64"):
                raise
        # If the pins conflict on any machine, this says so.
        self.lock(variant, request, [dataclasses.replace(target, platform=LINUX) for target in targets], label)
        raise RunFailure(
            "skipped",
            f"its packages have no wheels for {machine.system} on {machine.arch}. Run it on Linux on x86-64, "
            "or give it `wheels` for this machine; `report` merges results from several machines",
        )

    def _run(self, variant: Variant, label: str, find_lock: Callable[[], Lock] | None = None) -> Run:
        plan, machine, device = self.plan, self.plan.runtime.machine, self._device(variant)
        subject = self._subjects.of(variant)
        model = subject.model
        default = default_dtype(variant.engine, variant.side is plan.spec.reference, model.parameters, machine, device)
        default = half_dtype(model.config()) if default == "float16" else default
        dtype = variant.axes.get("dtype", default)
        dtype = default if variant.kind.remote and dtype == "auto" else dtype
        light = variant.kind.remote or (variant.kind.training_library and not needs_weights(plan.spec.checks))
        run = Run(variant, label, device, dtype, not light, subject, self._kernels.without_lock(variant))
        try:
            lock = find_lock() if find_lock else self._own_lock(variant, label)
            if device == "cuda" and not find_lock and (why := old_driver(lock.cuda, machine)):
                lock = self._for_driver(variant, label, lock, why)
            if self._device(variant) != device:
                return self._run(variant, label)
            lock = dataclasses.replace(lock, origins=self.wheels.origins)
            if not lock.existing:
                self._neighbours.resolved(variant, lock)
            kernels = self._kernels.choose(variant, lock.pins[variant.package], subject, device)
            if kernels.default_dtype and "dtype" not in variant.axes:
                dtype = kernels.default_dtype
            run = dataclasses.replace(run, lock=lock, kernels=kernels, dtype=dtype)
            subject.check(variant)
            gpus = gpus_needed(variant, run.dtype, model.parameters, machine, device)
            check_runnable(
                variant,
                lock,
                run.rules,
                machine,
                "cpu" if variant.identity in self._moved_to_cpu else plan.device,
                gpus,
            )
            check_needs(run, machine, plan.runtime_of(lock))
            kernels.check(variant, dtype)
            plan.runtime_of(lock).base(lock.target.python)
        except RunFailure as error:
            return dataclasses.replace(run, failure=_with_hardware(error, variant, plan))
        return run

    def _for_driver(self, variant: Variant, label: str, lock: Lock, why: str) -> Lock:
        """A build that the driver can run. If there is none, and the spec leaves the device open, it takes the CPU."""
        if "cuda" in variant.axes:
            return lock
        for cuda in [] if lock.existing else builds_for(self.plan.runtime.machine):
            try:
                found = for_cuda(self.resolver, self.request(variant), lock, cuda, label)
            except RunFailure as failure:
                if failure.status == "unresolvable":
                    continue
                break
            self._listener.note(f"{label}: {why}, so it takes the build for CUDA {cuda}.")
            return found
        if self.plan.spec.file.device == "auto":
            self._listener.note(f"{label}: {why}. No other build can be had, so it runs on the CPU.")
            self._moved_to_cpu.add(variant.identity)
        return lock


def make_plan(
    spec: Spec, cache: Cache, executor: Executor, listener: Listener, *, refresh: bool = False, lenient: bool = False
) -> Plan:
    if spec.reference is None:
        raise spec.document.error((), "`reference` is missing. Name the run whose answers count as right.")
    package_sources = PackageSources(spec, cache, listener, refresh=refresh)
    pinned = (pair for side in (spec.reference, *spec.matrix) for pair in side.entry.packages.items())
    package_sources.index.prefetch(
        name for name, values in pinned if not all(value.startswith(GIT) for value in values)
    )
    variants = expand(spec, spec.reference, package_sources.index.meant_by)
    planner = Planner(spec, variants, package_sources, executor, listener, lenient=lenient)
    planner.add_all(variants)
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
    default = "float32" if device == "cpu" and not variant.kind.remote else None
    return variant.axes.get("dtype", default) != "float32" or bool(variant.axes.get("settings.autocast"))


def _context(spec: Spec, variants: list[Variant]) -> int:
    """No token is shorter than a byte. A power of two keeps most changes to the cases from changing it."""
    cases = [*(spec.task or spec).cases, *spec.stress.cases]
    longest = max(len(json.dumps([case.prompt, case.choices], ensure_ascii=False).encode()) for case in cases)
    tokens = longest + TEMPLATE_TOKENS + max(variant.side.subject.generation["max_new_tokens"] for variant in variants)
    tokens = max(
        tokens, LONG_TEXT_TOKENS if spec.stress.long else 0, *(length + 1 for length in spec.stress.long.values())
    )
    return max(1024, 1 << int(tokens - 1).bit_length())
