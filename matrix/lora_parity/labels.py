"""What runs are called in progress lines and tables."""

from __future__ import annotations

from collections.abc import Sequence

from lora_parity.environments.quirks import quirks
from lora_parity.spec.variants import Variant
from lora_parity.spec.versions import brief


def labels(variants: Sequence[Variant]) -> list[str]:
    """Short names: the engine's package and version, and whichever axes set runs of one engine apart."""

    def label(variant: Variant) -> str:
        package = quirks().engines[variant.engine].package
        named = [package, brief(variant.pins[package])] if package in variant.pins else [package]
        apart = [
            f"{axis.rpartition('.')[2]}={'+'.join(map(str, value)) if isinstance(value, list) else brief(str(value))}"
            for axis, value in variant.axes.items()
            if axis != f"packages.{package}" and len(seen[variant.engine, axis]) > 1
        ]
        return " ".join(named + apart)

    axes = {(variant.engine, axis) for variant in variants for axis in variant.axes}
    seen = {(engine, axis): {repr(v.axes.get(axis)) for v in variants if v.engine == engine} for engine, axis in axes}
    return [label(variant) for variant in variants]
