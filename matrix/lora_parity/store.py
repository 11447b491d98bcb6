"""Records by content key."""

from __future__ import annotations

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path

from lora_parity.cache import Cache
from lora_parity.files import write_text
from lora_parity_harness.protocol import RECORD_FORMAT, Record

#: A file is the record's JSON with this key first, which holds the hash of all that follows it.
HEAD = '{{"sha256": "{}", '
HEAD_LENGTH = len(HEAD.format(hashlib.sha256().hexdigest()))


def _sealed(rest: str) -> str:
    return HEAD.format(hashlib.sha256(rest.encode()).hexdigest()) + rest


@dataclass(frozen=True)
class Store:
    cache: Cache

    def _path(self, key: str) -> Path:
        return self.cache.root / "records" / f"{key}.json"

    def get(self, key: str) -> Record | None:
        """None also for one that is damaged, or from a later release, so that it is measured again."""
        try:
            text = self._path(key).read_text("utf-8")
            rest = text[HEAD_LENGTH:]
            record = Record(**json.loads("{" + rest)) if text == _sealed(rest) else None
        except (OSError, ValueError, TypeError):
            return None
        return record if record and record.format == RECORD_FORMAT else None

    def put(self, key: str, record: Record) -> None:
        """Keeps answers and refusals. A crash or a timeout may not happen again, so it is not kept."""
        if record.outcome in ("ok", "unsupported"):
            write_text(self._path(key), _sealed(json.dumps(vars(record))[1:]))
