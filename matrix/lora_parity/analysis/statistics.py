"""Intervals and tests. All are seeded, so the same records always get the same verdict."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

#: One of numpy's.
Array = Any

RESAMPLES = 2000
#: In percent.
CONFIDENCE = 99
#: With fewer cases than this, stretches of each case are resampled instead.
LEAST_GROUPS = 8


def rounded(value: float) -> float:
    return float(f"{value:.4g}")


@dataclass(frozen=True)
class Estimate:
    value: float
    low: float
    high: float
    #: The terms that it rests on.
    count: int

    def figures(self, name: str) -> dict[str, Any]:
        return {name: rounded(self.value), f"{name}_interval": [rounded(self.low), rounded(self.high)]}


@functools.lru_cache(maxsize=16)
def _resamples(groups: int) -> Any:
    return np.random.RandomState(0).multinomial(groups, [1 / groups] * groups, RESAMPLES).astype(float)


def ratio(cases: Array, numerators: Array, denominators: Array) -> Estimate | None:
    """The sum of all numerators over that of all denominators, with a bootstrap interval over the cases.

    `cases` has the number of each term's case, in rising order.
    """
    if not (below := denominators.sum()):
        return None
    starts = np.flatnonzero(np.diff(cases, prepend=-1))
    if len(starts) < LEAST_GROUPS:
        terms = np.split(np.arange(len(cases)), starts[1:])
        stretches = (np.array_split(own, 2 * LEAST_GROUPS // len(terms)) for own in terms)
        starts = np.array([stretch[0] for own in stretches for stretch in own if len(stretch)])
    drawn = _resamples(len(starts)) @ np.add.reduceat(np.stack([numerators, denominators], axis=1), starts)
    values = np.sort(drawn[drawn[:, 1] > 0, 0] / drawn[drawn[:, 1] > 0, 1])
    tail = int(len(values) * (100 - CONFIDENCE) / 200)
    return Estimate(float(numerators.sum() / below), float(values[tail]), float(values[-1 - tail]), len(cases))


def mean(cases: Array, values: Array) -> Estimate | None:
    return ratio(cases, values, np.ones(len(values)))


def sign_test(one_way: int, other_way: int) -> float:
    """The two-sided p-value of McNemar's exact test, from the pairs that changed in either direction."""
    total = one_way + other_way
    return min(1.0, float(2 * sum(math.comb(total, k) for k in range(min(one_way, other_way) + 1)) / 2**total))


def same_distribution(tables: Sequence[Sequence[tuple[int, int]]]) -> tuple[float, float]:
    """Each table has both sides' counts for each token. Returns the p-value of a permutation G-test over all
    tables, and the largest total variation distance beyond what chance gives."""
    random = np.random.default_rng(0)
    statistic, distances = np.zeros(2 * RESAMPLES + 1), []
    for table in tables:
        left, right = np.array(table).T
        both, sizes = left + right, (left.sum(), right.sum())
        # The first row is what was seen.
        lefts = np.vstack([left, random.multivariate_hypergeometric(both, sizes[0], size=2 * RESAMPLES)])
        for counts, size in zip((lefts, both - lefts), sizes, strict=True):
            statistic += (counts * np.log(np.maximum(counts, 1) / (both * size / sum(sizes)))).sum(axis=1)
        apart = np.abs(lefts / sizes[0] - (both - lefts) / sizes[1]).sum(axis=1) / 2
        distances.append(max(0.0, float(apart[0] - apart[1:].mean())))
    return float(np.mean(statistic >= statistic[0] - 1e-9)), max(distances)
