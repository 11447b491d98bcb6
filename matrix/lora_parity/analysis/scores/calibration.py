"""Tolerances for one model and adapter, from how far the reference lies from itself; and the adapter's slope."""

import dataclasses
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from lora_parity.analysis import statistics
from lora_parity.analysis.records.score_table import ScoreTable, common
from lora_parity.analysis.records.sides import Side
from lora_parity.analysis.scores import logprobs
from lora_parity.analysis.statistics import Estimate
from lora_parity.core.checks import AGAIN, VARIED, stressed

#: A side, and the name of a record of its scores.
Scores = tuple[Side, str]
#: A logprob above this can hardly rise, and falls little with a weaker adapter.
SATURATED = -0.2


def aligned(*scores: Scores) -> list[ScoreTable]:
    """Each with the rows that all have, of the script and then of the varied texts."""
    found = common(*(side.scores(name) for side, name in scores))
    if all(side.has(VARIED[name]) for side, name in scores):
        varied = common(*(side.scores(VARIED[name]) for side, name in scores))
        found = [table.followed_by(more) for table, more in zip(found, varied, strict=True)]
    return found


def share(of: tuple[Scores, Scores], within: tuple[Scores, Scores]) -> Estimate | None:
    """Each change is its first scores minus its second. 1 means that `within` holds all of `of`."""
    tables = aligned(*of, *within)
    a, b, c, d = (table.logprobs for table in tables)
    product = (c - d) * (a - b)
    counted = tables[0].is_new & ~np.isnan(product) & (a < SATURATED)
    return statistics.ratio(tables[0].cases[counted], product[counted], (a - b)[counted] ** 2)


def slope(clean: Side, left: Side, right: Side) -> Estimate | None:
    """1 if `right` applies the adapter as `left` does, 0 if it drops it, and near k if it scales it by k.

    The adapter's effect is taken from `clean`. If that shared its rounding with `left`, the slope would be too low.
    """
    effect = (clean, "adapter_scores"), (clean, "base_scores")
    more = share(effect, ((right, "adapter_scores"), (left, "adapter_scores")))
    return more and Estimate(1 + more.value, 1 + more.low, 1 + more.high, more.count)


#: A tolerance this many times the default would no longer be for rounding: something is wrong with the reference.
MOST_OVER_DEFAULT = {"float32": 40, "float16": 8, "bfloat16": 4}
#: A spread this many times under the default shows only that the reference is deterministic.
LEAST_UNDER_DEFAULT = 50


@dataclass(frozen=True)
class Noise:
    mean_abs: float = 0.0
    max_abs: float = 0.0


def _largest(noises: Collection[Noise | logprobs.Distance]) -> Noise:
    return Noise(max((n.mean_abs for n in noises), default=0), max((n.max_abs for n in noises), default=0))


def coarsest(precisions: Collection[str]) -> str:
    return max(
        (name for name in logprobs.DEFAULTS if name in precisions), key=list(logprobs.DEFAULTS).index, default="float32"
    )


@dataclass(frozen=True)
class Calibration:
    #: The reference in float32; or as it is, where float32 can't be had.
    anchor: Side | None = None
    #: The reference in each half precision. One in the anchor's own dtype was computed in another way.
    reruns: Mapping[str, Side] = field(default_factory=dict)
    #: The spec's own tolerances, by dtype.
    overrides: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    _known: dict[tuple[str, str], Noise | None] = field(default_factory=dict, compare=False, repr=False)

    @property
    def exact(self) -> bool:
        return self.anchor is not None and self.anchor.precision == "float32"

    def tolerance(self, scores: str, precisions: Collection[str], stress_case: str | None = None) -> logprobs.Tolerance:
        dtype = coarsest(precisions)
        tolerance = self._measured(scores, precisions, stress_case) or logprobs.DEFAULTS[dtype]
        given = self.overrides.get(dtype, {})
        if "mean_abs" in given:
            tolerance = dataclasses.replace(tolerance, noise=0.0)
        source = "spec" if given.keys() & {"mean_abs", "max_abs"} else tolerance.source
        return dataclasses.replace(tolerance, **given, source=source)

    def _measured(self, scores: str, precisions: Collection[str], stress_case: str | None) -> logprobs.Tolerance | None:
        if self.anchor is None:
            return None
        scores = scores if scores in self.anchor.records else "base_scores"
        noises = []
        for dtype in precisions:
            if (noise := self.noise(dtype, scores)) is None:
                return None
            extra = self.noise(dtype, stressed(stress_case, scores)) if stress_case else None
            noises.append(_largest([noise, extra or noise]))
        # Against float32, each side's noise is its own. A spread already holds that of two runs.
        both = Noise(math.hypot(*(n.mean_abs for n in noises)), math.hypot(*(n.max_abs for n in noises)))
        noise = both if self.exact else _largest(noises)
        dtype, least = coarsest(precisions), logprobs.DEFAULTS["float32"]
        source: logprobs.ToleranceSource = "measured" if self.exact else "spread"
        mean, largest = logprobs.MEAN_FACTOR * noise.mean_abs, logprobs.MAX_FACTOR * noise.max_abs
        too_low = not self.exact and noise.mean_abs * LEAST_UNDER_DEFAULT < logprobs.DEFAULTS[dtype].mean_abs
        if too_low or mean > MOST_OVER_DEFAULT[dtype] * logprobs.DEFAULTS[dtype].mean_abs:
            return None
        return logprobs.Tolerance(
            max(mean, least.mean_abs), max(largest, least.max_abs), source=source, noise=noise.mean_abs
        )

    def noise(self, dtype: str, scores: str) -> Noise | None:
        """None if it could not be measured."""
        if (dtype, scores) not in self._known:
            self._known[dtype, scores] = self._noise(dtype, scores)
        return self._known[dtype, scores]

    def _noise(self, dtype: str, scores: str) -> Noise | None:
        anchor, rerun = self.anchor, self.reruns.get(dtype)
        if anchor is None or not anchor.has(scores, "base_scores", AGAIN):
            return None
        first, again = common(anchor.scores("base_scores"), anchor.scores(AGAIN))[0], anchor.scores(AGAIN)
        # Without ids, the positions that several cases share count too.
        distances = [logprobs.Distance.of(dataclasses.replace(first, ids=(b"",) * len(first.ids)), again)]
        if dtype != "float32":
            if rerun is None or not rerun.has(scores):
                return None
            names = [name for name in (scores, VARIED.get(scores, "")) if anchor.has(name) and rerun.has(name)]
            distances += [logprobs.Distance.of(anchor.scores(name), rerun.scores(name)) for name in names]
            if self.exact and not any(distance.max_abs for distance in distances[1:]):
                # The user's own code may not heed the dtype.
                return None
        return None if any(distance.broken for distance in distances) else _largest(distances)

    def clean(self, left: Side, precisions: Collection[str]) -> Side | None:
        """Scores of the adapter's effect that don't share their rounding with `left`."""
        if self.exact:
            found = self.anchor
        elif left.precision == "float32":
            found = left
        elif self.anchor and self._measured("adapter_scores", precisions, None):
            others = (self.reruns.get(self.anchor.precision), self.reruns.get(coarsest(precisions)), self.anchor)
            found = next((side for side in others if side and not _same_scores(side, left)), None)
        else:
            found = None
        return found if found and found.measured("adapter") else None

    def healthy_slopes(self, precisions: Collection[str]) -> list[float]:
        """1, and what rounding alone makes of it in the reference."""
        anchor = self.anchor
        if anchor is None or not self.exact or not anchor.measured("adapter"):
            return [1.0]
        reruns = (self.reruns.get(dtype) for dtype in precisions)
        slopes = (slope(anchor, anchor, rerun) for rerun in reruns if rerun and rerun.measured("adapter"))
        offsets = [found.value - 1 for found in slopes if found]
        # On the left side, the same rounding pulls the other way.
        both_half = "float32" not in precisions
        return [1.0, *(1 + offset for offset in offsets), *(1 - offset for offset in offsets if both_half)]


def _same_scores(one: Side, other: Side) -> bool:
    return not one.has("adapter_scores") or one.items("adapter_scores") == other.items("adapter_scores")
