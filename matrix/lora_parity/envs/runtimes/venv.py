"""Builds environments as uv venvs. This needs nothing but Python, and isolates nothing."""

import os
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, TypedDict

from lora_parity.core.cache import Cache, digest
from lora_parity.core.errors import RunFailure
from lora_parity.core.events import Listener, Update
from lora_parity.core.files import remove, remove_drafts
from lora_parity.envs.index import PYTHONS
from lora_parity.envs.lock import Layer, Lock
from lora_parity.envs.quirks import quirks
from lora_parity.envs.runtimes.base import (
    Launch,
    Machine,
    Poll,
    RunningPrograms,
    Runtime,
    RuntimeOptions,
    append_to_log,
    build_failure,
)
from lora_parity.envs.runtimes.processes import end_session, host_process
from lora_parity.envs.runtimes.site_packages import damaged_packages, package_of, share_bytecode
from lora_parity.envs.uv import Uv, UvError

PRINT_PATH_AND_VERSION = "import os, sys; print(os.path.realpath(sys.executable), sys.version, sep='\\n')"


class HostPython(TypedDict):
    """An interpreter on this machine that venvs are made from. A venv's key holds all of its keys."""

    path: str
    #: Its `sys.version`.
    version: str


class StoredHostPython(HostPython):
    """One that is not the tool's own. The cache keeps it for as long as its file is not modified."""

    modified: int


class VenvRuntime(Runtime):
    """Makes a venv in the cache for each lock, and runs programs in it as processes of the host."""

    name = "venv"

    def __init__(self, cache: Cache, machine: Machine, listener: Listener, _options: RuntimeOptions) -> None:
        self.machine = machine
        self.running = RunningPrograms()
        self._cache = cache
        self._listener = listener
        self._uv = Uv(cache)
        #: Each Python that has been looked for, or the reason why it can't be had.
        self._interpreters: dict[str, HostPython | RunFailure] = {}

    def summary(self) -> str:
        uv_version = self._uv.call("--version").strip()
        return f"{uv_version} on Python {self.machine.python}"

    def pythons(self) -> Sequence[str]:
        """Returns the Pythons to choose from. The tool's own comes first, since it needs no download."""
        return sorted(PYTHONS, key=lambda python: python != self.machine.python)

    def base(self, python: str) -> str:
        return f"{self._interpreter(python)['version']} glibc {self.machine.glibc}"

    def _interpreter(self, python: str) -> HostPython:
        """Returns the interpreter for a version such as 3.11, which is looked for only once. Raises RunFailure."""
        if python not in self._interpreters:
            try:
                self._interpreters[python] = self._locate(python)
            except UvError as error:
                reason = f"Python {python} is not installed, and uv could not fetch it: {error}"
                self._interpreters[python] = RunFailure("skipped", reason)
        interpreter = self._interpreters[python]
        if isinstance(interpreter, RunFailure):
            raise interpreter
        return interpreter

    def _interpreter_path(self, lock: Lock) -> Path:
        return Path(self._interpreter(lock.target.python)["path"])

    def _locate(self, python: str) -> HostPython:
        if python == self.machine.python:
            return HostPython(path=os.path.realpath(sys.executable), version=sys.version)
        stored: StoredHostPython | None = self._cache.read("interpreters", python)
        if stored and _is_unchanged(stored):
            return stored
        # What uv finds may be a version manager's script, so the interpreter is asked for its own path.
        command = [self._find_or_fetch(python), "-c", PRINT_PATH_AND_VERSION]
        output = subprocess.check_output(command, text=True, cwd=self._cache.root)
        path, version = output.strip().split("\n", 1)
        interpreter = StoredHostPython(path=path, version=version, modified=os.stat(path).st_mtime_ns)
        self._cache.write("interpreters", python, interpreter)
        return interpreter

    def _find_or_fetch(self, python: str) -> str:
        """Returns a program that starts this Python, which uv fetches if the machine lacks it."""
        find_command = ("python", "find", "--system", "--no-project", f"cpython@{python}")
        try:
            return self._uv.call(*find_command).strip()
        except UvError:
            with self._listener.step(f"fetching Python {python}"):
                self._uv.call("python", "install", "--no-bin", python)
            return self._uv.call(*find_command).strip()

    def lacking_tools(self, lock: Lock) -> str | None:
        """Returns what the host lacks of the programs with which engines compile their GPU kernels as they start."""
        python = lock.target.python
        python_prefix = self._interpreter_path(lock).parents[1]
        if not shutil.which(os.environ.get("CC", "gcc")) and not shutil.which("clang"):
            return "Triton needs a C compiler, and this machine has none. Install gcc, or use `--runtime docker`"
        if not any(python_prefix.glob(f"include/python{python}*/Python.h")):
            return f"Triton needs Python.h. Install python{python}-dev, or use `--runtime docker`"
        needing_nvcc = lock.pins.keys() & set(quirks().needs_nvcc)
        if needing_nvcc and "nvidia-cuda-nvcc" not in lock.pins and not _host_has_nvcc():
            return f"{min(needing_nvcc)} needs nvcc. Set CUDA_HOME to a CUDA toolkit, or use `--runtime docker`"
        return None

    def _venv_key(self, lock: Lock) -> str:
        return digest(lock.python_side().digest, self._interpreter(lock.target.python))

    def _venv(self, lock: Lock) -> Path:
        return _venv_folder(self._cache, self._venv_key(lock))

    def _site_packages(self, lock: Lock) -> Path:
        return self._venv(lock) / f"lib/python{lock.target.python}/site-packages"

    def missing(self, lock: Lock) -> list[Layer]:
        """Returns the layers that no venv has. Venvs are hard links into uv's cache, so any other costs nothing."""
        layers = lock.layers()
        if self._venv(lock).exists():
            return []
        return [layer for layer in layers if not self._is_in_a_venv(lock, layer)]

    def _is_in_a_venv(self, lock: Lock, layer: Layer) -> bool:
        venv_key = self._cache.read("unpacked", _layer_key(lock, layer))
        return bool(venv_key) and _venv_folder(self._cache, str(venv_key)).exists()

    def parts(self, lock: Lock) -> dict[str, str]:
        return {self._venv_key(lock): ""}

    def build(self, lock: Lock, log: Path, update: Update) -> None:
        venv = self._venv(lock)
        try:
            with self._cache.exclusive(f"mending-{venv.name}"):
                can_start = (venv / "bin/python").exists() and (venv / "pyvenv.cfg").exists()
                if not can_start:
                    remove(venv)
                self._cache.made("venvs", venv.name, lambda draft: self._make_venv(lock, draft, update))
                self._reinstall_damaged(lock)
        except UvError as error:
            append_to_log(log, error.output)
            raise build_failure(str(error), error) from error

    def _make_venv(self, lock: Lock, folder: Path, update: Update) -> None:
        self._uv.call("venv", "--relocatable", "--no-project", "--python", self._interpreter_path(lock), folder)
        for layer in lock.layers():
            update(f"{layer.name} layer, {len(layer.pins)} packages")
            self._uv.install(layer.pins, lock.target, "--python", folder / "bin/python")
            self._cache.write("unpacked", _layer_key(lock, layer), self._venv_key(lock))

    def _reinstall_damaged(self, lock: Lock) -> None:
        """Installs damaged packages again. They don't come from uv's cache, whose files are the same ones."""
        site = self._site_packages(lock)
        damaged = sorted(damaged_packages(site, lock.python_side().pins))
        if not damaged:
            return
        self._listener.note(f"Files of {', '.join(damaged)} are damaged, so they are installed again.")
        for dist_info in site.glob("*.dist-info"):
            package, _version = package_of(dist_info)
            if package in damaged:
                remove(dist_info)
        pins = {package: lock.pins[package] for package in damaged}
        self._uv.install(pins, lock.target, "--no-cache", "--python", self._venv(lock) / "bin/python")

    def start(self, lock: Lock, launch: Launch) -> AbstractContextManager[Poll]:
        if prefix := launch.env.get("PYTHONPYCACHEPREFIX"):
            share_bytecode(self._cache, lock, Path(prefix), self._site_packages(lock), self._interpreter_path(lock))
        return self.running.counting(host_process(self._cache, self._venv(lock) / "bin/python", launch))

    @staticmethod
    def end_leftover(noted: Mapping[str, Any]) -> bool:
        end_session(noted["session"], Path(noted["folder"]))
        return True

    @staticmethod
    def remove_parts(cache: Cache, parts: Sequence[str]) -> bool:
        for key in parts:
            venv = _venv_folder(cache, key)
            cache.discard(venv)
            remove_drafts(venv)
        return True

    @staticmethod
    def bytes_outside(parts: Mapping[str, str]) -> int:
        return 0


def _venv_folder(cache: Cache, key: str) -> Path:
    return cache.root / "venvs" / key


def _layer_key(lock: Lock, layer: Layer) -> str:
    """Returns the key under which the cache notes the last venv that got this layer."""
    return digest(lock.target.python, layer.pins)


def _is_unchanged(interpreter: StoredHostPython) -> bool:
    path = interpreter["path"]
    return os.path.exists(path) and os.stat(path).st_mtime_ns == interpreter["modified"]


def _host_has_nvcc() -> bool:
    if shutil.which("nvcc"):
        return True
    toolkits = [os.environ.get(name, "/usr/local/cuda") for name in ("CUDA_HOME", "CUDA_PATH")]
    return any(Path(toolkit, "bin/nvcc").exists() for toolkit in toolkits)
