"""Looks into the environments that a spec names, before any run."""

from collections.abc import Iterable

from packaging.requirements import Requirement

from lora_parity.core.cache import Cache
from lora_parity.core.checks import needs_weights
from lora_parity.core.engines import families
from lora_parity.core.runtimes import HOST_RUNTIME
from lora_parity.core.versions import comparable
from lora_parity.envs.lock import Lock
from lora_parity.envs.locked_programs import OwnPrograms
from lora_parity.envs.programs.own import look_at_programs
from lora_parity.envs.runtimes.existing import look_into
from lora_parity.spec.environments import Environment
from lora_parity.spec.load import Spec
from lora_parity.spec.variants import Variant


def existing_locks(spec: Spec, variants: Iterable[Variant], cache: Cache) -> dict[tuple[Environment, str], Lock]:
    """Returns what the variants' existing environments have installed, by environment and engine's package.

    Raises InputError if one of them can't run its entry.
    """
    locks = {}
    for variant in variants:
        _check_own_programs(spec, variant, cache)
        environment = variant.environment
        if not environment:
            continue
        if spec.file.executor != "local":
            raise environment.error("is on this machine, so it can't be run on a cluster")
        key = (environment, variant.package)
        if key not in locks:
            locks[key] = look_into(cache, environment, ["torch" if variant.has_overlay else variant.package])
        _check_installed(spec, variant, environment, locks[key].pins)
    return locks


def own_programs(variant: Variant, cache: Cache) -> OwnPrograms | None:
    """Returns the user's programs that the variant runs, if it names any. Raises InputError if they can't be used."""
    if not variant.programs:
        return None
    return look_at_programs(cache, variant.programs, families()[variant.family])


def _check_own_programs(spec: Spec, variant: Variant, cache: Cache) -> None:
    if not variant.programs:
        return
    if spec.file.executor != "local":
        raise variant.programs.error("is on this machine, so it can't be run on a cluster")
    if spec.file.runtime not in ("auto", HOST_RUNTIME):
        raise variant.programs.error(f"needs this machine's libraries, so it takes `--runtime {HOST_RUNTIME}`")
    own_programs(variant, cache)


def _check_installed(spec: Spec, variant: Variant, environment: Environment, installed: dict[str, str]) -> None:
    """Raises InputError if a package that the variant needs is missing from the environment, or too old."""
    needed = _needed_packages(spec, variant)
    for name in needed:
        if name not in installed:
            raise environment.error(f"has no {name}, which {variant.engine} needs. Nothing is ever installed into it")

    packages = families()[variant.family]
    for text in (*packages.requires, *packages.with_weights):
        requirement = Requirement(text)
        if requirement.name not in needed:
            continue
        version = installed[requirement.name]
        if not requirement.specifier.contains(comparable(version), prereleases=True):
            raise environment.error(f"has {requirement.name} {version}, and this tool needs {requirement}")


def _needed_packages(spec: Spec, variant: Variant) -> list[str]:
    if variant.has_overlay:
        return ["torch"]
    needed = [variant.package]
    if variant.engine_row.training_library and needs_weights(spec.checks):
        needed.append("torch")
        if variant.loaded_entry.subject.adapters:
            needed.append("peft")
    return needed
