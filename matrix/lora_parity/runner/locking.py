"""Finds the lock of a variant, for this machine's platform and driver."""

import dataclasses
from collections.abc import Sequence

from lora_parity.core.checks import needs_weights
from lora_parity.core.engines import engine_type, family, is_script
from lora_parity.core.errors import RunFailure
from lora_parity.core.events import Listener
from lora_parity.envs.cuda import for_cuda
from lora_parity.envs.lock import Lock, Target, without
from lora_parity.envs.programs.resolver import ResolverWithPrograms
from lora_parity.envs.pythons import python_choices
from lora_parity.envs.quirks import quirks
from lora_parity.envs.resolve import LockRequest
from lora_parity.envs.runtimes.base import RuntimeFacts
from lora_parity.envs.wheels import PackageSources
from lora_parity.runner.existing import own_programs
from lora_parity.runner.gpu_needs import builds_for, check_wheels
from lora_parity.spec.load import Spec
from lora_parity.spec.variants import Variant
from lora_parity.spec.versions import with_cuda

#: The platform that every engine has wheels for.
LINUX = "x86_64-manylinux_2_36"


class LockFinder:
    """Turns what a variant asks for into a request to the resolver, and that into a lock.

    `variants` are like those that will be asked about, and decide which Python is tried first.
    """

    def __init__(
        self,
        spec: Spec,
        variants: Sequence[Variant],
        package_sources: PackageSources,
        runtime: RuntimeFacts,
        listener: Listener,
    ) -> None:
        self._spec = spec
        self._runtime = runtime
        self._index = package_sources.index
        self._wheels = package_sources.wheels
        self._cache = package_sources.cache
        self.resolver = ResolverWithPrograms(self._cache, self._index, listener, refresh=package_sources.refresh)
        # Every Python suits a set without pins, so the choices for that set are all of them, the best first.
        pin_sets = [{}, *(variant.pins for variant in variants)]
        self._ranked_pythons = python_choices(self._index, runtime.pythons(), pin_sets)[0]

    def request(self, variant: Variant, device: str) -> LockRequest:
        """Returns what the resolver is asked for. Raises RunFailure if a pinned commit has no wheel."""
        entry = variant.loaded_entry.entry
        families = sorted({family(engine, entry.packages) for engine in entry.engine})
        pins = self._wheels.pins(variant.pins) | self.targets(variant)[0].wheel_pins
        with_weights = needs_weights(self._spec.checks) or any(is_script(engine) for engine in entry.engine)
        extras = _packages_for_settings(variant, families) if with_weights else ()
        if self._spec.has_images:
            extras += tuple(package for engine in entry.engine for package in engine_type(engine).image_packages)
        own = own_programs(variant, self._cache)
        return LockRequest(
            tuple(families), pins, tuple(entry.force), device, with_weights, extras=extras, own_programs=own
        )

    def targets(self, variant: Variant) -> list[Target]:
        """Returns the targets to try in turn, one for each Python that the variant may run on."""
        pythons = python_choices(self._index, self._ranked_pythons, [variant.pins])[0]
        if "python" in variant.axes:
            pythons = [variant.axes["python"]]
        entry = variant.loaded_entry.entry
        cuda = variant.axes.get("cuda")
        indexes = _addresses_for(cuda, self._spec.file.indexes + entry.indexes)
        wheels = _addresses_for(cuda, entry.wheels)
        return [Target(python, self._runtime.machine.platform, indexes, wheels) for python in pythons]

    def resolve(
        self, variant: Variant, request: LockRequest, targets: list[Target], label: str, near: Lock | None = None
    ) -> Lock:
        """Returns the lock for a request, with the builds for the CUDA that the variant names, if it names one."""
        lock = self.resolver.lock(request, targets, label, near)
        if "cuda" in variant.axes:
            return for_cuda(self.resolver, request, lock, variant.axes["cuda"], label)
        return lock

    def for_this_machine(self, variant: Variant, device: str, label: str, near: Lock | None) -> Lock:
        """Returns the lock of the variant's own pins, which stays close to `near`.

        Raises RunFailure if there is none. If only this machine's platform is in the way, its status is `skipped`.
        """
        request = self.request(variant, device)
        targets = self.targets(variant)
        machine = self._runtime.machine
        check_wheels(request, targets[0])
        try:
            return self.resolve(variant, request, targets, label, near)
        except RunFailure as failure:
            on_usual_platform = machine.system == "Linux" and machine.arch == "x86_64"
            if failure.status != "unresolvable" or on_usual_platform:
                raise
        # If the pins conflict on every machine, this raises the failure that says so.
        usual_targets = [dataclasses.replace(target, platform=LINUX) for target in targets]
        self.resolve(variant, request, usual_targets, label)
        raise RunFailure(
            "skipped",
            f"its packages have no wheels for {machine.system} on {machine.arch}. Run it on Linux on x86-64, "
            "or give it `wheels` for this machine; `report` merges results from several machines",
        )

    def over_existing(self, variant: Variant, existing: Lock, device: str, label: str) -> Lock:
        """Returns the lock of the variant's own pins, laid over an environment that supplies torch.

        The training libraries are those that the pins would get anywhere, and not the environment's own, since a
        difference between the two may be the very fault. All other packages stay as they are there, if they can.
        """
        request = self.request(variant, device)
        with_torch = quirks().built_with_torch
        for package in request.extras:
            if package in with_torch and package not in existing.pins:
                raise RunFailure("unresolvable", f"its environment has no {package}, which must suit its torch")
        supplied = {package: pin for package, pin in existing.pins.items() if package in with_torch}
        held = without(existing.pins, [*with_torch, *quirks().training_libraries])
        request = dataclasses.replace(request, supplied=supplied, held=held, undated=tuple(held))
        return existing.under(self.resolver.lock(request, [existing.target], label))

    def for_this_driver(self, variant: Variant, lock: Lock, label: str) -> tuple[str, Lock] | None:
        """Returns the best CUDA that the driver can run and the lock has builds for, and the lock with those builds.

        Returns None if there is no such CUDA, or if the lock is that of an environment which exists.
        """
        if lock.existing:
            return None
        for cuda in builds_for(self._runtime.machine):
            try:
                return cuda, for_cuda(self.resolver, self.request(variant, "cuda"), lock, cuda, label)
            except RunFailure as failure:
                if failure.status != "unresolvable":
                    return None
        return None


def _packages_for_settings(variant: Variant, families: Sequence[str]) -> tuple[str, ...]:
    """Returns the further packages that these families of engines need for the variant's settings."""
    packages: set[str] = set()
    for name, value in variant.under("settings.").items():
        packages_by_family = quirks().settings.get(f"{name}={value}", {})
        for engine_family in families:
            packages.update(packages_by_family.get(engine_family, ()))
    return tuple(sorted(packages))


def _addresses_for(cuda: str | None, addresses: Sequence[str]) -> tuple[str, ...]:
    """Returns the addresses with `{cuda}` filled in. One that has it is only for the runs that name a CUDA."""
    usable = [address for address in addresses if cuda or "{cuda}" not in address]
    return tuple(with_cuda(address, cuda or "") for address in usable)
