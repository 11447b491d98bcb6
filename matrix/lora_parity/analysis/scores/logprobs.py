"""How far two sides' logprobs lie apart, and how much of that is rounding."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from lora_parity.analysis import statistics
from lora_parity.analysis.records.score_table import ScoreTable, with_common_rows
from lora_parity.analysis.statistics import Array, rounded
from lora_parity.core.tolerances import DEFAULT_LIMITS
from lora_parity.results.findings import Finding
from lora_parity.results.shapes import Fields, ScoreKind
from lora_parity.results.wording import coded_finding
from lora_parity_harness.protocol import Item

#: Where a tolerance comes from. It is `measured` against the reference in float32, or from the `spread` among the
#: reference's own runs. It is the `default` if neither could be had, unless the `spec` sets it. A quantisation has
#: `none` then, since what it costs depends too much on the model.
ToleranceSource = Literal["measured", "spread", "default", "spec", "none"]

#: The mean of n tokens' differences may exceed its tolerance by this many times the noise over the root of n.
FEW_TOKENS_FACTOR = 6.0


@dataclass(frozen=True)
class Tolerance:
    """How far two sides' logprobs may lie apart by rounding alone."""

    #: The limits for the mean and for the largest absolute difference.
    mean_abs: float
    max_abs: float
    #: How far the adapter's slope may lie from the healthy one.
    slope: float = 0.03
    source: ToleranceSource = "default"
    #: The part of `mean_abs` that is noise, and so less sure the fewer tokens it is the mean of.
    noise: float = 0.0

    def mean_for(self, tokens: int) -> float:
        """Returns the limit for the mean difference over so many tokens."""
        allowance = FEW_TOKENS_FACTOR * self.noise / max(tokens, 1) ** 0.5
        return self.mean_abs + float(allowance)


#: The tolerance of each dtype where none is measured, from the finest dtype on. That of float32 is also the least of
#: all measured tolerances, since other libraries and hardware round in ways that the reference can't show.
DEFAULTS = {dtype: Tolerance(limits.mean_abs, limits.max_abs) for dtype, limits in DEFAULT_LIMITS.items()}


def default_tolerance(precision: str) -> Tolerance:
    """Returns the tolerance where none is measured. A quantisation is only sure to agree within the widest."""
    return DEFAULTS.get(precision) or dataclasses.replace(DEFAULTS["bfloat16"], source="none")


@dataclass(frozen=True, eq=False)
class Distance:
    """The absolute differences between two sides' logprobs of the same tokens."""

    #: The difference at each position that counts. A start that several cases share counts once.
    gaps: Array
    #: The number of each gap's case.
    cases: Array
    #: The largest difference at any position.
    max_abs: float
    #: The number of positions at which either side has no finite logprob.
    broken: int
    #: The id of the case with the largest difference, if there is a difference and the ids are known.
    worst_case: str | None
    #: The number of positions whose logprob one of the sides can't be asked for.
    unscored: int = 0

    @classmethod
    def of(cls, left: ScoreTable, right: ScoreTable, names: Sequence[str] = ()) -> Distance:
        """Returns the distance over as many cases as both tables have. `names` are the ids of the cases."""
        shared_left, shared_right = with_common_rows(left, right)
        gaps = np.abs(shared_left.logprobs - shared_right.logprobs)
        cases = shared_left.cases
        finite = ~np.isnan(gaps)

        # A position that only one side has is broken too.
        case_count = len(shared_left.lengths)
        positions = np.maximum(left.lengths[:case_count], right.lengths[:case_count]).sum()
        unscored = int((shared_left.unscored | shared_right.unscored).sum())
        broken = int(positions - finite.sum()) - unscored

        largest = float(gaps[finite].max(initial=0))
        worst_case = None
        if largest and names:
            worst_case = names[cases[np.nanargmax(gaps)]]

        counted = finite & shared_left.is_new
        return cls(gaps[counted], cases[counted], largest, broken, worst_case, unscored)

    @classmethod
    def between(cls, left: Sequence[Item], right: Sequence[Item]) -> Distance:
        """Returns the distance between the logprobs of two lists of items."""
        return cls.of(ScoreTable.of(left), ScoreTable.of(right))

    @property
    def tokens(self) -> int:
        """The number of positions that count."""
        return len(self.gaps)

    @property
    def mean_abs(self) -> float:
        """The mean difference, which is 0 if no position counts."""
        return float(self.gaps.mean()) if self.tokens else 0.0

    def exceeds(self, tolerance: Tolerance) -> bool:
        """Returns whether a position is broken, or the mean or the largest difference is over its limit."""
        if self.broken:
            return True
        return self.mean_abs > tolerance.mean_for(self.tokens) or self.max_abs > tolerance.max_abs

    def figures(self, tolerance: Tolerance) -> dict[str, Any]:
        """Returns the figures that a finding gives of this distance, and of the tolerance that it is held to."""
        mean = statistics.mean(self.cases, self.gaps)
        figures: dict[str, Any] = mean.figures("mean_abs") if mean else {"mean_abs": 0.0}
        figures["max_abs"] = rounded(self.max_abs)
        figures["tokens"] = self.tokens
        if self.unscored:
            figures["unscored_tokens"] = self.unscored
        figures["worst_case"] = self.worst_case
        figures["tolerance"] = {
            "mean_abs": rounded(tolerance.mean_for(self.tokens)),
            "max_abs": rounded(tolerance.max_abs),
            "source": tolerance.source,
        }
        return figures

    def finding(self, tolerance: Tolerance, scores: ScoreKind, figures: dict[str, Any] | None = None) -> Finding:
        """Returns whether the sides agree by this distance. `figures` are added to those of the distance."""
        figures = self.figures(tolerance) | (figures or {})
        if self.broken:
            return coded_finding("differs", "nan", figures, scores=scores, count=self.broken)
        if not self.tokens:
            return coded_finding("inconclusive", "no_tokens", figures)
        if self.exceeds(tolerance):
            fields: Fields = {"scores": scores, "mean": self.mean_abs, "largest": self.max_abs}
            if tolerance.source == "none":
                return coded_finding("inconclusive", "cost_unknown", figures, **fields)
            return coded_finding("differs", "logprobs", figures, **fields)
        return Finding("agree", figures=figures)
