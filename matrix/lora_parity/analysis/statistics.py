"""Confidence intervals and statistical tests. All are seeded, so the same records always get the same verdict."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any

import numpy as np

#: A numpy array.
Array = Any

#: The number of bootstrap resamples behind an interval.
RESAMPLES = 2000
#: The number of random tables behind a permutation test.
PERMUTATIONS = 4000
#: The confidence of an interval, in percent.
CONFIDENCE = 99
#: With fewer cases than this, stretches of each case are resampled instead of whole cases.
LEAST_GROUPS = 8


def rounded(value: float) -> float:
    """Returns the value with four significant digits, which is how results show a figure."""
    return float(f"{value:.4g}")


@dataclass(frozen=True)
class Estimate:
    """A measured value with its confidence interval."""

    value: float
    low: float
    high: float
    #: The number of terms that it rests on.
    count: int

    def figures(self, name: str) -> dict[str, Any]:
        """Returns the value and its interval as figures of a finding, under `name` and `name_interval`."""
        return {name: rounded(self.value), f"{name}_interval": [rounded(self.low), rounded(self.high)]}


def mean(cases: Array, values: Array) -> Estimate | None:
    """Returns the mean of the values, or None if there are none. `cases` is as for `ratio`."""
    return ratio(cases, values, np.ones(len(values)))


def ratio(cases: Array, numerators: Array, denominators: Array) -> Estimate | None:
    """Returns the sum of the numerators over the sum of the denominators, or None if the latter is 0.

    `cases` holds the number of each term's case, in rising order. The interval is a bootstrap over the cases.
    """
    denominator = denominators.sum()
    if not denominator:
        return None
    starts = _group_starts(cases)
    terms = np.stack([numerators, denominators], axis=1)
    group_sums = np.add.reduceat(terms, starts)
    resampled_sums = _resamples(len(starts)) @ group_sums

    defined = resampled_sums[:, 1] > 0
    ratios = np.sort(resampled_sums[defined, 0] / resampled_sums[defined, 1])
    tail = int(len(ratios) * (100 - CONFIDENCE) / 200)
    value = numerators.sum() / denominator
    return Estimate(float(value), float(ratios[tail]), float(ratios[-1 - tail]), len(cases))


def proportion(count: int, total: int) -> Estimate:
    """Returns a share of the cases, with Wilson's interval. Unlike a bootstrap, that has a width for none or all."""
    z = NormalDist().inv_cdf(0.5 + CONFIDENCE / 200)
    middle = (count + z**2 / 2) / (total + z**2)
    half_width = z * math.sqrt(count * (total - count) / total + z**2 / 4) / (total + z**2)
    return Estimate(count / total, max(round(middle - half_width, 12), 0), min(middle + half_width, 1), total)


def _group_starts(cases: Array) -> Array:
    """Returns the index of the first term of each group that is resampled as a whole."""
    case_starts = np.flatnonzero(np.diff(cases, prepend=-1))
    if len(case_starts) >= LEAST_GROUPS:
        return case_starts

    terms_by_case = np.split(np.arange(len(cases)), case_starts[1:])
    stretches_per_case = 2 * LEAST_GROUPS // len(terms_by_case)
    stretch_starts = []
    for terms in terms_by_case:
        for stretch in np.array_split(terms, stretches_per_case):
            if len(stretch):
                stretch_starts.append(stretch[0])
    return np.array(stretch_starts)


@functools.lru_cache(maxsize=16)
def _resamples(groups: int) -> Array:
    """Returns one row for each resample, which says how often it draws each group."""
    chances = [1 / groups] * groups
    return np.random.RandomState(0).multinomial(groups, chances, RESAMPLES).astype(float)


def sign_test(one_way: int, other_way: int) -> float:
    """Returns the two-sided p-value of McNemar's exact test, given how many pairs changed in each direction."""
    total = one_way + other_way
    fewer = min(one_way, other_way)
    outcomes_in_tail = sum(math.comb(total, k) for k in range(fewer + 1))
    return min(1.0, float(2 * outcomes_in_tail / 2**total))


def same_distribution(tables: Sequence[Sequence[tuple[int, int]]]) -> tuple[float, float]:
    """Tests whether two sides draw from the same distributions. A table has both sides' counts for each token.

    It returns the p-value of a permutation G-test over all tables, and the largest total variation distance of any
    table beyond what chance gives.
    """
    random = np.random.default_rng(0)
    # Here and below, the first row is what was observed. Each further row deals the same draws anew between the sides.
    statistic = np.zeros(PERMUTATIONS + 1)
    excess_distances = []
    for table in tables:
        left, right = np.array(table).T
        pooled = left + right
        left_size = left.sum()
        right_size = right.sum()
        permuted = random.multivariate_hypergeometric(pooled, left_size, size=PERMUTATIONS)
        lefts = np.vstack([left, permuted])
        rights = pooled - lefts

        for counts, size in ((lefts, left_size), (rights, right_size)):
            expected = pooled * size / (left_size + right_size)
            statistic += (counts * np.log(np.maximum(counts, 1) / expected)).sum(axis=1)

        distances = np.abs(lefts / left_size - rights / right_size).sum(axis=1) / 2
        excess = float(distances[0] - distances[1:].mean())
        excess_distances.append(max(0.0, excess))

    p_value = float(np.mean(statistic >= statistic[0] - 1e-9))
    return p_value, max(excess_distances)
