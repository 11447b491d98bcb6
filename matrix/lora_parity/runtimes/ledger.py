"""The list of the environments that this cache has made, with when each was last used."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from lora_parity.cache import Cache, digest
from lora_parity.environments.lock import Lock
from lora_parity.runtimes.base import Description, Runtime

LEDGER = "environments"


@dataclass(frozen=True)
class Entry:
    key: str
    runtime: str
    python: str
    pins: dict[str, str]
    #: See `torch_layer`.
    torch: str
    #: As `Runtime.parts` gives them, from the base up.
    parts: dict[str, str]
    used: float


def environment_key(runtime: Description, lock: Lock) -> str:
    return digest(lock.digest, runtime.base(lock.target.python))


def home_of(cache: Cache, key: str) -> Path:
    """Where an environment's programs keep their own caches."""
    return cache.root / "homes" / key


def use_lock(key: str) -> str:
    return f"using-{key}"


def torch_layer(lock: Lock) -> str:
    """Equal for the locks that share their heaviest layer."""
    return digest(lock.target.python, {name: lock.pins[name] for name in lock.torch_packages})


def _entry(cache: Cache, key: str) -> Entry | None:
    try:
        return Entry(**cache.read(LEDGER, key))
    except TypeError:
        return None


def entries(cache: Cache) -> list[Entry]:
    """The least recently used first."""
    found = (_entry(cache, path.stem) for path in (cache.root / LEDGER).glob("[!.]*.json"))
    return sorted(filter(None, found), key=lambda entry: entry.used)


@contextlib.contextmanager
def in_use(cache: Cache, runtime: Runtime, lock: Lock) -> Iterator[None]:
    """Enter it before building. Nothing of the environment is evicted until the block ends."""
    key, parts = environment_key(runtime, lock), runtime.parts(lock)

    def note() -> None:
        with cache.exclusive(LEDGER):
            known = _entry(cache, key)
            every = (known.parts if known else {}) | parts
            entry = Entry(key, runtime.name, lock.target.python, lock.pins, torch_layer(lock), every, time.time())
            cache.write(LEDGER, key, vars(entry))

    with cache.shared(use_lock(key)):
        note()
        yield
        note()
