"""Defines a lock, which is an exact version for every package, and how it splits into layers.

A pin is the version that a lock gives one package. A layer is a group of pins that environments can share.
"""

from __future__ import annotations

import dataclasses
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
from lora_parity.envs.locked_programs import LockedPrograms
from lora_parity.envs.quirks import quirks
from lora_parity.spec.environments import Environment
from lora_parity.spec.versions import NOT_FOR_PIP, requirement, wheel_parts


def commit_pin(version: str, time: int, commit: str, source: str = "") -> str:
    """Returns a commit as a version, such as 0.4.0+git.1690000000.g1a2b3c4d5e6f, so it sorts and meets quirks like one.

    `source` is a digest that sets a published wheel apart from one built here.
    """
    pin = f"{Version(version).public}+git.{time}.g{commit[:12]}"
    if source:
        pin += f".w{source[:6]}"
    return pin


def commit_time(pin: str) -> datetime | None:
    """Returns when the commit that a pin stands for was made, or None if the pin is a release."""
    match = re.search(r"\+git\.(\d+)\.g", pin)
    if not match:
        return None
    return datetime.fromtimestamp(int(match[1]), timezone.utc)


def wheel_folder(cache: Cache, package: str, pin: str) -> Path:
    """Returns the folder in which the cache keeps the wheel for a commit's pin."""
    return cache.root / "wheels" / f"{package}-{pin}"


def wheel_of(cache: Cache, package: str, pin: str) -> Path | None:
    """Returns the wheel for a commit's pin, or None if the cache doesn't have it."""
    return next(wheel_folder(cache, package, pin).glob("*.whl"), None)


@dataclass(frozen=True)
class Target:
    """What a lock is resolved for, and where its packages come from. Cache keys hold these fields by name."""

    python: str
    #: The platform in uv's spelling, or None for the host's own.
    platform: str | None
    #: Indexes beside the default one, and the addresses of single wheels.
    indexes: tuple[str, ...] = ()
    wheels: tuple[str, ...] = ()
    #: A build such as cu129, where torch comes from its makers' own index.
    torch_backend: str | None = None

    def platform_arguments(self) -> list[str]:
        """Returns the arguments that tell uv the Python and the platform."""
        arguments = ["--python-version", self.python]
        if self.platform:
            arguments += ["--python-platform", self.platform]
        return arguments

    def index_arguments(self) -> list[str]:
        """Returns the arguments that tell uv where to look for packages."""
        arguments = [f"--index={url}" for url in self.indexes]
        if self.indexes:
            # As in pip, the best release on any index wins, and a build like +cu129 is better than a plain one.
            arguments.append("--index-strategy=unsafe-best-match")
        if self.torch_backend:
            arguments.append(f"--torch-backend={self.torch_backend}")
        return arguments

    @property
    def wheel_pins(self) -> dict[str, str]:
        """The version of each package that is given as a single wheel."""
        return dict(wheel_parts(url) for url in self.wheels)

    def wheel_of(self, package: str) -> str | None:
        """Returns the address of the single wheel that is given for the package, if there is one."""
        for url in self.wheels:
            name, _version = wheel_parts(url)
            if name == package:
                return url
        return None


@dataclass(frozen=True)
class Layer:
    """A group of pins that is installed in one step, and that other environments can share."""

    name: str
    pins: dict[str, str]


def requirements(pins: dict[str, str]) -> list[str]:
    """Returns the pins as sorted lines of a requirements file."""
    return [f"{name}=={version}" for name, version in sorted(pins.items())]


def in_layer(layer: str, pins: dict[str, str]) -> dict[str, str]:
    """Returns the pins whose names match the layer's patterns in quirks.yaml."""
    patterns = quirks().layers[layer]
    matching = {}
    for name, pin in pins.items():
        if any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns):
            matching[name] = pin
    return matching


def without(pins: dict[str, str], names: Collection[str]) -> dict[str, str]:
    """Returns the pins of all packages but the named ones."""
    return {name: pin for name, pin in pins.items() if name not in names}


@dataclass(frozen=True)
class Installation:
    """What was found in an environment of the user's."""

    environment: Environment
    #: The interpreter in it.
    python: str
    #: For an image, its id and the PYTHONPATH that it sets.
    image: str = ""
    python_path: str = ""
    #: It changes with the interpreter, the image, and an edit to the engine or to an editable install.
    fingerprint: str = ""
    #: Whether its packages came with their bytecode.
    compiled: bool = False
    #: The fields of the `Machine` that is seen from inside it.
    machine: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Lock:
    """An exact version for every package of an environment."""

    target: Target
    pins: dict[str, str]
    #: The packages that belong to torch itself.
    torch_packages: list[str]
    #: `git+URL@commit` for each pin that is a commit.
    origins: dict[str, str] = field(default_factory=dict)
    #: It is set where the lock was not resolved, but read from an environment that exists.
    existing: Installation | None = None
    #: The engines' programs, by the name of their package. That package and their converter are among the pins too.
    programs: dict[str, LockedPrograms] = field(default_factory=dict)
    #: Those of its pins that the existing environment lacks, and that are laid over it.
    overlay: dict[str, str] = field(default_factory=dict)

    @cached_property
    def digest(self) -> str:
        """A key that is equal for locks which install the same files."""
        # A version alone doesn't identify the user's own files, or a single wheel.
        sources = (self.existing.fingerprint,) if self.existing else self.target.wheels
        programs = [self.programs[package].digest for package in sorted(self.programs)]
        return digest(self.target.python, self.target.platform, self.pins, *sources, *programs)

    @cached_property
    def converter_digest(self) -> str:
        """A key that is equal for locks with the same Python packages and converter, whatever their servers are."""
        return dataclasses.replace(self, pins=without(self.pins, self.programs), programs={}).digest

    @property
    def program_pins(self) -> dict[str, str]:
        """The pins of the servers and their converters, which are not installed as Python packages."""
        converters = [programs.converter for programs in self.programs.values()]
        return {package: self.pins[package] for package in (*self.programs, *converters)}

    def python_side(self) -> Lock:
        """Returns the lock of the Python packages alone, which are all that its venv or image holds."""
        if not self.programs:
            return self
        return dataclasses.replace(self, pins=without(self.pins, self.program_pins), programs={})

    @property
    def torch_pins(self) -> dict[str, str]:
        """The pins of torch and of the packages that belong to it."""
        return {name: self.pins[name] for name in self.torch_packages}

    @property
    def cuda(self) -> str | None:
        """The CUDA that its torch was built for."""
        return cuda_of(self.torch_pins)

    def text(self) -> str:
        """Returns the lock as a requirements file. Its programs are in comments."""
        platform = self.target.platform or "the host"
        lines = [f"# Python {self.target.python} on {platform}. Install with --no-deps."]
        for name in sorted(self.python_side().pins):
            if url := self.target.wheel_of(name):
                lines.append(f"{name} @ {url}")
            else:
                lines.append(requirement(name, self.value(name)))
        for name, pin in self.program_pins.items():
            lines.append(f"{NOT_FOR_PIP}{name}=={pin}")
            if name in self.programs:
                lines += [f"#   {line}" for line in self.programs[name].description()]
        return "\n".join(lines) + "\n"

    def value(self, package: str) -> str:
        """Returns the package's version as a spec would pin it, which for a commit is `git+URL@commit`."""
        pin = self.pins[package]
        return self.origins.get(pin, pin)

    def under(self, resolved: Lock) -> Lock:
        """Returns this lock of an existing environment, with an overlay of the resolved pins that it lacks."""
        overlay = {name: pin for name, pin in resolved.pins.items() if self.pins.get(name) != pin}
        return dataclasses.replace(self, pins=self.pins | overlay, overlay=overlay)

    def moved(self, other: Lock) -> set[str]:
        """Returns the packages whose pins differ between the two locks, or that only one of them has."""
        return {name for name, _pin in self.pins.items() ^ other.pins.items()}

    def swapped(self, donor: Lock, names: Collection[str]) -> Lock:
        """Returns this lock with the donor's releases of the named packages, whatever any package requires.

        Packages that only the donor has come along, in case the named ones import them. torch brings its own
        libraries, and those of the other torch go.
        """
        taken = set(names)
        if "torch" in names:
            taken.update(donor.torch_packages)
            torch_source = donor
            other_lock = self
        else:
            torch_source = self
            other_lock = donor
        pins = donor.pins | self.pins
        for name in taken:
            if name in donor.pins:
                pins[name] = donor.pins[name]
            else:
                pins.pop(name, None)
        unused_libraries = set(other_lock.torch_packages) - torch_source.pins.keys()
        pins = without(pins, unused_libraries)
        programs = self.programs | {name: locked for name, locked in donor.programs.items() if name in taken}
        return Lock(self.target, pins, torch_source.torch_packages, self.origins | donor.origins, programs=programs)

    def layers(self) -> list[Layer]:
        """Returns the layers of Python packages to build, heaviest first. An environment that exists needs none."""
        if self.existing:
            return []
        torch = self.torch_pins
        others = without(self.python_side().pins, torch)
        engine = in_layer("engine", others)
        layers = [Layer("torch", torch), Layer("engine", engine), Layer("rest", without(others, engine))]
        return [layer for layer in layers if layer.pins]


def cuda_of(torch_pins: dict[str, str]) -> str | None:
    """Returns the CUDA release, such as 12.9, that torch's build tag or else its CUDA runtime library names."""
    if build := re.search(r"\+cu(\d\d)(\d)", torch_pins.get("torch", "")):
        return f"{build[1]}.{build[2]}"
    for name, pin in torch_pins.items():
        if name.startswith("nvidia-cuda-runtime"):
            return ".".join(pin.split(".")[:2])
    return None
