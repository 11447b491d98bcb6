"""Keeps track of the environments and programs that a cache has made, and removes those that are left unused."""

import contextlib
import json
import os
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lora_parity.core.cache import Cache, clear_scratch, digest
from lora_parity.core.files import remove
from lora_parity.core.runtimes import RUNTIMES
from lora_parity.envs.lock import Lock
from lora_parity.envs.runtimes.base import STARTED, Runtime, RuntimeFacts
from lora_parity.envs.runtimes.venv import package_of, shared_bytecode

LEDGER = "environments"


@dataclass(frozen=True)
class StoredEnvironment:
    key: str
    runtime: str
    python: str
    pins: dict[str, str]
    #: See `torch_layer`.
    torch: str
    #: As `Runtime.parts` gives them, from the base up.
    parts: dict[str, str]
    used: float


def environment_key(runtime: RuntimeFacts, lock: Lock) -> str:
    """That of a user's environment stays when it is upgraded, so that nightly images don't fill the cache."""
    if lock.existing:
        return digest(lock.existing.environment.kind, lock.existing.environment.target)
    return digest(lock.digest, runtime.base(lock.target.python))


def home_of(cache: Cache, key: str) -> Path:
    """Where an environment's programs keep their own caches."""
    return cache.root / "homes" / key


def use_lock(key: str) -> str:
    return f"using-{key}"


def torch_layer(lock: Lock) -> str:
    """Equal for the locks that share their heaviest layer."""
    return digest(lock.target.python, {name: lock.pins[name] for name in lock.torch_packages})


def _entry(cache: Cache, key: str) -> StoredEnvironment | None:
    try:
        return StoredEnvironment(**cache.read(LEDGER, key))
    except TypeError:
        return None


def entries(cache: Cache) -> list[StoredEnvironment]:
    """The least recently used first."""
    found = (_entry(cache, path.stem) for path in (cache.root / LEDGER).glob("[!.]*.json"))
    return sorted((entry for entry in found if entry and entry.runtime in RUNTIMES), key=lambda entry: entry.used)


@contextlib.contextmanager
def in_use(cache: Cache, runtime: Runtime, lock: Lock) -> Iterator[None]:
    """Enter it before building. Nothing of the environment is evicted until the block ends."""
    if lock.existing:
        yield
        return
    key, parts = environment_key(runtime, lock), runtime.parts(lock)

    def note() -> None:
        with cache.exclusive(LEDGER):
            known = _entry(cache, key)
            every = (known.parts if known else {}) | parts
            entry = StoredEnvironment(
                key, runtime.name, lock.target.python, lock.pins, torch_layer(lock), every, time.time()
            )
            cache.write(LEDGER, key, vars(entry))

    with cache.shared(use_lock(key)):
        note()
        yield
        note()


#: The cache's folders that environments fill.
FOLDERS = ("uv", "venvs", "homes", "bytecode")


def bytes_in(folders: Iterable[Path]) -> int:
    """Hard links count once."""
    sizes = {}
    waiting = list(map(str, folders))
    while waiting:
        with contextlib.suppress(OSError), os.scandir(waiting.pop()) as listing:
            for found in listing:
                if found.is_dir(follow_symlinks=False):
                    waiting.append(found.path)
                elif found.inode() not in sizes:
                    sizes[found.inode()] = found.stat(follow_symlinks=False).st_size
    return sum(sizes.values())


def bytes_outside(cache: Cache) -> int:
    """What the runtimes keep outside the cache, such as images."""
    parts: dict[str, dict[str, str]] = defaultdict(dict)
    for entry in entries(cache):
        parts[entry.runtime] |= entry.parts
    return sum(RUNTIMES[name].load().bytes_outside(own) for name, own in parts.items())


def environment_bytes(cache: Cache) -> int:
    return bytes_in(cache.root / name for name in FOLDERS) + bytes_outside(cache)


def trim(cache: Cache, limit: int) -> list[StoredEnvironment]:
    """Evicts until the environments take at most `limit` bytes, or all that are left are in use."""
    evicted = []
    for entry in entries(cache):
        if limit and environment_bytes(cache) <= limit:
            break
        evicted += [entry] * evict(cache, entry)
    return evicted


def evict(cache: Cache, entry: StoredEnvironment) -> bool:
    """What another environment shares with it stays."""
    with cache.if_free(use_lock(entry.key)) as free, cache.exclusive(LEDGER):
        others = [other for other in entries(cache) if other.key != entry.key]
        own = [part for part in entry.parts if all(part not in other.parts for other in others)]
        if not free or not RUNTIMES[entry.runtime].load().remove_parts(cache, own):
            return False
        remove(home_of(cache, entry.key))
        unused = entry.pins.items() - {pin for other in others for pin in other.pins.items()}
        for package, pin in unused:
            remove(shared_bytecode(cache, entry.python, package, pin))
        # uv can forget only all releases of a package at once. It fetches a wheel again whose folder is gone.
        for info in list(cache.root.glob("uv/archive-v*/*/*.dist-info")):
            if package_of(info) in unused:
                cache.discard(info.parent)
        remove(cache.root / LEDGER / f"{entry.key}.json")
    return True


def sweep(cache: Cache) -> None:
    """Ends and removes what a killed invocation left behind."""
    for claim in cache.abandoned(STARTED):
        try:
            noted: dict[str, Any] = json.loads(claim.read_text("utf-8"))
        except (OSError, ValueError):
            noted = {}
        if all(row.load().end_leftover(noted) for row in RUNTIMES.values() if row.started_key in noted):
            remove(claim)
    for claim in cache.abandoned("scratch"):
        clear_scratch(claim)
