"""Defines what a runtime must do, and the pieces that all runtimes share."""

import contextlib
import json
import os
import re
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol, runtime_checkable

from lora_parity.core.cache import Cache
from lora_parity.core.errors import RunFailure
from lora_parity.core.events import Update
from lora_parity.core.resources import HARNESS
from lora_parity.envs.lock import Layer, Lock
from lora_parity.envs.uv import Offline, UvError
from lora_parity_harness.protocol import FULL_DISK_WORDS

#: The kind of claim in the cache in which a runtime notes a program, for as long as that may be alive.
STARTED = "started"
#: The minor releases of glibc 2 that uv has a platform name for, oldest first.
UV_GLIBCS = (17, 28, *range(31, 41))
#: How long `RunningPrograms.halt` waits for the programs to end.
HALT_SECONDS = 60
#: Matches what uv, Docker and compilers say of a full disk or a lost connection.
TRANSIENT = (
    rf"{FULL_DISK_WORDS}|failed to fetch|error sending request|timed out|server error"
    r"|connection (refused|reset|aborted|broken|closed)|broken pipe|ended prematurely"
)

#: Returns a started program's exit code, or None while it runs.
Poll = Callable[[], "int | None"]


@dataclass(frozen=True)
class Machine:
    """The hardware and system that the harness's probe reports."""

    system: str
    arch: str
    glibc: str | None
    python: str
    cpu: str
    cpu_features: list[str]
    #: Whether it has a C++ compiler.
    compiler: bool
    #: Each has a `name`, `memory_mib` and `driver`, and a `capability` unless nvidia-smi is old.
    gpus: list[dict[str, Any]]

    @property
    def platform(self) -> str | None:
        """The newest of uv's manylinux platforms that this machine can run, or None if it is no such Linux."""
        if self.glibc is None or self.arch not in ("x86_64", "aarch64"):
            return None
        minor = int(self.glibc.split(".")[1])
        usable = [known for known in UV_GLIBCS if known <= minor]
        return f"{self.arch}-manylinux_2_{max(usable, default=UV_GLIBCS[0])}"

    def hardware(self, device: str) -> dict[str, Any]:
        """Returns the facts that can change what an engine computes on this device."""
        hardware: dict[str, Any] = {"arch": self.arch, "cpu": self.cpu, "cpu_features": self.cpu_features}
        if device == "cuda":
            hardware["gpus"] = self.gpus
        return hardware


def host_machine() -> Machine:
    """Returns the facts of this machine. It writes no file, so that a full disk is met later, where it can be named."""
    command = [sys.executable, "-I", os.fspath(HARNESS / "probe.py"), "/dev/stdout"]
    return Machine(**json.loads(subprocess.check_output(command)))


def wait_for_exit(poll: Poll, deadline: float, pause: float) -> None:
    """Returns once the program has ended, or `time.monotonic()` has reached the deadline."""
    while poll() is None and time.monotonic() < deadline:
        time.sleep(pause)


class Halted(Exception):
    """Unwinds a thread whose job is over."""


class RunningPrograms:
    """Keeps count of a runtime's started programs, so that one thread can end those of all the others."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._count = 0
        self._halted = False

    @contextlib.contextmanager
    def counting(self, program: AbstractContextManager[Poll]) -> Iterator[Poll]:
        """Starts the program and counts it until it has ended. After `halt`, polling it raises Halted."""
        with self._changed:
            self._raise_if_halted()
            self._count += 1
        try:
            with program as poll:

                def poll_unless_halted() -> int | None:
                    self._raise_if_halted()
                    return poll()

                yield poll_unless_halted
        finally:
            with self._changed:
                self._count -= 1
                self._changed.notify_all()

    def halt(self) -> None:
        """Returns once every program has ended, or HALT_SECONDS have passed. No other can start afterwards."""
        with self._changed:
            self._halted = True
            self._changed.wait_for(lambda: self._count == 0, HALT_SECONDS)

    def _raise_if_halted(self) -> None:
        if self._halted:
            raise Halted


@dataclass(frozen=True)
class Gpu:
    """One GPU, as nvidia-smi names it."""

    index: str
    uuid: str
    #: The share of its memory that is free, where another program has some.
    free_share: float | None = None


class BindMount(NamedTuple):
    """A path of the host that a container sees."""

    target: Path
    source: Path
    read_only: bool


@dataclass(frozen=True)
class Launch:
    """How to start one of the harness's programs. Paths are the same inside an environment as on the host."""

    module: str
    arguments: Sequence[str]
    #: Its output is appended here.
    log: Path
    env: dict[str, str] = field(default_factory=dict)
    readable: Sequence[Path] = ()
    writable: Sequence[Path] = ()
    #: Whether it may use a GPU.
    gpu: bool = False
    #: Which GPUs it may use. If this is empty, it may use all that are visible.
    gpus: Sequence[Gpu] = ()
    #: Whether it must reach a server outside.
    network: bool = False

    def mounts(self) -> list[BindMount]:
        """Returns what a container must mount. A hub snapshot is a folder of links, so their targets come along."""
        sources: dict[Path, Path] = {}
        for path in self.readable:
            sources[path] = path.resolve()
            sources |= _linked_from(path)
        mounts = [BindMount(target, source, read_only=True) for target, source in sources.items()]
        mounts += [BindMount(path, path, read_only=False) for path in (*self.writable, self.log)]
        return mounts


def _linked_from(folder: Path) -> dict[Path, Path]:
    """Returns the paths outside a folder that its links name, each with the real file that is there."""
    if not folder.is_dir():
        return {}
    sources = {}
    for link in folder.iterdir():
        if not link.is_symlink():
            continue
        target = Path(os.path.normpath(folder / os.readlink(link)))
        if link.exists() and target.parent != folder:
            sources[target] = link.resolve()
    return sources


@dataclass(frozen=True)
class RuntimeOptions:
    """What a spec and the command line ask of a runtime."""

    #: Whether its programs must be able to use a GPU.
    gpu: bool = False
    refresh: bool = False
    base_image: str | None = None
    cuda_image: str | None = None


class RuntimeFacts(Protocol):
    """What planning needs to know of a runtime, which may be on other machines."""

    name: str
    #: The hardware and system, as seen from inside.
    machine: Machine

    def pythons(self) -> Sequence[str]:
        """Returns the Pythons to choose from where an entry leaves it open, best first."""

    def base(self, python: str) -> str:
        """Returns a text that identifies the image or interpreter under the environments for this Python.

        It is fetched if need be. Raises RunFailure if it can't be had.
        """

    def missing(self, lock: Lock) -> list[Layer]:
        """Returns the lock's layers that are not built yet."""


@runtime_checkable
class Runtime(RuntimeFacts, Protocol):
    """Builds environments on this machine, and starts programs in them. A new runtime subclasses this.

    It is made as `Runtime(cache, host, listener, options)`, which raises RunFailure if it can't work here.
    """

    running: RunningPrograms

    def summary(self) -> str:
        """Returns what `doctor` says of it."""

    def parts(self, lock: Lock) -> dict[str, str]:
        """Returns the venv or the images that make up an environment, each with the image under it."""

    def build(self, lock: Lock, log: Path, update: Update) -> None:
        """Builds the environment, unless it is built and whole. Raises RunFailure."""

    def start(self, lock: Lock, launch: Launch) -> AbstractContextManager[Poll]:
        """Returns a context in which the program runs. Leaving it ends the program and all that it started."""

    def lacking_tools(self, lock: Lock) -> str | None:
        """Returns why a serving engine could not compile its GPU kernels here, or None if nothing is in the way.

        Only a runtime that takes its compilers from the host needs to override this.
        """
        return None

    @staticmethod
    def end_leftover(noted: Mapping[str, Any]) -> bool:
        """Ends a program that a killed invocation had noted under `STARTED`. Returns False to be asked again."""

    @staticmethod
    def remove_parts(cache: Cache, parts: Sequence[str]) -> bool:
        """Removes these parts, which are given from the base up. Returns False if they have to stay."""

    @staticmethod
    def bytes_outside(parts: Mapping[str, str]) -> int:
        """Returns the disk space that these parts take outside the cache."""


def append_to_log(log: Path, text: str) -> None:
    """Adds the text to the log, with exactly one newline after it."""
    with log.open("a", encoding="utf-8") as file:
        file.write(text.rstrip("\n") + "\n")


def build_failure(reason: str, error: Exception | None = None) -> RunFailure:
    """Returns the failure for a build that went wrong.

    A full disk or a lost connection says nothing against the packages, so then the run only counts as not run.
    """
    output = error.output if isinstance(error, UvError) else ""
    if isinstance(error, Offline) or re.search(TRANSIENT, reason + output):
        return RunFailure("not_run", reason)
    return RunFailure("build_failed", reason)
