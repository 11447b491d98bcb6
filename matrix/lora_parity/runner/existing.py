"""Looks into the environments that a spec names, before any run."""

from collections.abc import Iterable

from packaging.requirements import Requirement

from lora_parity.core.cache import Cache
from lora_parity.core.checks import needs_weights
from lora_parity.core.engines import families
from lora_parity.envs.lock import Lock
from lora_parity.envs.runtimes.existing import look_into
from lora_parity.spec.environments import Environment
from lora_parity.spec.load import Spec
from lora_parity.spec.variants import Variant


def existing_locks(spec: Spec, variants: Iterable[Variant], cache: Cache) -> dict[tuple[Environment, str], Lock]:
    """For each environment and engine's package. Raises InputError if one can't run its entry."""
    locks = {}
    for variant in variants:
        if environment := variant.environment:
            if spec.file.executor != "local":
                raise environment.error("is on this machine, so it can't be run on a cluster")
            if (key := (environment, variant.package)) not in locks:
                locks[key] = look_into(cache, environment, [variant.package])
            _check(spec, variant, environment, locks[key].pins)
    return locks


def _check(spec: Spec, variant: Variant, environment: Environment, pins: dict[str, str]) -> None:
    packages = families()[variant.family]
    needed = [variant.package]
    if variant.kind.training_library and needs_weights(spec.checks):
        needed += ["torch", *["peft"] * bool(variant.side.subject.adapters)]
    if lacking := [name for name in needed if name not in pins]:
        raise environment.error(f"has no {lacking[0]}, which {variant.engine} needs. Nothing is ever installed into it")
    for least in map(Requirement, (*packages.requires, *packages.with_weights)):
        if least.name in needed and not least.specifier.contains(pins[least.name], prereleases=True):
            raise environment.error(f"has {least.name} {pins[least.name]}, and this tool needs {least}")
