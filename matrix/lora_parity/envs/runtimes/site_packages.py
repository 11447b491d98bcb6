"""Works on the packages in a venv's site-packages: finds those that are damaged, and shares their bytecode."""

import contextlib
import csv
import os
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path

from packaging.utils import canonicalize_name

from lora_parity.core.cache import Cache, digest
from lora_parity.envs.lock import Lock


def package_of(dist_info: Path) -> tuple[str, str]:
    """Returns the name and the version of the package that a .dist-info folder describes."""
    name, _, version = dist_info.stem.partition("-")
    return canonicalize_name(name), version


def damaged_packages(site: Path, packages: Collection[str]) -> set[str]:
    """Returns those of the packages that lack a file, or have one of another size than their RECORD gives.

    A file that two packages bring may be either's.
    """
    # For each file, the size that each package which brings it has recorded.
    recorded_sizes: dict[str, dict[str, str]] = defaultdict(dict)
    damaged = set(packages)
    for dist_info in site.glob("*.dist-info"):
        package, _version = package_of(dist_info)
        try:
            with (dist_info / "RECORD").open(encoding="utf-8", newline="") as record:
                for path, _hash, size in filter(None, csv.reader(record)):
                    recorded_sizes[path][package] = size
        except (OSError, ValueError, csv.Error):
            continue
        # A RECORD lists itself, so one that doesn't has been cut short.
        if package in recorded_sizes.get(f"{dist_info.name}/RECORD", ()):
            damaged.discard(package)
    for path, size_by_package in recorded_sizes.items():
        if not _is_whole(f"{site}/{path}", size_by_package.values()):
            damaged.update(size_by_package)
    return damaged & set(packages)


def _is_whole(path: str, recorded_sizes: Collection[str]) -> bool:
    """Returns whether a file has one of these sizes, where the empty text allows any. Only bytecode may be missing."""
    try:
        size = os.stat(path).st_size
    except OSError:
        return path.endswith(".pyc")
    return str(size) in recorded_sizes or "" in recorded_sizes


def shared_bytecode(cache: Cache, python: str, package: str, pin: str) -> Path:
    """Returns the folder with the bytecode of one release for one Python, which all venvs share."""
    return cache.root / "bytecode" / f"{package}-{pin}-{python}"


def share_bytecode(cache: Cache, lock: Lock, prefix: Path, site: Path, interpreter: Path) -> None:
    """Lets venvs share the bytecode of the releases that they have in common. Compiling it is half of a first start.

    Python keeps a module's bytecode at its path under `prefix`, which is the run's PYTHONPYCACHEPREFIX, so links are
    put there. That is safe, since Python holds bytecode against its source before any use.
    """
    python = lock.target.python
    shared_by_source = {}
    for package, pin in lock.pins.items():
        shared_by_source[site / package.replace("-", "_")] = shared_bytecode(cache, python, package, pin)
    standard_library = interpreter.parents[1] / f"lib/python{python}"
    shared_by_source[standard_library] = shared_bytecode(cache, python, "python", digest(str(standard_library)))
    for source, shared in shared_by_source.items():
        if not source.is_dir():
            continue
        link = prefix / source.relative_to("/")
        shared.mkdir(parents=True, exist_ok=True)
        link.parent.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(FileExistsError):
            link.symlink_to(shared)
