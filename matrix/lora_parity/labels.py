"""What runs are called in progress lines and tables."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import PurePath

from lora_parity.environments.quirks import quirks
from lora_parity.spec.schema import is_script
from lora_parity.spec.variants import Variant
from lora_parity.spec.versions import brief


def name_of(variant: Variant) -> str:
    """The engine, with its package's version where the entry pins it."""
    package = quirks().engines[variant.family].package
    version = brief(variant.pins[package]) if package in variant.pins else None
    if is_script(variant.engine):
        return " ".join(filter(None, [PurePath(variant.engine).name, version and f"on {package}", version]))
    return " ".join(filter(None, [package if variant.engine == "hf" else variant.engine, version]))


def labels(variants: Sequence[Variant]) -> list[str]:
    """Short names: the engine's package and version, and whichever axes set runs of one engine apart."""

    def label(variant: Variant) -> str:
        package = quirks().engines[variant.family].package
        apart = [
            f"{axis.rpartition('.')[2]}={'+'.join(map(str, value)) if isinstance(value, list) else brief(str(value))}"
            for axis, value in variant.axes.items()
            if axis != f"packages.{package}" and len(seen[variant.engine, axis]) > 1
        ]
        return " ".join([name_of(variant), *apart])

    axes = {(variant.engine, axis) for variant in variants for axis in variant.axes}
    seen = {(engine, axis): {repr(v.axes.get(axis)) for v in variants if v.engine == engine} for engine, axis in axes}
    return [label(variant) for variant in variants]
