"""Tolerances for one model and adapter, from how far the reference lies from itself; and the adapter's slope."""

import dataclasses
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from lora_parity.analysis import statistics
from lora_parity.analysis.records.score_table import ScoreTable, with_common_rows
from lora_parity.analysis.records.sides import Side
from lora_parity.analysis.scores.logprobs import DEFAULTS, Distance, Tolerance, default_tolerance
from lora_parity.analysis.statistics import Estimate
from lora_parity.core.checks import AGAIN, VARIED, stressed
from lora_parity_harness.protocol import coarsest

#: A side, and the name of a record of its scores.
Scores = tuple[Side, str]
#: A logprob above this can hardly rise, and falls little with a weaker adapter.
SATURATED = -0.2

#: A measured tolerance is the mean noise and the largest noise times these.
MEAN_FACTOR = 2.0
MAX_FACTOR = 4.0
#: A tolerance this many times the default would no longer be for rounding: something is wrong with the reference.
MOST_OVER_DEFAULT = {"float32": 40, "float16": 8, "bfloat16": 4}
#: A spread this many times under the default shows only that the reference is deterministic.
LEAST_UNDER_DEFAULT = 50


def aligned(*scores: Scores) -> list[ScoreTable]:
    """Returns a table for each, with only the rows that all have: the script's, and then those of the varied texts."""
    script_tables = with_common_rows(*(side.scores(name) for side, name in scores))
    if not all(side.has(VARIED[name]) for side, name in scores):
        return script_tables
    varied_tables = with_common_rows(*(side.scores(VARIED[name]) for side, name in scores))
    return [script.followed_by(varied) for script, varied in zip(script_tables, varied_tables, strict=True)]


def share(of: tuple[Scores, Scores], within: tuple[Scores, Scores]) -> Estimate | None:
    """Returns how much of one change in logprobs is found within another, by least squares. 1 means all of it.

    Each change is its first scores minus its second. The result is None if `of` changes nothing that counts.
    """
    after, before, within_after, within_before = aligned(*of, *within)
    change = after.logprobs - before.logprobs
    product = (within_after.logprobs - within_before.logprobs) * change
    counted = after.is_new & ~np.isnan(product) & (after.logprobs < SATURATED)
    return statistics.ratio(after.cases[counted], product[counted], change[counted] ** 2)


def slope(clean: Side, left: Side, right: Side) -> Estimate | None:
    """Returns 1 if `right` applies the adapter as `left` does, 0 if it drops it, and about k if it scales it by k.

    The adapter's effect is taken from `clean`. If that shared its rounding with `left`, the slope would be too low.
    """
    effect = (clean, "adapter_scores"), (clean, "base_scores")
    difference = (right, "adapter_scores"), (left, "adapter_scores")
    extra = share(of=effect, within=difference)
    if extra is None:
        return None
    return Estimate(1 + extra.value, 1 + extra.low, 1 + extra.high, extra.count)


@dataclass(frozen=True)
class Noise:
    """The mean and the largest difference in logprobs that rounding alone causes."""

    mean_abs: float = 0.0
    max_abs: float = 0.0


@dataclass(frozen=True)
class Calibration:
    """Further runs of the reference, which show how much rounding moves this model's logprobs."""

    #: The reference in float32; or as it is, where float32 can't be had.
    anchor: Side | None = None
    #: The reference in each half precision, and rounded to each number of bits.
    #: One in the anchor's own dtype was computed in another way.
    reruns: Mapping[str, Side] = field(default_factory=dict)
    #: The spec's own tolerances, by dtype.
    overrides: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    #: The answers of `noise` so far, by its arguments.
    _noises: dict[tuple[str, str], Noise | None] = field(default_factory=dict, compare=False, repr=False)

    @property
    def exact(self) -> bool:
        """Whether the anchor is in float32, and so has next to no rounding of its own."""
        return self.anchor is not None and self.anchor.precision == "float32"

    def tolerance(self, scores: str, precisions: Collection[str], stress_case: str | None = None) -> Tolerance:
        """Returns how far two sides in these dtypes may lie apart in the record that is named `scores`.

        What the spec sets comes first, then what was measured, and then the default of the coarser dtype.
        """
        dtype = coarsest(precisions)
        tolerance = self._measured_tolerance(scores, precisions, stress_case) or default_tolerance(dtype)
        overrides = self.overrides.get(dtype, {})
        if "mean_abs" in overrides:
            # The spec's limit holds as it is, however few the tokens are.
            tolerance = dataclasses.replace(tolerance, noise=0.0)
        if "mean_abs" in overrides or "max_abs" in overrides:
            tolerance = dataclasses.replace(tolerance, source="spec")
        return dataclasses.replace(tolerance, **overrides)

    def noise(self, dtype: str, scores: str) -> Noise | None:
        """Returns the reference's noise in this dtype and this record, or None if it could not be measured."""
        if (dtype, scores) not in self._noises:
            self._noises[dtype, scores] = self._measure_noise(dtype, scores)
        return self._noises[dtype, scores]

    def clean_side(self, left: Side, precisions: Collection[str]) -> Side | None:
        """Returns a run that shows the adapter's effect and doesn't share its rounding with `left`, if there is one."""
        if self.exact:
            side = self.anchor
        elif left.precision == "float32":
            side = left
        else:
            side = self._run_that_rounds_otherwise(left, precisions)
        if side is None or not side.measured("adapter"):
            return None
        return side

    def healthy_slopes(self, precisions: Collection[str]) -> list[float]:
        """Returns the slopes that a healthy run may have: 1, and what rounding alone makes of 1 in the reference."""
        anchor = self.anchor
        if anchor is None or not self.exact or not anchor.measured("adapter"):
            return [1.0]

        offsets = []
        for dtype in precisions:
            rerun = self.reruns.get(dtype)
            if rerun is None or not rerun.measured("adapter"):
                continue
            estimate = slope(anchor, anchor, rerun)
            if estimate is not None:
                offsets.append(estimate.value - 1)

        slopes = [1.0] + [1 + offset for offset in offsets]
        if "float32" not in precisions:
            # On the left side, the same rounding pulls the other way.
            slopes += [1 - offset for offset in offsets]
        return slopes

    def _measured_tolerance(
        self, scores: str, precisions: Collection[str], stress_case: str | None
    ) -> Tolerance | None:
        """Returns the tolerance that follows from the noise, or None if that is unknown or can't be rounding."""
        noise = self._noise_of_both(scores, precisions, stress_case)
        if noise is None:
            return None
        dtype = coarsest(precisions)
        default_mean = default_tolerance(dtype).mean_abs
        if not self.exact and noise.mean_abs * LEAST_UNDER_DEFAULT < default_mean:
            return None
        mean_abs = MEAN_FACTOR * noise.mean_abs
        if mean_abs > MOST_OVER_DEFAULT.get(dtype, math.inf) * default_mean:
            return None
        least = DEFAULTS["float32"]
        return Tolerance(
            mean_abs=max(mean_abs, least.mean_abs),
            max_abs=max(MAX_FACTOR * noise.max_abs, least.max_abs),
            source="measured" if self.exact else "spread",
            noise=noise.mean_abs,
        )

    def _noise_of_both(self, scores: str, precisions: Collection[str], stress_case: str | None) -> Noise | None:
        """Returns the noise in the difference between two sides in these dtypes, or None if either's is unknown."""
        if self.anchor is None:
            return None
        if scores not in self.anchor.records:
            scores = "base_scores"

        noises = []
        for dtype in precisions:
            noise = self.noise(dtype, scores)
            if noise is None:
                return None
            if stress_case:
                stress_noise = self.noise(dtype, stressed(stress_case, scores))
                noise = _largest([noise, stress_noise or noise])
            noises.append(noise)

        if not self.exact:
            # A spread already holds the noise of two runs.
            return _largest(noises)
        # Against float32, each side's noise is its own.
        means = [noise.mean_abs for noise in noises]
        maxima = [noise.max_abs for noise in noises]
        return Noise(math.hypot(*means), math.hypot(*maxima))

    def _measure_noise(self, dtype: str, scores: str) -> Noise | None:
        anchor = self.anchor
        if anchor is None or not anchor.has(scores, "base_scores", AGAIN):
            return None
        distances = [_distance_from_itself(anchor)]

        if dtype != "float32":
            rerun = self.reruns.get(dtype)
            if rerun is None or not rerun.has(scores):
                return None
            rerun_distances = _distances_between(anchor, rerun, scores)
            if self.exact and not any(distance.max_abs for distance in rerun_distances):
                # The user's own code may not heed the dtype.
                return None
            distances += rerun_distances

        if any(distance.broken for distance in distances):
            return None
        return _largest(distances)

    def _run_that_rounds_otherwise(self, left: Side, precisions: Collection[str]) -> Side | None:
        """Returns a run of the reference in half precision whose scores with the adapter are not those of `left`."""
        if self.anchor is None or self._measured_tolerance("adapter_scores", precisions, None) is None:
            return None
        candidates = self.reruns.get(self.anchor.precision), self.reruns.get(coarsest(precisions)), self.anchor
        for side in candidates:
            if side and side.has("adapter_scores") and side.items("adapter_scores") != left.items("adapter_scores"):
                return side
        return None


def _distance_from_itself(side: Side) -> Distance:
    """Returns how far a run's scores without the adapter lie from those that it gives when it is asked again."""
    again = side.scores(AGAIN)
    first, _ = with_common_rows(side.scores("base_scores"), again)
    # Without ids, the positions that several cases share count too.
    without_ids = dataclasses.replace(first, ids=tuple(b"" for _ in first.ids))
    return Distance.of(without_ids, again)


def _distances_between(anchor: Side, rerun: Side, scores: str) -> list[Distance]:
    """Returns the distance between two runs in this record, and in that of the varied texts if both have it."""
    names = [scores]
    if scores in VARIED and anchor.has(VARIED[scores]) and rerun.has(VARIED[scores]):
        names.append(VARIED[scores])
    return [Distance.of(anchor.scores(name), rerun.scores(name)) for name in names]


def _largest(noises: Collection[Noise | Distance]) -> Noise:
    """Returns the largest mean and the largest maximum among these."""
    mean_abs = max((noise.mean_abs for noise in noises), default=0)
    max_abs = max((noise.max_abs for noise in noises), default=0)
    return Noise(mean_abs, max_abs)
