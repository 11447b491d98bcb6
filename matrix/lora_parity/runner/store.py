"""Keeps records in the cache, each under the key of all that it depends on."""

import dataclasses
import functools
import hashlib
import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lora_parity.core.cache import Cache
from lora_parity.core.errors import JobError
from lora_parity.core.files import write_text
from lora_parity_harness.protocol import RECORD_FORMAT, Item, Record

#: A file is the record's JSON with this key first, which holds the hash of all that follows it.
HEAD = '{{"sha256": "{}", '
HEAD_LENGTH = len(HEAD.format(hashlib.sha256().hexdigest()))


def _sealed(rest: str) -> str:
    return HEAD.format(hashlib.sha256(rest.encode()).hexdigest()) + rest


#: The items end the record, on a line of their own, so that the rest can be read without them. JSON has no other use
#: for a line break.
ITEMS = ',\n"items": '


def _json(record: Record, items: Iterable[str]) -> str:
    """`items` has the JSON of each part of its items."""
    rest = {name: value for name, value in vars(record).items() if name != "items"}
    return f"{json.dumps(rest)[:-1]}{ITEMS}[{', '.join(part[1:-1] for part in items)}]}}"


def as_json(record: Record) -> str:
    items = record.items
    return _json(record, items.texts() if isinstance(items, StoredItems) else [json.dumps(items)])


@dataclass(frozen=True)
class Store:
    cache: Cache

    def _path(self, key: str) -> Path:
        return self.cache.root / "records" / f"{key}.json"

    def read(self, key: str) -> tuple[Record, str] | None:
        """A record without its items, and their JSON.

        None also for one that is damaged, or from a later release, so that it is measured again.
        """
        try:
            text = self._path(key).read_text("utf-8")
            rest, _, items = text[HEAD_LENGTH:-1].partition(ITEMS)
            record = Record(**json.loads(f"{{{rest}}}")) if text == _sealed(text[HEAD_LENGTH:]) else None
        except (OSError, ValueError, TypeError):
            return None
        if record is None or record.format != RECORD_FORMAT:
            return None
        # The first release wrote all on one line.
        return (record, items) if items else _split(record)

    def get(self, key: str) -> Record | None:
        found = self.read(key)
        return found and dataclasses.replace(found[0], items=json.loads(found[1]))

    def put(self, key: str, record: Record) -> None:
        """Keeps answers and refusals. A crash or a timeout may not happen again, so it is not kept."""
        if record.outcome in ("ok", "unsupported"):
            write_text(self._path(key), _sealed(as_json(record)[1:]))


def _split(record: Record) -> tuple[Record, str]:
    return dataclasses.replace(record, items=[]), json.dumps(record.items)


#: A measurement whose JSON has no more characters than this is not worth reading twice.
SMALL = 10_000
#: Measurements in memory at once: the reference's, which each cell is held against, and as many of that cell's.
HELD = 10


@dataclass(frozen=True)
class StoredItems(Sequence[Item]):
    """A large measurement's items stay on disk, so that a job holds only those that it is comparing."""

    store: Store
    #: The keys of the stored records that hold them.
    shards: tuple[str, ...]
    length: int
    #: Of their text, since records that were removed come back under the same keys.
    text_hash: int

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, at: Any) -> Any:
        return json.loads(next(self.texts()))[0] if at == 0 else _read(self)[at]

    def __iter__(self) -> Iterator[Item]:
        return iter(_read(self))

    def texts(self) -> Iterator[str]:
        for key in self.shards:
            if (found := self.store.read(key)) is None:
                where = self.store.cache.root
                raise JobError(
                    f"A record in {where} was removed or damaged during the job. Run it again to replace it."
                )
            yield found[1]


def _parsed(texts: Iterable[str]) -> list[Item]:
    return [item for text in texts for item in json.loads(text)]


@functools.lru_cache(maxsize=HELD)
def _read(stored: StoredItems) -> list[Item]:
    return _parsed(stored.texts())
