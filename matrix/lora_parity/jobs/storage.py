"""Lists and prunes what the cache holds."""

from __future__ import annotations

import shutil
import time
from datetime import datetime, timezone
from typing import Any

from lora_parity.cache import Cache
from lora_parity.execution.cluster.parcels import RECEIVED
from lora_parity.files import remove
from lora_parity.jobs.identity import MAIN_PACKAGES
from lora_parity.runtimes.eviction import FOLDERS, bytes_in, evict, image_bytes, trim
from lora_parity.runtimes.ledger import Entry, entries, use_lock
from lora_parity.runtimes.leftovers import sweep

UNUSED_DAYS = 30


def _described(cache: Cache, entry: Entry) -> dict[str, Any]:
    with cache.if_free(use_lock(entry.key)) as free:
        return {
            "key": entry.key,
            "runtime": entry.runtime,
            "python": entry.python,
            "packages": {name: entry.pins[name] for name in MAIN_PACKAGES if name in entry.pins},
            "used": datetime.fromtimestamp(entry.used, timezone.utc).isoformat(timespec="seconds"),
            "in_use": not free,
        }


def listing() -> dict[str, Any]:
    """The environments, from the least recently used on, and the bytes of each kind of thing."""
    cache = Cache.default()
    cache.root.mkdir(parents=True, exist_ok=True)
    others = [path for path in cache.root.iterdir() if path.name not in (*FOLDERS, "records")]
    return {
        "path": str(cache.root),
        "environments": [_described(cache, entry) for entry in entries(cache)],
        "bytes": {
            "packages": bytes_in(cache.root / name for name in FOLDERS),
            "images": image_bytes(cache),
            "records": bytes_in([cache.root / "records"]),
            "other": bytes_in(others),
            "free": shutil.disk_usage(cache.root).free,
        },
    }


def prune(limit: int | None = None) -> dict[str, Any]:
    """Down to `limit` bytes; or with none, the environments that have long been unused. Records always stay."""
    cache = Cache.default()
    sweep(cache)
    if limit is None:
        since = time.time() - UNUSED_DAYS * 86400
        evicted = [entry for entry in entries(cache) if entry.used < since and evict(cache, entry)]
    else:
        evicted = trim(cache, limit)
    if evicted and not entries(cache):
        remove(cache.root / RECEIVED)
    return listing() | {"removed": [_described(cache, entry) for entry in evicted]}
