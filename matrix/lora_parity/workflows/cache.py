"""Lists and prunes what the cache holds."""

import shutil
import time
from datetime import datetime, timezone
from typing import Any

from lora_parity.core.cache import Cache
from lora_parity.core.engines import main_packages
from lora_parity.core.errors import InputError
from lora_parity.core.files import remove
from lora_parity.envs.runtimes import ledger
from lora_parity.runner.cluster.node import RECEIVED
from lora_parity.spec.schema import parse_size

UNUSED_DAYS = 30


def _described(cache: Cache, entry: ledger.StoredEnvironment) -> dict[str, Any]:
    with cache.if_free(ledger.use_lock(entry.key)) as free:
        return {
            "key": entry.key,
            "runtime": entry.runtime,
            "python": entry.python,
            "packages": {name: entry.pins[name] for name in main_packages() if name in entry.pins},
            "used": datetime.fromtimestamp(entry.used, timezone.utc).isoformat(timespec="seconds"),
            "in_use": not free,
        }


def list_cache() -> dict[str, Any]:
    """The environments, from the least recently used on, and the bytes of each kind of thing."""
    cache = Cache.default()
    cache.root.mkdir(parents=True, exist_ok=True)
    others = [path for path in cache.root.iterdir() if path.name not in (*ledger.FOLDERS, "records")]
    return {
        "path": str(cache.root),
        "environments": [_described(cache, entry) for entry in ledger.entries(cache)],
        "bytes": {
            "packages": ledger.bytes_in(cache.root / name for name in ledger.FOLDERS),
            "images": ledger.bytes_outside(cache),
            "records": ledger.bytes_in([cache.root / "records"]),
            "other": ledger.bytes_in(others),
            "free": shutil.disk_usage(cache.root).free,
        },
    }


def prune_cache(limit: int | str | None = None) -> dict[str, Any]:
    """Down to `limit`, in bytes or like 40GB; or with none, those that have long been unused. Records always stay."""
    try:
        limit = parse_size(limit) if isinstance(limit, str) else limit
    except ValueError as error:
        raise InputError(f"--limit: {error}") from error
    cache = Cache.default()
    ledger.sweep(cache)
    if limit is None:
        since = time.time() - UNUSED_DAYS * 86400
        evicted = [entry for entry in ledger.entries(cache) if entry.used < since and ledger.evict(cache, entry)]
    else:
        evicted = ledger.trim(cache, limit)
    if evicted and not ledger.entries(cache):
        remove(cache.root / RECEIVED)
    return list_cache() | {"removed": [_described(cache, entry) for entry in evicted]}
