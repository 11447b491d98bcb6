"""Chooses the one run of a spec whose packages a search changes."""

from collections.abc import Sequence

from lora_parity.core.engines import ENGINES
from lora_parity.core.events import Listener
from lora_parity.envs.wheels import PackageSources
from lora_parity.spec.load import Spec
from lora_parity.spec.variants import Variant, is_excluded, multiply


def variant_to_search(
    spec: Spec, package_sources: PackageSources, listener: Listener, packages: Sequence[str]
) -> Variant:
    """Returns the variant whose `packages` a search changes. It is of the first entry, or else of the reference.

    The listener is told of all that the entry asks for and the search leaves out.
    """
    loaded_entry = spec.matrix[0] if spec.matrix else spec.reference
    if loaded_entry is None:
        raise spec.document.error((), "there is nothing to vary. Add `matrix: [{engine: hf}]`, or a `reference`.")
    variants = list(multiply(spec, loaded_entry, package_sources.index.meant_by))
    variants = [variant for variant in variants if not is_excluded(spec, variant)] or variants
    chosen = _first_that_runs(variants, packages)
    where = spec.document.where(loaded_entry.place)
    replaces_programs = chosen.programs and chosen.package in packages
    if chosen.environment or replaces_programs:
        listener.note(f"{where}: a search builds environments, so `environment` is left out.")
        other_axes = {axis: value for axis, value in chosen.axes.items() if axis != "environment"}
        chosen = Variant(loaded_entry, chosen.engine, other_axes)
    for axis, value in {"engine": chosen.engine, **chosen.axes}.items():
        if _has_several_values(variants, axis, value) and axis.removeprefix("packages.") not in packages:
            listener.note(f"{where}: `{axis}` has several values; the search takes {value}.")
    return chosen


def _first_that_runs(variants: list[Variant], packages: Sequence[str]) -> Variant:
    """Returns the first variant whose serving engine is among the packages, or else the first of all."""
    for variant in variants:
        if not ENGINES[variant.family].training_library and variant.package in packages:
            return variant
    return variants[0]


def _has_several_values(variants: list[Variant], axis: str, default: object) -> bool:
    if axis == "engine":
        return len({variant.engine for variant in variants}) > 1
    # A value may be a list or a mapping, which a set can't hold.
    return len({repr(variant.axes.get(axis, default)) for variant in variants}) > 1
