"""Reads quirks.yaml, interpreted.yaml and gpu.yaml."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import yaml
from packaging.specifiers import SpecifierSet

from lora_parity.core.cache import digest
from lora_parity.core.engines import families

FILES = ("quirks.yaml", "interpreted.yaml", "gpu.yaml")


@dataclass(frozen=True)
class Rule:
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
    miniature: bool = False
    setting: str = ""
    capability: str = ""
    one_adapter: bool = False
    plugin: str = ""

    def applies(self, versions: Mapping[str, str | None], device: str) -> bool:
        """A version of None is one that is not known yet."""
        if self.package not in versions or self.device not in (None, device):
            return False
        version = versions[self.package]
        return not self.versions or (version is not None and SpecifierSet(self.versions).contains(version, True))


@dataclass(frozen=True)
class Quirks:
    settings: Mapping[str, Mapping[str, Sequence[str]]]
    built_with_torch: Sequence[str]
    needs_nvcc: Sequence[str]
    drivers: Mapping[int, int]
    dated_by: Mapping[str, str]
    torch_stated_in: Mapping[str, str]
    wheels_only: Sequence[str]
    layers: Mapping[str, Sequence[str]]
    rules: Sequence[Rule]
    #: Of these and of the engines' packages, since both decide a lock.
    digest: str
    #: The rules for `kernels: triton`, which needs nothing of what the others skip a release for.
    interpreted: Sequence[Rule] = ()
    on_gpu: Sequence[Rule] = ()

    def applying(self, versions: Mapping[str, str | None], device: str, interpreted: bool = False) -> list[Rule]:
        rules = [*(rule for rule in self.rules if not rule.skip), *self.interpreted] if interpreted else self.rules
        return [rule for rule in (*rules, *self.on_gpu) if rule.applies(versions, device)]


@functools.cache
def quirks() -> Quirks:
    data, more, on_gpu = (yaml.safe_load(Path(__file__).with_name(name).read_bytes()) for name in FILES)
    engines = {name: {key: value for key, value in vars(own).items() if value} for name, own in families().items()}
    rules = [Rule(**rule) for rule in data["rules"]]
    return Quirks(
        **(data | {"rules": rules}),
        digest=digest(data | {"engines": engines}),
        interpreted=[Rule(**rule) for rule in more],
        on_gpu=[Rule(**rule, device="cuda") for rule in on_gpu],
    )
