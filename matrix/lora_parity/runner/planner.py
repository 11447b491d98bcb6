"""Makes a plan from a spec."""

import dataclasses
import json
from collections import defaultdict
from collections.abc import Callable

from lora_parity.core.cache import Cache
from lora_parity.core.checks import needs_weights
from lora_parity.core.errors import RunFailure
from lora_parity.core.events import Listener
from lora_parity.core.threads import side_by_side
from lora_parity.envs.lock import Lock, Target
from lora_parity.envs.resolve import LockRequest
from lora_parity.envs.wheels import PackageSources
from lora_parity.models.fetch import Source, Sources
from lora_parity.models.processors import takes_images
from lora_parity.models.serving.views import Views
from lora_parity.runner.commands import servers_dtype, trimmed_command
from lora_parity.runner.devices import check_gpu, check_runnable, default_dtype, gpus_needed
from lora_parity.runner.existing import existing_locks, own_programs
from lora_parity.runner.gpu_needs import check_needs, half_dtype, why_driver_is_too_old
from lora_parity.runner.images import check_engine_takes_images, check_model_takes_images, image_tokens
from lora_parity.runner.kernels.choice import KernelChooser
from lora_parity.runner.locking import LockFinder
from lora_parity.runner.neighbours import Neighbours
from lora_parity.runner.plan import Plan, Run, labels
from lora_parity.runner.subjects import Subjects
from lora_parity.runner.worker import Executor
from lora_parity.spec.cases import LONG_TEXT_TOKENS, past_the_models_limits
from lora_parity.spec.load import Spec
from lora_parity.spec.serving.trimming import asked_dtype
from lora_parity.spec.variants import Variant, expand
from lora_parity.spec.versions import GIT

#: The number of tokens that a chat template may add to a case.
TEMPLATE_TOKENS = 128
#: Engines make room for at least this many tokens.
LEAST_CONTEXT = 1024
#: The number of locks that are resolved side by side.
RESOLVED_AT_ONCE = 8


def make_plan(
    spec: Spec, cache: Cache, executor: Executor, listener: Listener, *, refresh: bool = False, lenient: bool = False
) -> Plan:
    """Returns the plan with a run for the spec's reference and for each variant of its matrix."""
    if spec.reference is None:
        raise spec.document.error((), "`reference` is missing. Name the run whose answers count as right.")
    package_sources = PackageSources(spec, cache, listener, refresh=refresh)
    released_packages = []
    for loaded_entry in (spec.reference, *spec.matrix):
        for package, pins in loaded_entry.entry.packages.items():
            if not all(pin.startswith(GIT) for pin in pins):
                released_packages.append(package)
    package_sources.index.prefetch(released_packages)

    variants = expand(spec, spec.reference, package_sources.index.meant_by)
    planner = Planner(spec, variants, package_sources, executor, listener, lenient=lenient)
    planner.add_all(variants)
    return planner.plan


class Planner:
    """Adds runs to a plan, which starts with none.

    `variants` are like those that will be added, and the first is the reference.
    With `lenient`, a model that the hub withholds fails its runs and not the plan.
    """

    def __init__(
        self,
        spec: Spec,
        variants: list[Variant],
        package_sources: PackageSources,
        executor: Executor,
        listener: Listener,
        *,
        lenient: bool = False,
    ) -> None:
        for note in spec.notes:
            listener.note(note)
        cache = package_sources.cache
        consolidated = any(variant.engine_row.prefers_consolidated for variant in variants)
        sources = Sources(cache, listener, refresh=package_sources.refresh, lenient=lenient, consolidated=consolidated)

        # A wrong name of a model or an environment is told before any runtime is looked for.
        models = [sources.get(variant.loaded_entry.subject.model, "config") for variant in variants]
        check_model_takes_images(spec, models[0])
        self._existing_locks = existing_locks(spec, variants, cache)

        named_pythons = {variant.axes["python"] for variant in variants if "python" in variant.axes}
        runtime, device = executor.settle(named_pythons)
        spec = _settled_for_device(spec, device, reference_model=models[0])

        self._listener = listener
        self._locks = LockFinder(spec, variants, package_sources, runtime, listener)
        self._neighbours = Neighbours()
        #: The identities of the variants that the driver is too old for, and that run on the CPU.
        self._moved_to_cpu: set[str] = set()
        self.wheels = package_sources.wheels
        self.resolver = self._locks.resolver
        context = _context_tokens(spec, variants, models[0])
        views = Views(sources, cache)
        self.plan = Plan(spec, cache, package_sources.index, runtime, device, context, False, views, runs=[])

        # The subjects need the plan's machine, and `expects_coarse` needs the subjects.
        self._subjects = Subjects(variants, sources, lambda: self.plan, listener, lenient=lenient)
        self._kernels = KernelChooser(spec)
        expects_coarse = any(self._may_be_coarse(variant) for variant in variants)
        self.plan = dataclasses.replace(self.plan, expects_coarse=expects_coarse)

    def add(self, variant: Variant, label: str, find_lock: Callable[[], Lock] | None = None) -> Run:
        """Adds the variant's run to the plan, and returns it.

        `find_lock` takes the place of resolving the variant's own pins, and may raise RunFailure.
        """
        self._neighbours.add(variant)
        run = self._make_run(variant, label, find_lock)
        self.plan.runs.append(run)
        return run

    def add_all(self, variants: list[Variant]) -> None:
        """Adds a run for each variant, in their order. Locks that can't depend on each other are found side by side."""
        variants = [self._with_installed_version(variant) for variant in variants]
        run_labels = labels(variants)
        positions_by_depth: dict[int, list[int]] = defaultdict(list)
        for position, variant in enumerate(variants):
            depth = self._neighbours.add(variant)
            positions_by_depth[depth].append(position)

        def make_run(position: int) -> Run:
            return self._make_run(variants[position], run_labels[position])

        runs: dict[int, Run] = {}
        for depth in sorted(positions_by_depth):
            positions = positions_by_depth[depth]
            made = side_by_side(make_run, positions, RESOLVED_AT_ONCE)
            runs.update(zip(positions, made, strict=True))
        self.plan.runs.extend(runs[position] for position in range(len(variants)))

    def outlines(self, variants: list[Variant]) -> list[Run]:
        """Returns the variants' runs as far as they are known without a lock. They are not added to the plan."""
        variants = [self._with_installed_version(variant) for variant in variants]
        return list(map(self._run_without_lock, variants, labels(variants)))

    def request(self, variant: Variant) -> LockRequest:
        """Returns what the resolver is asked for. Raises RunFailure if a pinned commit has no wheel."""
        return self._locks.request(variant, self._device(variant))

    def targets(self, variant: Variant) -> list[Target]:
        """Returns the targets to try in turn, one for each Python that the variant may run on."""
        return self._locks.targets(variant)

    def lock(
        self, variant: Variant, request: LockRequest, targets: list[Target], label: str, near: Lock | None = None
    ) -> Lock:
        """Returns the lock for a request, with the builds for the CUDA that the variant names, if it names one."""
        return self._locks.resolve(variant, request, targets, label, near)

    def _device(self, variant: Variant) -> str:
        """Returns the device that the variant runs on, which need not be the plan's."""
        if variant.engine_row.remote or self._kernels.needs_cpu(variant) or variant.identity in self._moved_to_cpu:
            return "cpu"
        if "cuda" in variant.axes:
            return "cuda"
        return self.plan.device

    def _may_be_coarse(self, variant: Variant) -> bool:
        """Returns whether the variant may compute in half precision, as far as is known before it has a lock."""
        deployment = variant.loaded_entry.deployment
        named_dtype = variant.axes.get("dtype") or (deployment and asked_dtype(deployment.command))
        if named_dtype:
            in_float32 = named_dtype == "float32"
        else:
            in_float32 = self.plan.device == "cpu" and not variant.engine_row.remote
        if not in_float32 or variant.axes.get("settings.autocast") or variant.engine_row.rounds_to:
            return True
        return self._kernels.may_be_coarse(variant, self._subjects.of(variant), self._device(variant))

    def _with_installed_version(self, variant: Variant) -> Variant:
        """Returns the variant with its engine's version, if it runs programs or an environment that exist."""
        if programs := own_programs(variant, self.plan.cache):
            return dataclasses.replace(variant, installed=programs.version)
        if not variant.environment or variant.has_overlay:
            return variant
        lock = self._existing_locks[variant.environment, variant.package]
        return dataclasses.replace(variant, installed=lock.pins[variant.package])

    def _make_run(self, variant: Variant, label: str, find_lock: Callable[[], Lock] | None = None) -> Run:
        """Returns the variant's run. One that can't happen has its failure, and its lock if it got that far."""
        run = self._run_without_lock(variant, label)
        try:
            check_engine_takes_images(self.plan.spec, variant)
            lock = find_lock() if find_lock else self._find_lock(run)
            if self._device(variant) != run.device:
                # The driver is too old for it, so it is planned again for the CPU.
                return self._make_run(variant, label)
            lock = dataclasses.replace(lock, origins=self.wheels.origins)
            if not lock.existing:
                self._neighbours.resolved(variant, lock)
            run = self._with_lock(run, lock)
            self._check(run, lock)
        except RunFailure as failure:
            return dataclasses.replace(run, failure=_with_lacking_gpu(failure, variant, self.plan))
        return run

    def _run_without_lock(self, variant: Variant, label: str) -> Run:
        """Returns as much of the run as the spec and the machine decide."""
        device = self._device(variant)
        subject = self._subjects.of(variant)
        dtype = self._dtype(variant, subject.model, device)
        tokenizer_is_enough = variant.engine_row.training_library and not needs_weights(self.plan.spec.checks)
        loads_weights = not (variant.engine_row.remote or tokenizer_is_enough)
        return Run(variant, label, device, dtype, loads_weights, subject, self._kernels.without_lock(variant))

    def _dtype(self, variant: Variant, model: Source, device: str) -> str:
        """Returns the dtype that the variant names, or else the default for its engine, model and device."""
        is_reference = variant.loaded_entry is self.plan.spec.reference
        default = default_dtype(variant.engine, is_reference, model.parameters, self.plan.runtime.machine, device)
        if default == "float16":
            default = half_dtype(model.config())
        default = variant.engine_row.rounds_to or default
        if deployment := variant.loaded_entry.deployment:
            default = servers_dtype(deployment, model, self.plan.runtime.machine, device)
        dtype: str = variant.axes.get("dtype", default)
        if variant.engine_row.remote and dtype == "auto":
            return default
        return dtype

    def _find_lock(self, run: Run) -> Lock:
        """Returns the lock of the run's existing environment, or else of its pins. Raises RunFailure."""
        variant = run.variant
        if variant.environment:
            lock = self._existing_locks[variant.environment, variant.package]
            if variant.has_overlay:
                lock = self._locks.over_existing(variant, lock, run.device, run.label)
        else:
            lock = self._locks.for_this_machine(variant, run.device, run.label, self._neighbours.lock_near(variant))
        if run.device == "cuda" and "cuda" not in variant.axes:
            return self._suited_to_driver(run, lock)
        return lock

    def _suited_to_driver(self, run: Run, lock: Lock) -> Lock:
        """Returns the lock, with the builds for an older CUDA if the driver needs that.

        If there are none, and the spec leaves the device open, the variant is moved to the CPU.
        """
        problem = why_driver_is_too_old(lock.cuda, self.plan.runtime.machine)
        if not problem:
            return lock
        older = self._locks.for_this_driver(run.variant, lock, run.label)
        if older:
            cuda, older_lock = older
            self._listener.note(f"{run.label}: {problem}, so it takes the build for CUDA {cuda}.")
            return older_lock
        if self.plan.spec.file.device == "auto":
            self._listener.note(f"{run.label}: {problem}. No other build can be had, so it runs on the CPU.")
            self._moved_to_cpu.add(run.variant.identity)
        return lock

    def _with_lock(self, run: Run, lock: Lock) -> Run:
        """Returns the run with its lock, and with the kernels and the dtype that follow from its engine's version."""
        variant = run.variant
        kernels = self._kernels.choose(variant, lock.pins[variant.package], run.subject, run.device)
        dtype = run.dtype
        if kernels.default_dtype and "dtype" not in variant.axes:
            dtype = kernels.default_dtype
        run = dataclasses.replace(run, lock=lock, kernels=kernels, dtype=dtype)
        return dataclasses.replace(run, command=trimmed_command(run, self.plan.runtime.machine))

    def _check(self, run: Run, lock: Lock) -> None:
        """Raises RunFailure if the run's subject, machine, kernels or runtime can't do it."""
        variant = run.variant
        machine = self.plan.runtime.machine
        run.subject.check(variant)
        gpu_count = gpus_needed(variant, run.dtype, run.model.parameters, machine, run.device)
        offered_device = "cpu" if variant.identity in self._moved_to_cpu else self.plan.device
        check_runnable(variant, lock, run.rules, machine, offered_device, gpu_count)
        runtime = self.plan.runtime_of(lock)
        check_needs(run, machine, runtime)
        run.kernels.check(variant, run.dtype)
        # This raises if the runtime lacks that Python.
        runtime.base(lock.target.python)


def _settled_for_device(spec: Spec, device: str, reference_model: Source) -> Spec:
    """Returns the spec that all runs follow: with the checks for this device, and long cases that suit the model."""
    spec = spec.on_device(device)
    if "image" not in spec.checks and needs_weights(spec.checks) and takes_images(reference_model.config()):
        spec = dataclasses.replace(spec, left_out=[*spec.left_out, "image"])
    if spec.stress.long and needs_weights(spec.checks):
        stress = past_the_models_limits(spec.stress, reference_model.config())
        return dataclasses.replace(spec, stress=stress)
    return spec


def _with_lacking_gpu(failure: RunFailure, variant: Variant, plan: Plan) -> RunFailure:
    """Returns the failure to report. A run that needs a GPU which is lacking is skipped, rather than not run."""
    try:
        check_gpu(variant, plan.runtime.machine, plan.device)
    except RunFailure as lacking:
        if failure.status == "not_run":
            return RunFailure("skipped", f"{lacking}. Also, {failure}")
    return failure


def _context_tokens(spec: Spec, variants: list[Variant], model: Source) -> int:
    """Returns the number of tokens that the engines must make room for.

    No token is shorter than a byte, so a case's bytes bound its tokens. Rounding up to a power of two keeps most
    changes to the cases from changing the result.
    """
    cases = [*(spec.task or spec).cases, *spec.stress.cases]
    if spec.task:
        # The built-in cases with images are no part of a task.
        cases += [case for case in spec.cases if case.images]
    longest_case = 0
    for case in cases:
        text = json.dumps([case.prompt, case.choices], ensure_ascii=False)
        longest_case = max(longest_case, len(text.encode()) + image_tokens(case, model))
    most_new_tokens = max(variant.loaded_entry.subject.generation["max_new_tokens"] for variant in variants)
    tokens = longest_case + TEMPLATE_TOKENS + most_new_tokens
    if spec.stress.long:
        tokens = max(tokens, LONG_TEXT_TOKENS, max(spec.stress.long.values()) + 1)
    power_of_two = 1 << int(tokens - 1).bit_length()
    return max(LEAST_CONTEXT, power_of_two)
