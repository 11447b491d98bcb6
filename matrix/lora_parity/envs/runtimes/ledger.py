"""Keeps track of the environments and programs that a cache has made, and removes those that are left unused."""

import contextlib
import json
import os
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from lora_parity.core.cache import Cache, clear_scratch, digest
from lora_parity.core.files import remove, remove_drafts
from lora_parity.core.runtimes import HOST_RUNTIME, RUNTIMES
from lora_parity.envs.lock import Lock
from lora_parity.envs.programs.installing import PROGRAM_FOLDERS, stored_folders
from lora_parity.envs.runtimes.base import STARTED, Runtime, RuntimeFacts
from lora_parity.envs.runtimes.overlay import overlay_key
from lora_parity.envs.runtimes.site_packages import package_of, shared_bytecode
from lora_parity.envs.runtimes.table import RUNTIME_CLASSES

#: The cache's folder that has one entry for each environment, and the name of the lock that guards it.
LEDGER = "environments"
#: The cache's folders that environments fill.
FOLDERS = ("uv", "venvs", "homes", "bytecode", *PROGRAM_FOLDERS)


@dataclass(frozen=True)
class StoredEnvironment:
    """The ledger's entry for one environment. The cache stores these fields by name."""

    key: str
    runtime: str
    python: str
    pins: dict[str, str]
    #: The key that `torch_layer_key` gives for its lock.
    torch: str
    #: Its venv or images as `Runtime.parts` gives them, from the base up.
    parts: dict[str, str]
    #: When it was last used, in seconds since the epoch.
    used: float
    #: The folders that its programs and converters take up, as paths from the cache's root.
    program_folders: list[str] = field(default_factory=list)


def environment_key(runtime: RuntimeFacts, lock: Lock) -> str:
    """Returns the key of an environment's entry and of its home.

    That of a user's environment stays when it is upgraded, so that nightly images don't fill the cache.
    """
    if lock.existing:
        environment = lock.existing.environment
        return digest(environment.kind, environment.target)
    return digest(lock.digest, runtime.base(lock.target.python))


def home_of(cache: Cache, key: str) -> Path:
    """Returns the folder in which an environment's programs keep their own caches."""
    return cache.root / "homes" / key


def use_lock(key: str) -> str:
    """Returns the name of the file lock that all jobs which use an environment share."""
    return f"using-{key}"


def torch_layer_key(lock: Lock) -> str:
    """Returns a key that is equal for the locks which share their heaviest layer."""
    return digest(lock.target.python, lock.torch_pins)


def _read_entry(cache: Cache, key: str) -> StoredEnvironment | None:
    """Returns None for an entry that is missing or damaged."""
    try:
        return StoredEnvironment(**cache.read(LEDGER, key))
    except TypeError:
        return None


def entries(cache: Cache) -> list[StoredEnvironment]:
    """Returns the environments that the cache has, the least recently used first."""
    stored = []
    for path in (cache.root / LEDGER).glob("[!.]*.json"):
        entry = _read_entry(cache, path.stem)
        if entry and entry.runtime in RUNTIMES:
            stored.append(entry)
    return sorted(stored, key=lambda entry: entry.used)


@contextlib.contextmanager
def in_use(cache: Cache, runtime: Runtime, lock: Lock) -> Iterator[None]:
    """Keeps all of an environment from being evicted until the block ends. Enter it before building."""
    if lock.existing and not lock.overlay:
        yield
        return
    entry = _entry_for(cache, runtime, lock)
    with cache.shared(use_lock(entry.key)):
        _note_use(cache, entry)
        yield
        _note_use(cache, _entry_for(cache, runtime, lock))


def _entry_for(cache: Cache, runtime: Runtime, lock: Lock) -> StoredEnvironment:
    """Returns the entry of an environment that is being used now. Of an overlay's, only the overlay is the cache's."""
    python = lock.target.python
    if lock.overlay:
        key = overlay_key(lock)
        return StoredEnvironment(key, HOST_RUNTIME, python, lock.overlay, torch="", parts={key: ""}, used=time.time())
    return StoredEnvironment(
        key=environment_key(runtime, lock),
        runtime=runtime.name,
        python=python,
        pins=lock.pins,
        torch=torch_layer_key(lock),
        parts=runtime.parts(lock),
        used=time.time(),
        program_folders=sorted(stored_folders(cache, lock)),
    )


def _note_use(cache: Cache, entry: StoredEnvironment) -> None:
    """Stores the entry, with the parts and the folders that the environment had before too."""
    with cache.exclusive(LEDGER):
        if earlier := _read_entry(cache, entry.key):
            program_folders = sorted({*earlier.program_folders, *entry.program_folders})
            entry = replace(entry, parts=earlier.parts | entry.parts, program_folders=program_folders)
        cache.write(LEDGER, entry.key, vars(entry))


def bytes_in(folders: Iterable[Path]) -> int:
    """Returns the size of all files in these folders. Hard links count once, and what can't be read doesn't count."""
    size_by_inode = {}
    waiting = [str(folder) for folder in folders]
    while waiting:
        with contextlib.suppress(OSError), os.scandir(waiting.pop()) as children:
            for child in children:
                if child.is_dir(follow_symlinks=False):
                    waiting.append(child.path)
                elif child.inode() not in size_by_inode:
                    size_by_inode[child.inode()] = child.stat(follow_symlinks=False).st_size
    return sum(size_by_inode.values())


def bytes_outside(cache: Cache) -> int:
    """Returns the size of what the runtimes keep outside the cache, such as images."""
    parts_by_runtime: dict[str, dict[str, str]] = defaultdict(dict)
    for entry in entries(cache):
        parts_by_runtime[entry.runtime] |= entry.parts
    return sum(RUNTIME_CLASSES[name]().bytes_outside(parts) for name, parts in parts_by_runtime.items())


def environment_bytes(cache: Cache) -> int:
    """Returns the disk space that all environments take, inside the cache and outside it."""
    return bytes_in(cache.root / name for name in FOLDERS) + bytes_outside(cache)


def trim(cache: Cache, limit: int) -> list[StoredEnvironment]:
    """Evicts environments until they take at most `limit` bytes or all that are left are in use, and returns them."""
    evicted = []
    for entry in entries(cache):
        # With a limit of 0 all must go, so there is no need to measure them.
        if limit and environment_bytes(cache) <= limit:
            break
        if evict(cache, entry):
            evicted.append(entry)
    return evicted


def evict(cache: Cache, entry: StoredEnvironment) -> bool:
    """Removes an environment, but for what it shares with another. Returns False if it has to stay."""
    with cache.if_free(use_lock(entry.key)) as unused, cache.exclusive(LEDGER):
        if not unused:
            return False
        others = [other for other in entries(cache) if other.key != entry.key]
        if not RUNTIME_CLASSES[entry.runtime]().remove_parts(cache, _unshared_parts(entry, others)):
            return False
        remove(home_of(cache, entry.key))
        _remove_unshared_packages(cache, entry, others)
        _remove_unshared_programs(cache, entry, others)
        remove(cache.root / LEDGER / f"{entry.key}.json")
    return True


def _unshared_parts(entry: StoredEnvironment, others: list[StoredEnvironment]) -> list[str]:
    shared: set[str] = set()
    for other in others:
        shared.update(other.parts)
    return [part for part in entry.parts if part not in shared]


def _remove_unshared_packages(cache: Cache, entry: StoredEnvironment, others: list[StoredEnvironment]) -> None:
    """Removes the bytecode and the unpacked wheel of each release that only this environment has."""
    releases = set(entry.pins.items())
    for other in others:
        releases.difference_update(other.pins.items())
    for package, pin in releases:
        remove(shared_bytecode(cache, entry.python, package, pin))
    # uv can forget only all releases of a package at once. It fetches a wheel again whose folder is gone.
    for dist_info in list(cache.root.glob("uv/archive-v*/*/*.dist-info")):
        if package_of(dist_info) in releases:
            cache.discard(dist_info.parent)


def _remove_unshared_programs(cache: Cache, entry: StoredEnvironment, others: list[StoredEnvironment]) -> None:
    """Removes the installations, converters and conda packages that only this environment has."""
    unshared = set(entry.program_folders)
    for other in others:
        unshared.difference_update(other.program_folders)
    for folder in unshared:
        cache.discard(cache.root / folder)
        remove_drafts(cache.root / folder)


def sweep(cache: Cache) -> None:
    """Ends the programs and removes the temporary folders that a killed invocation left behind."""
    for claim in cache.abandoned(STARTED):
        if _end_noted_program(claim):
            remove(claim)
    for claim in cache.abandoned("scratch"):
        clear_scratch(claim)


def _end_noted_program(claim: Path) -> bool:
    """Has the runtime that noted a program in this claim end it. Returns False if that must be tried again."""
    try:
        noted: dict[str, Any] = json.loads(claim.read_text("utf-8"))
    except (OSError, ValueError):
        return True  # Nothing was noted, so there is nothing to end.
    names = [name for name, runtime_type in RUNTIMES.items() if runtime_type.started_key in noted]
    return all(RUNTIME_CLASSES[name]().end_leftover(noted) for name in names)
