"""Entries multiplied out: one variant for each run."""

from __future__ import annotations

import itertools
import json
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from packaging.specifiers import SpecifierSet

from lora_parity.core.engines import EngineType, engine_type, families, family
from lora_parity.spec.document import MOST_CELLS
from lora_parity.spec.environments import Environment
from lora_parity.spec.load import LoadedEntry, Spec
from lora_parity.spec.schema import Axes
from lora_parity.spec.versions import GIT, is_range, same_value

#: The releases that a package's value stands for. It raises LookupError, with the cause, if there can be none.
Releases = Callable[[str, str], list[str]]


@dataclass(frozen=True)
class Variant:
    side: LoadedEntry
    engine: str
    #: One value for each axis that the entry gives, and its overrides.
    axes: dict[str, Any]
    #: In an environment that exists, the version of its engine's package, once that is known.
    installed: str | None = None

    @property
    def environment(self) -> Environment | None:
        return self.side.environments.get(self.axes.get("environment", ""))

    @property
    def kind(self) -> EngineType:
        return engine_type(self.engine)

    @property
    def family(self) -> str:
        """The engine whose packages it needs."""
        return family(self.engine, self.side.entry.packages)

    @property
    def package(self) -> str:
        """The one whose version names its cells."""
        return families()[self.family].package

    def under(self, prefix: str) -> dict[str, Any]:
        return {name.removeprefix(prefix): value for name, value in self.axes.items() if name.startswith(prefix)}

    @property
    def pins(self) -> dict[str, str]:
        return self.under("packages.")

    def pinning(self, pins: dict[str, str]) -> Variant:
        return Variant(self.side, self.engine, self.axes | {f"packages.{name}": pin for name, pin in pins.items()})

    @property
    def identity(self) -> str:
        return json.dumps([self.engine, self.axes], sort_keys=True)


def expand(spec: Spec, reference: LoadedEntry, releases: Releases) -> list[Variant]:
    """The reference, then the matrix. A run that is listed twice, or equals the reference, is kept once."""
    runs = 1
    for side in spec.matrix:
        runs += sum(math.prod(map(len, axes.values())) for _, axes in _axes(spec, side, releases))
        _check_size(spec, side, runs)
    matrix = [variant for side in spec.matrix for variant in multiply(spec, side, releases)]
    for index, rule in enumerate(spec.file.exclude):
        if not any(_matches(rule, variant) for variant in matrix):
            cause = "this rule matches no run of the matrix. A rule can name only axes that an entry gives."
            raise spec.document.error(("exclude", index), cause)
    kept = [variant for variant in matrix if not is_excluded(spec, variant)]
    distinct: dict[str, Variant] = {}
    for variant in [*multiply(spec, reference, releases), *kept]:
        distinct.setdefault(variant.identity, variant)
    return list(distinct.values())


def _check_size(spec: Spec, side: LoadedEntry, runs: int) -> None:
    if runs * max(1, len(spec.subject.adapters)) > MOST_CELLS:
        raise spec.document.error(side.place, f"with this entry, the matrix has more than {MOST_CELLS:,} cells.")


def _axes(spec: Spec, side: LoadedEntry, releases: Releases) -> Iterator[tuple[str, dict[str, list[Any]]]]:
    """Each of the entry's engines, with the axes that multiply its runs."""
    axes = side.entry.named()
    for package, values in side.entry.packages.items():
        try:
            axes[f"packages.{package}"] = [release for value in values for release in releases(package, value)]
        except LookupError as error:
            raise spec.document.error((*side.place, "packages", package), str(error)) from error
    for engine in side.entry.engine:
        own = f"options.{engine}."
        yield engine, {n: v for n, v in axes.items() if not n.startswith("options.") or n.startswith(own)}


def multiply(spec: Spec, side: LoadedEntry, releases: Releases) -> Iterator[Variant]:
    for engine, own in _axes(spec, side, releases):
        _check_size(spec, side, math.prod(map(len, own.values())))
        for chosen in itertools.product(*own.values()):
            yield Variant(side, engine, dict(zip(own, chosen, strict=True)) | _overrides(side))


def _overrides(side: LoadedEntry) -> dict[str, Any]:
    """What else sets an entry's runs apart from those with the same axes."""
    entry = side.entry
    given: dict[str, Any] = {"model": entry.model, "tokenizer": entry.tokenizer, "force": sorted(entry.force) or None}
    given["engines"] = sorted(set(entry.engine)) if len(set(entry.engine)) > 1 else None
    given |= {key: getattr(entry, key) or None for key in ("url", "served_as", "indexes", "wheels")}
    for name, adapter in entry.adapters.items():
        made = f"merged {adapter.merged}" if adapter.merged else f"synthetic {adapter.synthetic} {adapter.seed}"
        given[f"adapters.{name}"] = adapter.path or made
    for name, value in (entry.generation.settings() if entry.generation else {}).items():
        given[f"generation.{name}"] = value
    return {name: value for name, value in given.items() if value is not None}


def is_excluded(spec: Spec, variant: Variant) -> bool:
    return any(_matches(rule, variant) for rule in spec.file.exclude)


def _matches(rule: Axes, variant: Variant) -> bool:
    def fits(axis: str, wanted: Any) -> bool:
        value = variant.axes[axis]
        if not axis.startswith("packages."):
            return bool(value == wanted)
        if is_range(wanted) and not value.startswith(GIT):
            return SpecifierSet(wanted).contains(value, prereleases=True)
        return same_value(value, wanted)

    return (not rule.engine or variant.engine in rule.engine) and all(
        axis in variant.axes and any(fits(axis, wanted) for wanted in values) for axis, values in rule.named().items()
    )
