"""A large measurement's items stay on disk, so that a job holds only those that it is comparing."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any

from lora_parity.errors import JobError
from lora_parity.store import Store
from lora_parity_harness.protocol import Item

#: A measurement of no more tokens than this is not worth reading twice.
SMALL = 512
#: Measurements in memory at once: both kinds of scores, of two sides and of the reference in two more dtypes.
HELD = 8


class StoredItems(Sequence[Item]):
    def __init__(self, store: Store, shards: Sequence[str], length: int) -> None:
        self.store = store
        self.shards = shards
        self._length = length

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, at: Any) -> Any:
        return _read(self)[at]

    def __iter__(self) -> Iterator[Item]:
        return iter(_read(self))


@functools.lru_cache(maxsize=HELD)
def _read(stored: StoredItems) -> list[Item]:
    items: list[Item] = []
    for key in stored.shards:
        if (record := stored.store.get(key)) is None:
            where = stored.store.cache.root
            raise JobError(f"A record in {where} was removed or damaged during the job. Run it again to replace it.")
        items += record.items
    return items


def left_in(store: Store, shards: Sequence[str], items: list[Item]) -> Sequence[Item]:
    """The same items. `shards` are the keys of the stored records that hold them."""
    small = sum(len(item.get("ids", ())) for item in items) <= SMALL
    return items if small else StoredItems(store, shards, len(items))
