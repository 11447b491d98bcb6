"""Reads the facts about packages that their own metadata doesn't give.

They are in quirks.yaml, interpreted.yaml, gpu.yaml and images.yaml, whose comments explain each field.
"""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml
from packaging.specifiers import SpecifierSet

from lora_parity.core.cache import digest
from lora_parity.core.engines import families
from lora_parity.core.versions import comparable


@dataclass(frozen=True)
class Rule:
    """What some releases of a package need, or can't do, with the reason."""

    package: str
    reason: str
    versions: str = ""
    device: str | None = None
    require: Sequence[str] = ()
    constrain: Sequence[str] = ()
    exclude: Sequence[str] = ()
    env: Mapping[str, str] = field(default_factory=dict)
    shims: Sequence[str] = ()
    kernels: bool = False
    skip: bool = False
    dtypes: Sequence[str] = ()
    model_has: Sequence[str] = ()
    subject: str = ""
    setting: str = ""
    capability: str = ""
    one_adapter: bool = False
    plugin: str = ""
    too_old: bool = False
    options: Mapping[str, Any] = field(default_factory=dict)

    def applies(self, versions: Mapping[str, str | None], device: str) -> bool:
        """Returns whether the rule holds for these packages on this device.

        A version of None is one that is not known yet. Only a rule for all versions holds for it.
        """
        if self.package not in versions or self.device not in (None, device):
            return False
        if not self.versions:
            return True
        version = versions[self.package]
        return version is not None and SpecifierSet(self.versions).contains(comparable(version), prereleases=True)


@dataclass(frozen=True)
class Quirks:
    """The content of the four files. The fields up to `rules` are the keys of quirks.yaml."""

    settings: Mapping[str, Mapping[str, Sequence[str]]]
    built_with_torch: Sequence[str]
    training_libraries: Sequence[str]
    needs_nvcc: Sequence[str]
    drivers: Mapping[int, int]
    dated_by: Mapping[str, str]
    torch_stated_in: Mapping[str, str]
    wheels_only: Sequence[str]
    layers: Mapping[str, Sequence[str]]
    rules: Sequence[Rule]
    #: A digest of quirks.yaml and of the engines' packages, since both decide a lock.
    digest: str
    #: The rules of interpreted.yaml, for `kernels: triton`.
    interpreted: Sequence[Rule] = ()
    #: The rules of gpu.yaml.
    on_gpu: Sequence[Rule] = ()
    #: The rules of images.yaml, for cases with images.
    for_images: Sequence[Rule] = ()

    def applying(self, versions: Mapping[str, str | None], device: str, interpreted: bool = False) -> list[Rule]:
        """Returns the rules that hold for these packages on this device. `interpreted` is for `kernels: triton`."""
        rules = list(self.rules)
        if interpreted:
            rules += self.interpreted
        rules += self.on_gpu
        return [rule for rule in rules if rule.applies(versions, device)]

    def applying_to_images(self, versions: Mapping[str, str | None], device: str) -> list[Rule]:
        """Returns the further rules that hold for these packages on this device, where cases have images."""
        return [rule for rule in self.for_images if rule.applies(versions, device)]


@functools.cache
def quirks() -> Quirks:
    """Returns the content of the four files, which are read once."""
    content = _read("quirks.yaml")
    rules = [Rule(**fields) for fields in content["rules"]]
    return Quirks(
        **(content | {"rules": rules}),
        digest=digest(content | {"engines": _engine_packages()}),
        interpreted=[Rule(**fields) for fields in _read("interpreted.yaml")],
        on_gpu=[Rule(**fields, device="cuda") for fields in _read("gpu.yaml")],
        for_images=[Rule(**fields) for fields in _read("images.yaml")],
    )


def _read(name: str) -> Any:
    return yaml.safe_load(Path(__file__).with_name(name).read_bytes())


def _engine_packages() -> dict[str, dict[str, object]]:
    """Returns what each engine adds to a lock. Empty fields are left out, so that a new field changes no digest.

    So is an engine with programs, whose requests to the resolver name its requirements themselves.
    """
    engines = {}
    for engine, packages in families().items():
        if not packages.programs:
            engines[engine] = {name: value for name, value in vars(packages).items() if value}
    return engines
