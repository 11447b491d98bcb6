"""Lets venvs share the bytecode of the releases that they have in common. Compiling it is half of a first start."""

from __future__ import annotations

import contextlib
from pathlib import Path

from lora_parity.cache import Cache, digest
from lora_parity.environments.lock import Lock


def shared_bytecode(cache: Cache, python: str, package: str, pin: str) -> Path:
    return cache.root / "bytecode" / f"{package}-{pin}-{python}"


def share_bytecode(cache: Cache, lock: Lock, prefix: Path, site: Path, interpreter: Path) -> None:
    """Python keeps a module's bytecode at its path under `prefix`, and holds it against the source before any use."""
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
