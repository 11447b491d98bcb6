"""Scored items as arrays, with one row for each position of each case. They take a tenth of the items' memory."""

from __future__ import annotations

import dataclasses
import functools
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain, islice, repeat
from typing import Any

import numpy as np

from lora_parity.analysis.statistics import Array
from lora_parity_harness.protocol import TOP_TOKENS, Item

#: The tables that are kept, of measurements that stay on disk. Together they take about as much as six measurements.
HELD = 64


@dataclass(frozen=True, eq=False)
class ScoreTable:
    #: For each case: its number of rows; and its packed token ids, if its rows score those of a prompt.
    lengths: Array
    ids: tuple[bytes, ...]
    #: For each row. What was not finite is NaN.
    logprobs: Array
    #: For each row, the likeliest tokens from the first on. A shorter list is filled with -1 and NaN.
    top_ids: Array
    top_logprobs: Array

    @classmethod
    def of(cls, items: Sequence[Item]) -> ScoreTable:
        """Items that are no plain list are on disk, where they don't change."""
        return _table(items) if isinstance(items, list | tuple) else _kept_table(items)

    @property
    def cases(self) -> Array:
        """Each row's case."""
        return np.repeat(np.arange(len(self.lengths)), self.lengths)

    @property
    def positions(self) -> Array:
        """Each row's place in its case."""
        return _positions(self.lengths)

    @property
    def is_new(self) -> Array:
        """For each row, whether no earlier case has it too.

        Cases with one template repeat its rounding errors exactly, which must not count as evidence more than once.
        """
        return self.positions >= np.repeat(_first_new(self.ids), self.lengths)

    def cut(self, lengths: Array) -> ScoreTable:
        """Only as many cases as there are lengths, and only so many rows of each."""
        if np.array_equal(lengths, self.lengths):
            return self
        kept = self.positions < np.repeat(np.pad(lengths, (0, len(self.lengths) - len(lengths))), self.lengths)
        rows = self.logprobs[kept], self.top_ids[kept], self.top_logprobs[kept]
        return ScoreTable(lengths, self.ids[: len(lengths)], *rows)

    def followed_by(self, other: ScoreTable) -> ScoreTable:
        def joined(name: str) -> Array:
            return np.concatenate([getattr(self, name), getattr(other, name)])

        rows = map(joined, ("logprobs", "top_ids", "top_logprobs"))
        return ScoreTable(joined("lengths"), self.ids + other.ids, *rows)

    def minus(self, other: ScoreTable) -> ScoreTable:
        """With the differences of the logprobs in their place."""
        own, other = common(self, other)
        return dataclasses.replace(own, logprobs=own.logprobs - other.logprobs)

    def top_as_rated_by(self, other: ScoreTable) -> Array:
        """The logprob that a table with the same rows gives each top token of this one; NaN where it gives none."""
        rated = np.full_like(self.top_logprobs, np.nan)
        for rank in range(TOP_TOKENS):
            same = self.top_ids == other.top_ids[:, rank, None]
            np.copyto(rated, other.top_logprobs[:, rank, None], where=same)
        return rated

    @property
    def has_top(self) -> Array:
        return self.top_ids[:, 0] >= 0


def common(*tables: ScoreTable) -> list[ScoreTable]:
    """Each with only the rows that all have."""
    count = min(len(table.lengths) for table in tables)
    lengths = np.min([table.lengths[:count] for table in tables], axis=0)
    return [table.cut(lengths) for table in tables]


def _positions(lengths: Array) -> Array:
    return np.arange(lengths.sum()) - np.repeat(np.cumsum(lengths) - lengths, lengths)


def _table(items: Iterable[Item]) -> ScoreTable:
    items = list(items)
    lengths = [len(item["logprobs"]) for item in items]
    ids = tuple(
        array("q", item["ids"] if len(item.get("ids", ())) > length else ()).tobytes()
        for item, length in zip(items, lengths, strict=True)
    )
    logprobs = np.array(list(chain.from_iterable(item["logprobs"] for item in items)), float)
    tops = [
        (top or ())[:TOP_TOKENS]
        for item, length in zip(items, lengths, strict=True)
        for top in islice(chain(item.get("top", ()), repeat(())), length)
    ]
    filled = np.arange(TOP_TOKENS) < np.fromiter(map(len, tops), int)[:, None]
    top_ids, top_logprobs = np.full(filled.shape, -1, np.int32), np.full(filled.shape, np.nan)
    pairs = np.fromiter(chain.from_iterable(chain.from_iterable(tops)), float)
    top_ids[filled], top_logprobs[filled] = pairs[::2], pairs[1::2]
    return ScoreTable(np.array(lengths, int), ids, logprobs, top_ids, top_logprobs)


_kept_table = functools.lru_cache(maxsize=HELD)(_table)


@functools.lru_cache(maxsize=8)
def _first_new(cases: tuple[bytes, ...]) -> Array:
    """For each case, the first position that no earlier one has too. All cells of an adapter score the same ids."""
    tree: dict[int, Any] = {}
    found = []
    for ids in cases:
        node, shared = tree, 0
        for token in array("q", ids):
            shared += token in node
            node = node.setdefault(token, {})
        found.append(max(shared - 1, 0))
    return np.array(found, int)
