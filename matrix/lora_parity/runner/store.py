"""Keeps records in the cache, each under the key of all that it depends on.

A stored record is a file of three lines, each of which is JSON:

1. the SHA-256 of the other two lines, by which damage is noticed;
2. the record's fields, without its items;
3. its items, which are most of the file and are parsed only when they are needed.

Earlier releases wrote one JSON object. Those files are still read.
"""

import dataclasses
import functools
import hashlib
import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import overload

from lora_parity.core.cache import Cache
from lora_parity.core.errors import JobError
from lora_parity.core.files import write_text
from lora_parity_harness.protocol import RECORD_FORMAT, Item, Record

#: Items whose JSON has no more characters than this stay in memory, since they are not worth reading twice.
MOST_CHARACTERS_IN_MEMORY = 10_000
#: How many larger measurements are in memory at once: the reference's, which each cell is compared with, and as many
#: of that cell's.
MOST_MEASUREMENTS_IN_MEMORY = 10


@dataclass(frozen=True)
class UnparsedRecord:
    """A record whose items are still JSON."""

    without_items: Record
    items_json: str

    @classmethod
    def of(cls, record: Record) -> "UnparsedRecord":
        return cls(dataclasses.replace(record, items=[]), json.dumps(record.items))

    def parsed(self) -> Record:
        """Returns the record with its items."""
        return dataclasses.replace(self.without_items, items=json.loads(self.items_json))


@dataclass(frozen=True)
class Store:
    """The records of one cache."""

    cache: Cache

    def put(self, key: str, record: Record) -> None:
        """Stores an answer or a refusal. A crash or a timeout may not happen again, so it is not stored."""
        if record.outcome in ("ok", "unsupported"):
            write_text(self._path(key), _file_text(record))

    def get(self, key: str) -> Record | None:
        """Returns a record with its items, or None where `get_unparsed` does."""
        unparsed = self.get_unparsed(key)
        return unparsed.parsed() if unparsed else None

    def get_unparsed(self, key: str) -> UnparsedRecord | None:
        """Returns a record without parsing its items.

        Returns None if it is missing, damaged or from a later release, so that it is measured again.
        """
        try:
            unparsed = _read_file_text(self._path(key).read_text("utf-8"))
        except (OSError, ValueError, TypeError):
            return None
        if unparsed.without_items.format != RECORD_FORMAT:
            return None
        return unparsed

    def items_of(self, keys: Sequence[str], shards: Sequence[UnparsedRecord], length: int) -> Sequence[Item]:
        """Returns the `length` items of the shards that are stored under these keys. Large ones stay on disk."""
        texts = tuple(shard.items_json for shard in shards)
        if sum(len(text) for text in texts) <= MOST_CHARACTERS_IN_MEMORY:
            return parse_items(texts)
        return StoredItems(self, tuple(keys), length, hash(texts))

    def _path(self, key: str) -> Path:
        return self.cache.root / "records" / f"{key}.json"


@dataclass(frozen=True)
class StoredItems(Sequence[Item]):
    """The items of a large measurement. They stay on disk, so that a job holds only those that it is comparing."""

    store: Store
    #: The keys of the stored records that hold them.
    shard_keys: tuple[str, ...]
    length: int
    #: The hash of their JSON. It tells them from other items that had the same keys before the records were removed.
    text_hash: int

    def __len__(self) -> int:
        return self.length

    @overload
    def __getitem__(self, index: int) -> Item: ...

    @overload
    def __getitem__(self, index: slice) -> list[Item]: ...

    def __getitem__(self, index: int | slice) -> Item | list[Item]:
        if index == 0:
            # The first item is often wanted alone, and needs only the first shard.
            first_shard = next(self.texts())
            return parse_items([first_shard])[0]
        return _load_items(self)[index]

    def __iter__(self) -> Iterator[Item]:
        return iter(_load_items(self))

    def texts(self) -> Iterator[str]:
        """Yields the JSON of each shard's items. Raises JobError if a shard can no longer be read."""
        for key in self.shard_keys:
            shard = self.store.get_unparsed(key)
            if shard is None:
                root = self.store.cache.root
                raise JobError(f"A record in {root} was removed or damaged during the job. Run it again to replace it.")
            yield shard.items_json


def parse_items(texts: Iterable[str]) -> list[Item]:
    """Returns the items of several JSON arrays as one list."""
    items: list[Item] = []
    for text in texts:
        items += json.loads(text)
    return items


@functools.lru_cache(maxsize=MOST_MEASUREMENTS_IN_MEMORY)
def _load_items(stored: StoredItems) -> list[Item]:
    return parse_items(stored.texts())


def evidence_json(record: Record) -> str:
    """Returns a record as one JSON object, which is how a result's evidence holds it."""
    fields = _fields_without_items(record)
    if isinstance(record.items, StoredItems):
        return _json_with_items(fields, record.items.texts())
    return json.dumps(fields | {"items": record.items})


def _json_with_items(fields: dict[str, object], arrays: Iterable[str]) -> str:
    """Returns the JSON of these fields and of `items`, which has the elements of all the given JSON arrays.

    This works on text because parsing every item, only to write it out again, would take much of a rerun's time.
    """
    elements = [array.removeprefix("[").removesuffix("]") for array in arrays]
    open_object = json.dumps(fields).removesuffix("}")
    return open_object + ', "items": [' + ", ".join(elements) + "]}"


def _fields_without_items(record: Record) -> dict[str, object]:
    return {name: value for name, value in vars(record).items() if name != "items"}


def _sha256(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def _file_text(record: Record) -> str:
    """Returns the three lines of a stored record. `json.dumps` escapes line breaks and lone surrogates."""
    body = f"{json.dumps(_fields_without_items(record))}\n{json.dumps(record.items)}\n"
    return f"{json.dumps(_sha256(body))}\n{body}"


def _read_file_text(text: str) -> UnparsedRecord:
    """Returns the record that a file holds. Raises ValueError or TypeError if it is damaged."""
    if text.startswith("{"):
        return _read_single_object(text)
    checksum_json, body = text.split("\n", 1)
    if json.loads(checksum_json) != _sha256(body):
        raise ValueError("the checksum is wrong")
    fields_json, items_json = body.split("\n", 1)
    return UnparsedRecord(Record(**json.loads(fields_json)), items_json.rstrip())


def _read_single_object(text: str) -> UnparsedRecord:
    """Reads an earlier release's file, whose first member is the SHA-256 of all the text after that member."""
    fields_json = text
    items_json = ""
    if "\n" in text:
        # The items end the object, on a line of their own. Parsing them here would slow every rerun on an old cache.
        first_line, items_line = text.split("\n", 1)
        fields_json = first_line.removesuffix(",") + "}"
        items_json = items_line.removeprefix('"items": ').removesuffix("}")
    fields = json.loads(fields_json)
    _, after_checksum = text.split(", ", 1)
    if fields.pop("sha256", None) != _sha256(after_checksum):
        raise ValueError("the checksum is wrong")
    record = Record(**fields)
    return UnparsedRecord(record, items_json) if items_json else UnparsedRecord.of(record)
