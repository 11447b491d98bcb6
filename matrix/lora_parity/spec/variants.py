"""Multiplies out the axes of a spec's entries, which gives one variant for each run."""

from __future__ import annotations

import dataclasses
import itertools
import json
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from packaging.specifiers import SpecifierSet

from lora_parity.core.engines import Engine, engine_type, families, family
from lora_parity.spec.environments import PROGRAMS, Environment
from lora_parity.spec.load import LoadedEntry, Spec
from lora_parity.spec.schema import AdapterSection, Axes, Entry
from lora_parity.spec.versions import GIT, is_range, same_value

MAX_CELLS = 100_000

#: Given a package and its value in a spec, such a function returns the releases that the value stands for.
#: It raises LookupError, with the cause, if there can be none.
Releases = Callable[[str, str], list[str]]
#: The values of each axis, by the axis's name.
AxisValues = dict[str, list[Any]]


@dataclass(frozen=True)
class Variant:
    """One run as the spec describes it: an engine, with one value for each axis."""

    #: The entry that it comes from.
    loaded_entry: LoadedEntry
    engine: str
    #: One value for each axis that the entry gives, and the entry's overrides, such as its model.
    axes: dict[str, Any]
    #: In an environment that exists, this is the version of its engine's package, once that is known.
    installed: str | None = None

    @property
    def environment(self) -> Environment | None:
        """The user's environment that it runs in, or None if one is built for it."""
        named = self._named_environment()
        return named if named and named.kind != PROGRAMS else None

    @property
    def has_overlay(self) -> bool:
        """Whether its own packages are laid over an environment of the user's, which supplies torch."""
        return bool(self.environment and self.pins)

    @property
    def programs(self) -> Environment | None:
        """The user's programs that it runs in place of conda-forge's, if it names any."""
        named = self._named_environment()
        return named if named and named.kind == PROGRAMS else None

    def _named_environment(self) -> Environment | None:
        return self.loaded_entry.environments.get(self.axes.get("environment", ""))

    @property
    def engine_row(self) -> Engine:
        """Its engine's row in the table of engines."""
        return engine_type(self.engine)

    @property
    def family(self) -> str:
        """The name of the engine whose packages it needs."""
        return family(self.engine, self.loaded_entry.entry.packages)

    @property
    def package(self) -> str:
        """The package whose version names its cells."""
        return families()[self.family].package

    def under(self, prefix: str) -> dict[str, Any]:
        """Returns the axes whose names start with a prefix like `settings.`, with that prefix taken off."""
        return {name.removeprefix(prefix): value for name, value in self.axes.items() if name.startswith(prefix)}

    @property
    def pins(self) -> dict[str, str]:
        """The release or commit of each package that it pins."""
        return self.under("packages.")

    def pinning(self, pins: dict[str, str]) -> Variant:
        """Returns a variant that has these pins as well, in place of any for the same packages."""
        package_axes = {f"packages.{package}": pin for package, pin in pins.items()}
        return Variant(self.loaded_entry, self.engine, self.axes | package_axes)

    def as_entry(self) -> LoadedEntry:
        """Returns an entry that stands for this run alone."""
        entry = self.loaded_entry.entry
        keys: dict[str, Any] = {axis: [self.axes[axis]] for axis in ("python", "cuda", "dtype") if axis in self.axes}
        keys["engine"] = [self.engine]
        keys["environment"] = [named for named in entry.environment if named.text == self.axes.get("environment")]
        keys["packages"] = self._as_axes("packages.")
        keys["env"] = self._as_axes("env.")
        keys["options"] = {self.engine: self._as_axes(f"options.{self.engine}.")}
        keys["settings"] = entry.settings and entry.settings.model_copy(update=self._as_axes("settings."))
        return dataclasses.replace(self.loaded_entry, entry=entry.model_copy(update=keys))

    def _as_axes(self, prefix: str) -> dict[str, list[Any]]:
        return {name: [value] for name, value in self.under(prefix).items()}

    @property
    def identity(self) -> str:
        """A text that is equal for two variants if they describe the same run."""
        return json.dumps([self.engine, self.axes], sort_keys=True)


def expand(spec: Spec, reference: LoadedEntry, releases: Releases) -> list[Variant]:
    """Returns the reference's variant, and then those of the matrix that no `exclude` rule matches.

    A run that is listed twice, or equals the reference, is kept once.
    """
    # The runs are counted first, so that a matrix that is too large is never made. The reference is one of them.
    run_count = 1
    for loaded_entry in spec.matrix:
        for _engine, axes in _axes_by_engine(spec, loaded_entry, releases):
            run_count += _combination_count(axes)
        _check_size(spec, loaded_entry, run_count)

    matrix: list[Variant] = []
    for loaded_entry in spec.matrix:
        matrix.extend(multiply(spec, loaded_entry, releases))
    _check_each_rule_matches(spec, matrix)
    kept = [variant for variant in matrix if not is_excluded(spec, variant)]

    distinct: dict[str, Variant] = {}
    for variant in [*multiply(spec, reference, releases), *kept]:
        distinct.setdefault(variant.identity, variant)
    return list(distinct.values())


def multiply(spec: Spec, loaded_entry: LoadedEntry, releases: Releases) -> Iterator[Variant]:
    """Yields a variant for each of an entry's engines and each combination of its axes' values."""
    for engine, axes in _axes_by_engine(spec, loaded_entry, releases):
        _check_size(spec, loaded_entry, _combination_count(axes))
        for values in itertools.product(*axes.values()):
            combination = dict(zip(axes, values, strict=True))
            yield Variant(loaded_entry, engine, combination | _overrides(loaded_entry.entry))


def _combination_count(axes: AxisValues) -> int:
    return math.prod(len(values) for values in axes.values())


def _check_size(spec: Spec, loaded_entry: LoadedEntry, run_count: int) -> None:
    cells_per_run = max(1, len(spec.subject.adapters))
    if run_count * cells_per_run > MAX_CELLS:
        raise spec.document.error(loaded_entry.place, f"with this entry, the matrix has more than {MAX_CELLS:,} cells.")


def _axes_by_engine(spec: Spec, loaded_entry: LoadedEntry, releases: Releases) -> Iterator[tuple[str, AxisValues]]:
    """Yields each of an entry's engines with the axes that multiply its runs. Ranges are replaced by releases."""
    axes = loaded_entry.entry.named()
    for package, values in loaded_entry.entry.packages.items():
        package_releases = []
        try:
            for value in values:
                package_releases.extend(releases(package, value))
        except LookupError as error:
            raise spec.document.error((*loaded_entry.place, "packages", package), str(error)) from error
        axes[f"packages.{package}"] = package_releases
    for engine in loaded_entry.entry.engine:
        yield engine, {name: values for name, values in axes.items() if _applies_to(engine, name)}


def _applies_to(engine: str, axis: str) -> bool:
    """Returns whether an axis applies to an engine, which all do but the options of other engines."""
    return not axis.startswith("options.") or axis.startswith(f"options.{engine}.")


def _overrides(entry: Entry) -> dict[str, Any]:
    """Returns what else sets an entry's runs apart from those with the same axes."""
    engines = sorted(set(entry.engine))
    candidates = {
        "model": entry.model,
        "tokenizer": entry.tokenizer,
        "force": sorted(entry.force),
        "engines": engines if len(engines) > 1 else None,
        "serve": entry.serve,
        "plain": entry.plain,
        "url": entry.url,
        "send_template_options": entry.send_template_options,
        "served_as": entry.served_as,
        "indexes": entry.indexes,
        "wheels": entry.wheels,
    }
    overrides: dict[str, Any] = {name: value for name, value in candidates.items() if value}
    for name, adapter in entry.adapters.items():
        overrides[f"adapters.{name}"] = _adapter_label(adapter)
    if entry.generation:
        for name, value in entry.generation.settings().items():
            overrides[f"generation.{name}"] = value
    return overrides


def _adapter_label(adapter: AdapterSection) -> str:
    if adapter.path:
        return adapter.path
    if adapter.merged:
        return f"merged {adapter.merged}"
    return f"synthetic {adapter.synthetic} {adapter.seed}"


def is_excluded(spec: Spec, variant: Variant) -> bool:
    """Returns whether any of the spec's `exclude` rules matches the variant."""
    return any(_rule_matches(rule, variant) for rule in spec.file.exclude)


def _check_each_rule_matches(spec: Spec, matrix: list[Variant]) -> None:
    """Raises InputError for an `exclude` rule that excludes nothing, since that is surely a mistake."""
    for index, rule in enumerate(spec.file.exclude):
        if not any(_rule_matches(rule, variant) for variant in matrix):
            cause = "this rule matches no run of the matrix. A rule can name only axes that an entry gives."
            raise spec.document.error(("exclude", index), cause)


def _rule_matches(rule: Axes, variant: Variant) -> bool:
    """Returns whether the variant has, on each axis that the rule names, one of the rule's values."""
    if rule.engine and variant.engine not in rule.engine:
        return False
    for axis, rule_values in rule.named().items():
        if axis not in variant.axes:
            return False
        if not any(_value_matches(axis, variant.axes[axis], rule_value) for rule_value in rule_values):
            return False
    return True


def _value_matches(axis: str, value: Any, rule_value: Any) -> bool:
    if not axis.startswith("packages."):
        return bool(value == rule_value)
    if is_range(rule_value) and not value.startswith(GIT):
        return SpecifierSet(rule_value).contains(value, prereleases=True)
    return same_value(value, rule_value)
