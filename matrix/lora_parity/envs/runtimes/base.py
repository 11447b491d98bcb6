"""What a runtime must do, and the pieces that all runtimes share."""

import contextlib
import json
import os
import re
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from lora_parity.core.cache import Cache
from lora_parity.core.errors import RunFailure
from lora_parity.core.events import Update
from lora_parity.core.resources import HARNESS
from lora_parity.envs.lock import Layer, Lock
from lora_parity.envs.uv import Offline
from lora_parity_harness.protocol import FULL_DISK_WORDS

#: The kind of claim in which a runtime notes a program, for as long as that may be alive.
STARTED = "started"

#: The glibc releases that uv has a platform name for.
UV_GLIBCS = (17, 28, *range(31, 41))


@dataclass(frozen=True)
class Machine:
    """The hardware and system that the harness's probe reports."""

    system: str
    arch: str
    glibc: str | None
    python: str
    cpu: str
    cpu_features: list[str]
    compiler: bool
    gpus: list[dict[str, Any]]

    @property
    def platform(self) -> str | None:
        if self.glibc is None or self.arch not in ("x86_64", "aarch64"):
            return None
        minor = int(self.glibc.split(".")[1])
        return f"{self.arch}-manylinux_2_{max((known for known in UV_GLIBCS if known <= minor), default=17)}"

    def hardware(self, device: str) -> dict[str, Any]:
        processor = {"arch": self.arch, "cpu": self.cpu, "cpu_features": self.cpu_features}
        return processor | ({"gpus": self.gpus} if device == "cuda" else {})


def host_machine() -> Machine:
    """It writes no file, so that a full disk is met where it can be named."""
    probe = [sys.executable, "-I", os.fspath(HARNESS / "probe.py"), "/dev/stdout"]
    return Machine(**json.loads(subprocess.check_output(probe)))


#: A started program's exit code; None while it runs.
Poll = Callable[[], "int | None"]
MOST_SECONDS = 60


class Halted(Exception):
    """Unwinds a thread whose job is over."""


class RunningPrograms:
    """Keeps count of a runtime's started programs, so that one thread can end those of all the others."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._count = 0
        self._halted = False

    def _check(self) -> None:
        if self._halted:
            raise Halted

    @contextlib.contextmanager
    def counting(self, program: AbstractContextManager[Poll]) -> Iterator[Poll]:
        with self._changed:
            self._check()
            self._count += 1
        try:
            with program as poll:

                def checked() -> int | None:
                    self._check()
                    return poll()

                yield checked
        finally:
            with self._changed:
                self._count -= 1
                self._changed.notify_all()

    def halt(self) -> None:
        """Returns once every program has ended. No other can start afterwards."""
        with self._changed:
            self._halted = True
            self._changed.wait_for(lambda: not self._count, MOST_SECONDS)


TRANSIENT = (
    rf"{FULL_DISK_WORDS}|failed to fetch|error sending request|timed out|server error"
    r"|connection (refused|reset|aborted|broken|closed)|broken pipe|ended prematurely"
)


@dataclass(frozen=True)
class Gpu:
    """As nvidia-smi names it."""

    index: str
    uuid: str
    #: Of its memory, where another program has some.
    free_share: float | None = None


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

    def mounts(self) -> list[tuple[Path, Path, bool]]:
        """For a container: each path, its source, and whether it is read-only.

        A hub snapshot is a folder of links, so what they point to comes along.
        """
        sources: dict[Path, Path] = {}
        for path in self.readable:
            sources[path] = path.resolve()
            for link in filter(Path.is_symlink, path.iterdir() if path.is_dir() else ()):
                target = Path(os.path.normpath(path / os.readlink(link)))
                if link.exists() and target.parent != path:
                    sources[target] = link.resolve()
        return [(*pair, True) for pair in sources.items()] + [
            (path, path, False) for path in (*self.writable, self.log)
        ]


@dataclass(frozen=True)
class RuntimeOptions:
    #: Whether its programs must be able to use a GPU.
    gpu: bool = False
    refresh: bool = False
    base_image: str | None = None
    cuda_image: str | None = None


class RuntimeFacts(Protocol):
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
class Runtime(RuntimeFacts, Protocol):
    """It is made as `Runtime(cache, host, listener, options)`, which raises RunFailure if it can't work here."""

    running: RunningPrograms

    def summary(self) -> str:
        """What `doctor` says of it."""

    def parts(self, lock: Lock) -> dict[str, str]:
        """The venv or the images that make up an environment, each with the image under it."""

    def build(self, lock: Lock, log: Path, update: Update) -> None:
        """Does nothing for an environment that is built and whole. Raises RunFailure."""

    def start(self, lock: Lock, launch: Launch) -> AbstractContextManager[Poll]:
        """Leaving the context ends the program and all that it started."""

    @staticmethod
    def end_leftover(noted: Mapping[str, Any]) -> bool:
        """Ends a program that a killed invocation had noted under `STARTED`. False if that must be tried again."""

    @staticmethod
    def remove_parts(cache: Cache, parts: Sequence[str]) -> bool:
        """They come from the base up. False if they have to stay."""

    @staticmethod
    def bytes_outside(parts: Mapping[str, str]) -> int:
        """The disk that these parts take outside the cache."""


def append(log: Path, text: str) -> None:
    with log.open("a", encoding="utf-8") as file:
        file.write(text.rstrip("\n") + "\n")


def build_failure(reason: str, error: Exception | None = None) -> RunFailure:
    """A full disk or a lost connection says nothing against the packages."""
    transient = isinstance(error, Offline) or re.search(TRANSIENT, reason + getattr(error, "output", ""))
    return RunFailure("not_run" if transient else "build_failed", reason)
