"""Records by content key."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

from lora_parity.cache import Cache
from lora_parity_harness.protocol import RECORD_FORMAT, Record


@dataclass(frozen=True)
class Store:
    cache: Cache

    def get(self, key: str) -> Record | None:
        try:
            record = Record(**self.cache.read("records", key))
        except TypeError:
            return None
        return record if record.format == RECORD_FORMAT else None

    def put(self, key: str, record: Record) -> None:
        """Keeps answers and refusals. A crash or a timeout may not happen again, so it is not kept."""
        if record.outcome in ("ok", "unsupported"):
            self.cache.write("records", key, dataclasses.asdict(record))
