"""Environments as uv venvs. This needs nothing but Python, and isolates nothing."""

import contextlib
import csv
import os
import shutil
import subprocess
import sys
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from packaging.utils import canonicalize_name

from lora_parity.core.cache import Cache, digest
from lora_parity.core.errors import RunFailure
from lora_parity.core.events import Listener, Update
from lora_parity.core.files import remove, remove_drafts
from lora_parity.envs.index import PYTHONS
from lora_parity.envs.lock import Layer, Lock
from lora_parity.envs.quirks import quirks
from lora_parity.envs.runtimes.base import Launch, Machine, Poll, RunningPrograms, RuntimeOptions, append, build_failure
from lora_parity.envs.runtimes.processes import host_process
from lora_parity.envs.uv import Uv, UvError


def package_of(info: Path) -> tuple[str, str]:
    """The name and version of a .dist-info folder."""
    name, _, version = info.stem.partition("-")
    return canonicalize_name(name), version


def damaged(site: Path, packages: Collection[str]) -> set[str]:
    """Those that lack a file, or have one of another size. A file that two of them bring may be either's."""
    owners: dict[str, dict[str, str]] = defaultdict(dict)
    found = set(packages)
    for info in site.glob("*.dist-info"):
        name = package_of(info)[0]
        try:
            with (info / "RECORD").open(encoding="utf-8", newline="") as listing:
                for path, _, size in filter(None, csv.reader(listing)):
                    owners[path][name] = size
        except (OSError, ValueError, csv.Error):
            continue
        if name in owners.get(f"{info.name}/RECORD", ()):
            found.discard(name)
    for path, sizes in owners.items():
        try:
            whole = not {"", str(os.stat(f"{site}/{path}").st_size)}.isdisjoint(sizes.values())
        except OSError:
            whole = path.endswith(".pyc")
        if not whole:
            found.update(sizes)
    return found & set(packages)


def shared_bytecode(cache: Cache, python: str, package: str, pin: str) -> Path:
    return cache.root / "bytecode" / f"{package}-{pin}-{python}"


def share_bytecode(cache: Cache, lock: Lock, prefix: Path, site: Path, interpreter: Path) -> None:
    """Lets venvs share the bytecode of the releases that they have in common. Compiling it is half of a first start.

    Python keeps a module's bytecode at its path under `prefix`, and holds it against the source before any use.
    """
    python = lock.target.python
    library = interpreter.parents[1] / f"lib/python{python}"
    folders = {
        site / name.replace("-", "_"): shared_bytecode(cache, python, name, pin) for name, pin in lock.pins.items()
    }
    folders[library] = shared_bytecode(cache, python, "python", digest(str(library)))
    for source, shared in folders.items():
        if source.is_dir():
            link = prefix / source.relative_to("/")
            shared.mkdir(parents=True, exist_ok=True)
            link.parent.mkdir(parents=True, exist_ok=True)
            with contextlib.suppress(FileExistsError):
                link.symlink_to(shared)


class VenvRuntime:
    name = "venv"

    def __init__(self, cache: Cache, machine: Machine, listener: Listener, _options: RuntimeOptions) -> None:
        self.machine = machine
        self.running = RunningPrograms()
        self._cache = cache
        self._listener = listener
        self._uv = Uv(cache)
        self._interpreters: dict[str, dict[str, Any] | RunFailure] = {}

    def summary(self) -> str:
        return f"{self._uv.call('--version').strip()} on Python {self.machine.python}"

    def pythons(self) -> Sequence[str]:
        """The tool's own Python comes first, since it needs no download."""
        return sorted(PYTHONS, key=lambda python: python != self.machine.python)

    def base(self, python: str) -> str:
        return f"{self._interpreter(python)['version']} glibc {self.machine.glibc}"

    def _interpreter(self, python: str) -> dict[str, Any]:
        if python not in self._interpreters:
            try:
                self._interpreters[python] = self._locate(python)
            except UvError as error:
                reason = f"Python {python} is not installed, and uv could not fetch it: {error}"
                self._interpreters[python] = RunFailure("skipped", reason)
        found = self._interpreters[python]
        if isinstance(found, RunFailure):
            raise found
        return found

    def _locate(self, python: str) -> dict[str, Any]:
        if python == self.machine.python:
            return {"path": os.path.realpath(sys.executable), "version": sys.version}
        known: dict[str, Any] | None = self._cache.read("interpreters", python)
        if known and os.path.exists(known["path"]) and os.stat(known["path"]).st_mtime_ns == known["modified"]:
            return known
        find = ("python", "find", "--system", "--no-project", f"cpython@{python}")
        try:
            found = self._uv.call(*find)
        except UvError:
            with self._listener.step(f"fetching Python {python}"):
                self._uv.call("python", "install", "--no-bin", python)
            found = self._uv.call(*find)
        # What uv finds may be a version manager's script, so the interpreter is asked for its own path.
        ask = [found.strip(), "-c", "import os, sys; print(os.path.realpath(sys.executable), sys.version, sep='\\n')"]
        path, version = subprocess.check_output(ask, text=True, cwd=self._cache.root).strip().split("\n", 1)
        known = {"path": path, "version": version, "modified": os.stat(path).st_mtime_ns}
        self._cache.write("interpreters", python, known)
        return known

    def lacking_tools(self, lock: Lock) -> str | None:
        """On a GPU, the engines compile kernels as they start, with the host's programs."""
        python, interpreter = lock.target.python, Path(self._interpreter(lock.target.python)["path"])
        if not any(map(shutil.which, [os.environ.get("CC", "gcc"), "clang"])):
            return "Triton needs a C compiler, and this machine has none. Install gcc, or use `--runtime docker`"
        if not any(interpreter.parents[1].glob(f"include/python{python}*/Python.h")):
            return f"Triton needs Python.h. Install python{python}-dev, or use `--runtime docker`"
        homes = (os.environ.get(name, "/usr/local/cuda") for name in ("CUDA_HOME", "CUDA_PATH"))
        has_nvcc = shutil.which("nvcc") or any(Path(home, "bin/nvcc").exists() for home in homes)
        needing = lock.pins.keys() & set(quirks().needs_nvcc)
        if needing and not has_nvcc and "nvidia-cuda-nvcc" not in lock.pins:
            return f"{min(needing)} needs nvcc. Set CUDA_HOME to a CUDA toolkit, or use `--runtime docker`"
        return None

    def _key(self, lock: Lock) -> str:
        return digest(lock.digest, self._interpreter(lock.target.python))

    def _folder(self, lock: Lock) -> Path:
        return self._cache.root / "venvs" / self._key(lock)

    def _site(self, lock: Lock) -> Path:
        return self._folder(lock) / f"lib/python{lock.target.python}/site-packages"

    def missing(self, lock: Lock) -> list[Layer]:
        """Venvs are hard links into uv's cache, so a layer that another venv has costs nothing."""
        holders = ((layer, self._cache.read("unpacked", _layer_key(lock, layer))) for layer in lock.layers())
        whole = self._folder(lock).exists()
        return [
            layer for layer, key in holders if not (whole or (key and (self._cache.root / f"venvs/{key}").exists()))
        ]

    def parts(self, lock: Lock) -> dict[str, str]:
        return {self._key(lock): ""}

    def build(self, lock: Lock, log: Path, update: Update) -> None:
        def make(folder: Path) -> None:
            python = self._interpreter(lock.target.python)["path"]
            self._uv.call("venv", "--relocatable", "--no-project", "--python", python, folder)
            for layer in lock.layers():
                update(f"{layer.name} layer, {len(layer.pins)} packages")
                self._uv.install(layer.pins, lock.target, "--python", folder / "bin/python")
                self._cache.write("unpacked", _layer_key(lock, layer), self._key(lock))

        folder = self._folder(lock)
        try:
            with self._cache.exclusive(f"mending-{folder.name}"):
                if not ((folder / "bin/python").exists() and (folder / "pyvenv.cfg").exists()):
                    remove(folder)
                self._cache.made("venvs", folder.name, make)
                if broken := {name: lock.pins[name] for name in sorted(damaged(self._site(lock), lock.pins))}:
                    self._listener.note(f"Files of {', '.join(broken)} are damaged, so they are installed again.")
                    self._install_afresh(lock, broken)
        except UvError as error:
            append(log, error.output)
            raise build_failure(str(error), error) from error

    def _install_afresh(self, lock: Lock, pins: dict[str, str]) -> None:
        """Not from uv's cache, whose files are the same ones."""
        for info in self._site(lock).glob("*.dist-info"):
            if package_of(info)[0] in pins:
                remove(info)
        self._uv.install(pins, lock.target, "--no-cache", "--python", self._folder(lock) / "bin/python")

    def start(self, lock: Lock, launch: Launch) -> AbstractContextManager[Poll]:
        if prefix := launch.env.get("PYTHONPYCACHEPREFIX"):
            python = Path(self._interpreter(lock.target.python)["path"])
            share_bytecode(self._cache, lock, Path(prefix), self._site(lock), python)
        return self.running.counting(host_process(self._cache, self._folder(lock) / "bin/python", launch))

    @staticmethod
    def end_leftover(noted: Mapping[str, Any]) -> bool:
        """Process ids are used again, so the session counts only if one of its processes works in the noted folder."""
        import psutil

        folder, members, ours = Path(noted["folder"]), [], False
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error, OSError):
                if os.getsid(process.pid) == noted["session"]:
                    members.append(process)
                    ours |= Path(process.cwd()) == folder
        for process in members if ours else ():
            with contextlib.suppress(psutil.Error):
                process.kill()
        if folder.name.startswith("lp-"):
            remove(folder)
        return True

    @staticmethod
    def remove_parts(cache: Cache, parts: Sequence[str]) -> bool:
        for key in parts:
            cache.discard(cache.root / "venvs" / key)
            remove_drafts(cache.root / "venvs" / key)
        return True

    @staticmethod
    def bytes_outside(parts: Mapping[str, str]) -> int:
        return 0


def _layer_key(lock: Lock, layer: Layer) -> str:
    return digest(lock.target.python, layer.pins)
