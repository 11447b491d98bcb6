"""What a runtime must do."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from lora_parity.environments.lock import Layer, Lock
from lora_parity.events import Update
from lora_parity.runtimes.machine import Machine

#: A started program's exit code; None while it runs.
Poll = Callable[[], "int | None"]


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


class Runtime(Protocol):
    """`base` and `build` raise RunFailure."""

    name: str
    #: The hardware and system, as seen from inside.
    machine: Machine

    def pythons(self) -> Sequence[str]:
        """The Pythons to choose from where an entry leaves it open, best first."""

    def base(self, python: str) -> str:
        """Identifies the image or interpreter under the environments for this Python, fetching it if need be."""

    def missing(self, lock: Lock) -> list[Layer]:
        """The layers that are not here yet."""

    def build(self, lock: Lock, log: Path, update: Update) -> None:
        """Does nothing for an environment that is built."""

    def start(self, lock: Lock, launch: Launch) -> AbstractContextManager[Poll]:
        """Leaving the context ends the program and all that it started."""


def append(log: Path, text: str) -> None:
    with log.open("a", encoding="utf-8") as file:
        file.write(text.rstrip("\n") + "\n")
