"""What a runtime must do."""

from __future__ import annotations

import re
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol, runtime_checkable

from lora_parity.environments.lock import Layer, Lock
from lora_parity.errors import RunFailure
from lora_parity.events import Update
from lora_parity.runtimes.machine import Machine
from lora_parity.runtimes.running import Poll, Running
from lora_parity_harness.protocol import FULL_DISK_WORDS

TRANSIENT = (
    rf"{FULL_DISK_WORDS}|failed to fetch|error sending request|timed out|server error|--offline forbids"
    r"|connection (refused|reset|aborted|broken|closed)|broken pipe|ended prematurely"
)


@dataclass(frozen=True)
class Gpu:
    """As nvidia-smi names it."""

    index: str
    uuid: str


@dataclass(frozen=True)
class Launch:
    """One of the harness's programs. Paths are the same inside an environment as on the host."""

    module: str
    arguments: Sequence[str]
    #: Its output is appended here.
    log: Path
    env: dict[str, str] = field(default_factory=dict)
    readable: Sequence[Path] = ()
    writable: Sequence[Path] = ()
    gpu: bool = False
    #: Which ones; all that are visible if this is empty.
    gpus: Sequence[Gpu] = ()
    #: Whether it must reach a server outside.
    network: bool = False


class Description(Protocol):
    """What planning needs to know of a runtime, which may be on other machines. `base` raises RunFailure."""

    name: str
    #: The hardware and system, as seen from inside.
    machine: Machine

    def pythons(self) -> Sequence[str]:
        """The Pythons to choose from where an entry leaves it open, best first."""

    def base(self, python: str) -> str:
        """Identifies the image or interpreter under the environments for this Python, fetching it if need be."""

    def missing(self, lock: Lock) -> list[Layer]:
        """The layers that are not here yet."""


@runtime_checkable
class Runtime(Description, Protocol):
    running: Running

    def parts(self, lock: Lock) -> dict[str, str]:
        """The venv or the images that make up an environment, each with the image under it."""

    def build(self, lock: Lock, log: Path, update: Update) -> None:
        """Does nothing for an environment that is built and whole. Raises RunFailure."""

    def start(self, lock: Lock, launch: Launch) -> AbstractContextManager[Poll]:
        """Leaving the context ends the program and all that it started."""


def append(log: Path, text: str) -> None:
    with log.open("a", encoding="utf-8") as file:
        file.write(text.rstrip("\n") + "\n")


def build_failure(reason: str, output: str = "") -> RunFailure:
    """A full disk or a lost connection says nothing against the packages."""
    return RunFailure("not_run" if re.search(TRANSIENT, reason + output) else "build_failed", reason)
