"""Scored items as arrays, with one row for each position of each case. They take a tenth of the items' memory."""

from __future__ import annotations

import dataclasses
import functools
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np

from lora_parity.analysis.statistics import Array
from lora_parity_harness.protocol import TOP_TOKENS, Item, TopTokens

#: How many tables of records on disk are kept in memory. Together they take about as much as six measurements.
CACHED_TABLES = 64

#: A prefix tree of token ids.
_PrefixTree = dict[int, "_PrefixTree"]


@dataclass(frozen=True, eq=False)
class ScoreTable:
    """The logprobs of several cases. Each row is one position of one case, and the cases follow each other."""

    #: Each case's number of rows.
    lengths: Array
    #: Each case's token ids as bytes. They are empty unless its rows score the ids of a prompt.
    ids: tuple[bytes, ...]
    #: Each row's logprob. One that was not finite is NaN.
    logprobs: Array
    #: For each row, whether the engine can't be asked for its logprob. That is NaN too, but is nobody's fault.
    unscored: Array
    #: Each row's likeliest tokens, from the likeliest on. A list that is too short is filled with -1 and NaN.
    top_ids: Array
    top_logprobs: Array

    @classmethod
    def of(cls, items: Sequence[Item]) -> ScoreTable:
        """Returns the table of these items."""
        if isinstance(items, list | tuple):
            return _build_table(items)
        # Any other sequence lies on disk, where it doesn't change.
        return _cached_table(items)

    @property
    def cases(self) -> Array:
        """The number of each row's case."""
        return np.repeat(np.arange(len(self.lengths)), self.lengths)

    @property
    def positions(self) -> Array:
        """Each row's position in its case."""
        first_rows = np.cumsum(self.lengths) - self.lengths
        return np.arange(self.lengths.sum()) - np.repeat(first_rows, self.lengths)

    @property
    def is_new(self) -> Array:
        """For each row, whether it lies beyond the start that its case shares with an earlier case.

        Cases with one template repeat its rounding errors exactly, which must not count as evidence more than once.
        """
        return self.positions >= np.repeat(_first_new_positions(self.ids), self.lengths)

    @property
    def has_top(self) -> Array:
        """For each row, whether the engine gave its likeliest tokens."""
        return self.top_ids[:, 0] >= 0

    def cut(self, lengths: Array) -> ScoreTable:
        """Returns the table with only as many cases as there are lengths, and only so many rows of each case."""
        if np.array_equal(lengths, self.lengths):
            return self
        dropped_cases = len(self.lengths) - len(lengths)
        limits = np.pad(lengths, (0, dropped_cases))
        kept = self.positions < np.repeat(limits, self.lengths)
        return ScoreTable(
            lengths=lengths,
            ids=self.ids[: len(lengths)],
            logprobs=self.logprobs[kept],
            unscored=self.unscored[kept],
            top_ids=self.top_ids[kept],
            top_logprobs=self.top_logprobs[kept],
        )

    def followed_by(self, other: ScoreTable) -> ScoreTable:
        """Returns a table with this one's cases and then the other's."""
        return ScoreTable(
            lengths=np.concatenate([self.lengths, other.lengths]),
            ids=self.ids + other.ids,
            logprobs=np.concatenate([self.logprobs, other.logprobs]),
            unscored=np.concatenate([self.unscored, other.unscored]),
            top_ids=np.concatenate([self.top_ids, other.top_ids]),
            top_logprobs=np.concatenate([self.top_logprobs, other.top_logprobs]),
        )

    def minus(self, other: ScoreTable) -> ScoreTable:
        """Returns the rows that both tables have, with the other's logprobs subtracted from this one's."""
        minuend, subtrahend = with_common_rows(self, other)
        logprobs = minuend.logprobs - subtrahend.logprobs
        return dataclasses.replace(minuend, logprobs=logprobs, unscored=minuend.unscored | subtrahend.unscored)

    def top_as_rated_by(self, other: ScoreTable) -> Array:
        """Returns the logprob that a table with the same rows gives each of this one's top tokens, or NaN if none."""
        rated = np.full_like(self.top_logprobs, np.nan)
        for rank in range(TOP_TOKENS):
            same_token = self.top_ids == other.top_ids[:, rank, None]
            np.copyto(rated, other.top_logprobs[:, rank, None], where=same_token)
        return rated


def with_common_rows(*tables: ScoreTable) -> list[ScoreTable]:
    """Returns each table with only the rows that all of them have."""
    case_count = min(len(table.lengths) for table in tables)
    lengths = np.min([table.lengths[:case_count] for table in tables], axis=0)
    return [table.cut(lengths) for table in tables]


def _build_table(items: Iterable[Item]) -> ScoreTable:
    lengths = []
    ids = []
    logprobs: list[float | None] = []
    tops: list[Sequence[tuple[int, float]]] = []
    unscored_rows: list[int] = []
    for item in items:
        unscored_rows += [len(logprobs) + position for position in item.get("unscored", ())]
        lengths.append(len(item["logprobs"]))
        ids.append(_packed_prompt_ids(item))
        logprobs += item["logprobs"]
        tops += _top_tokens_by_row(item)
    top_ids, top_logprobs = _top_arrays(tops)
    unscored = np.zeros(len(logprobs), bool)
    unscored[unscored_rows] = True
    return ScoreTable(np.array(lengths, int), tuple(ids), np.array(logprobs, float), unscored, top_ids, top_logprobs)


_cached_table = functools.lru_cache(maxsize=CACHED_TABLES)(_build_table)


def _packed_prompt_ids(item: Item) -> bytes:
    """Returns the item's ids as bytes if they are a prompt's, whose first token has no logprob, and else no bytes."""
    ids = item.get("ids", [])
    if len(ids) <= len(item["logprobs"]):
        return b""
    return array("q", ids).tobytes()


def _top_tokens_by_row(item: Item) -> list[TopTokens]:
    """Returns one list of likeliest tokens for each of the item's logprobs. It is empty where the engine gave none."""
    rows = len(item["logprobs"])
    tops = [(top or [])[:TOP_TOKENS] for top in item.get("top", [])[:rows]]
    no_tokens: TopTokens = []
    return tops + [no_tokens] * (rows - len(tops))


def _top_arrays(tops: Sequence[Sequence[tuple[int, float]]]) -> tuple[Array, Array]:
    """Returns the ids and the logprobs of each row's likeliest tokens, filled up to one width."""
    widths = np.fromiter(map(len, tops), int)
    is_given = np.arange(TOP_TOKENS) < widths[:, None]
    pairs = chain.from_iterable(tops)
    # Ids and logprobs alternate in this array. Filling it in one go is much faster than filling row by row.
    numbers = np.fromiter(chain.from_iterable(pairs), float)

    top_ids = np.full(is_given.shape, -1, np.int32)
    top_ids[is_given] = numbers[::2]
    top_logprobs = np.full(is_given.shape, np.nan)
    top_logprobs[is_given] = numbers[1::2]
    return top_ids, top_logprobs


@functools.lru_cache(maxsize=8)
def _first_new_positions(ids_by_case: tuple[bytes, ...]) -> Array:
    """Returns each case's first position that no earlier case has too.

    It is cached, since all cells of an adapter score the same ids.
    """
    tree: _PrefixTree = {}
    positions = []
    for ids in ids_by_case:
        node = tree
        shared_tokens = 0
        for token in array("q", ids):
            if token in node:
                shared_tokens += 1
            node = node.setdefault(token, {})
        # The first token has no row.
        positions.append(max(shared_tokens - 1, 0))
    return np.array(positions, int)
