"""A lock, and how it splits into layers."""

from __future__ import annotations

import fnmatch
from dataclasses import dataclass
from functools import cached_property

from lora_parity.cache import digest
from lora_parity.environments.quirks import quirks


@dataclass(frozen=True)
class Target:
    """What a lock is resolved for."""

    python: str
    #: In uv's spelling; None for the host's own.
    platform: str | None

    def arguments(self) -> list[str]:
        return ["--python-version", self.python, *(["--python-platform", self.platform] if self.platform else [])]


@dataclass(frozen=True)
class Layer:
    name: str
    pins: dict[str, str]


def requirements(pins: dict[str, str]) -> list[str]:
    return [f"{name}=={version}" for name, version in sorted(pins.items())]


def in_layer(layer: str, pins: dict[str, str]) -> dict[str, str]:
    patterns = quirks().layers[layer]
    return {name: pin for name, pin in pins.items() if any(fnmatch.fnmatchcase(name, p) for p in patterns)}


@dataclass(frozen=True)
class Lock:
    target: Target
    pins: dict[str, str]
    #: The packages that belong to torch itself.
    torch_packages: list[str]

    @cached_property
    def digest(self) -> str:
        return digest(self.target.python, self.target.platform, self.pins)

    def text(self) -> str:
        header = f"# Python {self.target.python} on {self.target.platform or 'the host'}. Install with --no-deps."
        return "\n".join([header, *requirements(self.pins), ""])

    def layers(self) -> list[Layer]:
        """Heaviest first."""
        torch = {name: self.pins[name] for name in self.torch_packages}
        others = {name: pin for name, pin in self.pins.items() if name not in torch}
        engine = in_layer("engine", others)
        rest = {name: pin for name, pin in others.items() if name not in engine}
        return [layer for layer in (Layer("torch", torch), Layer("engine", engine), Layer("rest", rest)) if layer.pins]

    @property
    def cuda(self) -> str | None:
        """The CUDA that its torch was built for."""
        runtime = (self.pins[name] for name in self.torch_packages if name.startswith("nvidia-cuda-runtime"))
        return next((".".join(version.split(".")[:2]) for version in runtime), None)
