"""A lock, which is an exact version for every package, and how it splits into layers."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Collection
from dataclasses import dataclass, field
from datetime import datetime, timezone
from functools import cached_property
from pathlib import Path
from typing import Any

from packaging.version import Version

from lora_parity.core.cache import Cache, digest
from lora_parity.envs.quirks import quirks
from lora_parity.spec.environments import Environment
from lora_parity.spec.versions import requirement, wheel_parts


def commit_pin(version: str, time: int, commit: str, source: str = "") -> str:
    """A commit as a version, such as 0.4.0+git.1690000000.g1a2b3c4d5e6f, so that it sorts and meets quirks like one.

    `source` sets a published wheel apart from one built here.
    """
    return f"{Version(version).public}+git.{time}.g{commit[:12]}" + (f".w{source[:6]}" if source else "")


def commit_time(pin: str) -> datetime | None:
    """None for a release."""
    found = re.search(r"\+git\.(\d+)\.g", pin)
    return datetime.fromtimestamp(int(found[1]), timezone.utc) if found else None


def wheel_of(cache: Cache, package: str, pin: str) -> Path | None:
    return next((cache.root / "wheels" / f"{package}-{pin}").glob("*.whl"), None)


@dataclass(frozen=True)
class Target:
    """What a lock is resolved for."""

    python: str
    #: In uv's spelling; None for the host's own.
    platform: str | None
    #: Indexes beside the default one, and the addresses of single wheels.
    indexes: tuple[str, ...] = ()
    wheels: tuple[str, ...] = ()
    #: Like cu129, where torch comes from its makers' own index.
    torch_backend: str | None = None

    def arguments(self) -> list[str]:
        return ["--python-version", self.python, *(["--python-platform", self.platform] if self.platform else [])]

    def sources(self) -> list[str]:
        """As in pip, the best release on any index wins, and a build like +cu129 is better than a plain one."""
        indexes = [*(f"--index={url}" for url in self.indexes), "--index-strategy=unsafe-best-match"]
        return indexes * bool(self.indexes) + [f"--torch-backend={self.torch_backend}"] * bool(self.torch_backend)

    @property
    def wheel_pins(self) -> dict[str, str]:
        return dict(map(wheel_parts, self.wheels))

    def wheel_of(self, package: str) -> str | None:
        return next((url for url in self.wheels if wheel_parts(url)[0] == package), None)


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
class Installation:
    """What was found in an environment of the user's."""

    environment: Environment
    #: The interpreter in it. For an image, also its id and its own PYTHONPATH.
    python: str
    image: str = ""
    python_path: str = ""
    #: It changes with the interpreter, the image, and an edit to the engine or to an editable install.
    fingerprint: str = ""
    #: Whether its packages came with their bytecode.
    compiled: bool = False
    machine: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Lock:
    target: Target
    pins: dict[str, str]
    #: The packages that belong to torch itself.
    torch_packages: list[str]
    #: `git+URL@commit` for each pin that is a commit.
    origins: dict[str, str] = field(default_factory=dict)
    #: Where it was not resolved, but read from an environment that exists.
    existing: Installation | None = None

    @cached_property
    def digest(self) -> str:
        own = [self.existing.fingerprint] if self.existing else self.target.wheels
        return digest(self.target.python, self.target.platform, self.pins, *own)

    def text(self) -> str:
        header = f"# Python {self.target.python} on {self.target.platform or 'the host'}. Install with --no-deps."
        wheels = {name: f"{name} @ {self.target.wheel_of(name)}" for name in self.target.wheel_pins}
        lines = (wheels.get(name) or requirement(name, self.value(name)) for name in sorted(self.pins))
        return "\n".join([header, *lines, ""])

    def value(self, package: str) -> str:
        """As a spec would pin it."""
        return self.origins.get(self.pins[package], self.pins[package])

    def moved(self, other: Lock) -> set[str]:
        """The packages that differ, or that only one of the two has."""
        return {name for name, _ in self.pins.items() ^ other.pins.items()}

    def swapped(self, donor: Lock, names: Collection[str]) -> Lock:
        """With the donor's releases of these packages, whatever any package requires.

        What only the donor has comes along, in case they import it; and torch brings its own libraries.
        """
        torch = donor if "torch" in names else self
        taken = {*names, *torch.torch_packages} if torch is donor else set(names)
        spare = set(self.torch_packages if torch is donor else donor.torch_packages) - torch.pins.keys()
        pins = donor.pins | self.pins | {name: donor.pins[name] for name in taken & donor.pins.keys()}
        pins = {name: pin for name, pin in pins.items() if name not in spare | (taken - donor.pins.keys())}
        return Lock(self.target, pins, torch.torch_packages, self.origins | donor.origins)

    def layers(self) -> list[Layer]:
        """Those that have to be built, heaviest first."""
        torch = {name: self.pins[name] for name in self.torch_packages}
        others = {name: pin for name, pin in self.pins.items() if name not in torch}
        engine = in_layer("engine", others)
        rest = {name: pin for name, pin in others.items() if name not in engine}
        layers = () if self.existing else (Layer("torch", torch), Layer("engine", engine), Layer("rest", rest))
        return [layer for layer in layers if layer.pins]

    @property
    def cuda(self) -> str | None:
        """The CUDA that its torch was built for."""
        return cuda_of({name: self.pins[name] for name in self.torch_packages})


def cuda_of(torch_pins: dict[str, str]) -> str | None:
    if build := re.search(r"\+cu(\d\d)(\d)", torch_pins.get("torch", "")):
        return f"{build[1]}.{build[2]}"
    runtime = (pin for name, pin in torch_pins.items() if name.startswith("nvidia-cuda-runtime"))
    return next((".".join(version.split(".")[:2]) for version in runtime), None)
