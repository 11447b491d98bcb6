"""Lists and prunes what the cache holds."""

import shutil
import time
from datetime import datetime, timedelta, timezone

from typing_extensions import TypedDict

from lora_parity.core.cache import Cache
from lora_parity.core.engines import main_packages
from lora_parity.core.errors import InputError
from lora_parity.core.files import remove
from lora_parity.envs.runtimes import ledger
from lora_parity.runner.cluster.node import RECEIVED
from lora_parity.spec.field_types import parse_size

#: Pruning without a limit removes the environments that have not been used for this long.
UNUSED_DAYS = 30


class ListedEnvironment(TypedDict):
    """One of the environments in the cache."""

    key: str
    runtime: str
    python: str
    #: These are the versions of the engines' main packages.
    packages: dict[str, str]
    #: It is the time of the last use, in ISO 8601.
    used: str
    in_use: bool


class CacheBytes(TypedDict):
    """How many bytes each kind of thing in the cache takes, and how many are free on its disk."""

    packages: int
    images: int
    records: int
    other: int
    free: int


class CacheDocument(TypedDict):
    """What `list_cache` returns, and `cache` prints with --json."""

    path: str
    #: The least recently used comes first.
    environments: list[ListedEnvironment]
    bytes: CacheBytes


class PruneDocument(CacheDocument):
    """What `prune_cache` returns: the cache as it is left, and the environments that were removed."""

    removed: list[ListedEnvironment]


def list_cache() -> CacheDocument:
    """Returns the stored environments, from the least recently used on, and the bytes of each kind of thing."""
    cache = Cache.default()
    cache.root.mkdir(parents=True, exist_ok=True)
    other_paths = [path for path in cache.root.iterdir() if path.name not in (*ledger.FOLDERS, "records")]
    return CacheDocument(
        path=str(cache.root),
        environments=[_listed(cache, environment) for environment in ledger.entries(cache)],
        bytes=CacheBytes(
            packages=ledger.bytes_in(cache.root / name for name in ledger.FOLDERS),
            images=ledger.bytes_outside(cache),
            records=ledger.bytes_in([cache.root / "records"]),
            other=ledger.bytes_in(other_paths),
            free=shutil.disk_usage(cache.root).free,
        ),
    )


def prune_cache(limit: int | str | None = None) -> PruneDocument:
    """Removes environments until the rest fit `limit`, which is in bytes or like 40GB. Records always stay.

    With no limit, it removes the environments that have long been unused.
    """
    if isinstance(limit, str):
        try:
            limit = parse_size(limit)
        except ValueError as error:
            raise InputError(f"--limit: {error}") from error
    cache = Cache.default()
    ledger.sweep(cache)
    removed = _evict_unused(cache) if limit is None else ledger.trim(cache, limit)
    if removed and not ledger.entries(cache):
        remove(cache.root / RECEIVED)
    return {**list_cache(), "removed": [_listed(cache, environment) for environment in removed]}


def _evict_unused(cache: Cache) -> list[ledger.StoredEnvironment]:
    """Removes the environments that have long been unused, and returns those that could be removed."""
    cutoff = time.time() - timedelta(days=UNUSED_DAYS).total_seconds()
    evicted = []
    for environment in ledger.entries(cache):
        if environment.used < cutoff and ledger.evict(cache, environment):
            evicted.append(environment)
    return evicted


def _listed(cache: Cache, environment: ledger.StoredEnvironment) -> ListedEnvironment:
    with cache.if_free(ledger.use_lock(environment.key)) as is_free:
        return ListedEnvironment(
            key=environment.key,
            runtime=environment.runtime,
            python=environment.python,
            packages={name: environment.pins[name] for name in main_packages() if name in environment.pins},
            used=datetime.fromtimestamp(environment.used, timezone.utc).isoformat(timespec="seconds"),
            in_use=not is_free,
        )
