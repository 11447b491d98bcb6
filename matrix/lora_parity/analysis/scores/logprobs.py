"""How far two sides' logprobs lie apart, where their outputs part, and how much of that is rounding."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from lora_parity.analysis import statistics
from lora_parity.analysis.records.score_table import ScoreTable, common
from lora_parity.analysis.scores.near_ties import is_near_tie, is_steered, passes_over_likeliest
from lora_parity.analysis.statistics import Array, rounded
from lora_parity.core.text import first_difference
from lora_parity.results.mappings import Fields, ScoreKind
from lora_parity.results.model import Finding
from lora_parity.results.wording import coded_finding
from lora_parity_harness.protocol import Item

#: Where a tolerance comes from. It is `measured` against the reference in float32, or from the `spread` among the
#: reference's own runs. It is the `default` if neither could be had, unless the `spec` sets it.
ToleranceSource = Literal["measured", "spread", "default", "spec"]
#: A case's id, and its item on either side.
Paired = tuple[str, Item, Item]

#: The mean of n tokens' differences may exceed its tolerance by this many times the noise over the root of n.
FEW_TOKENS_FACTOR = 6.0
#: An example of a changed answer quotes at most this many characters of either side.
QUOTED_CHARACTERS = 60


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
DEFAULTS = {
    "float32": Tolerance(mean_abs=0.0005, max_abs=0.005),
    "float16": Tolerance(mean_abs=0.02, max_abs=0.25),
    "bfloat16": Tolerance(mean_abs=0.15, max_abs=2.0),
}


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

    @classmethod
    def of(cls, left: ScoreTable, right: ScoreTable, names: Sequence[str] = ()) -> Distance:
        """Returns the distance over as many cases as both tables have. `names` are the ids of the cases."""
        shared_left, shared_right = common(left, right)
        gaps = np.abs(shared_left.logprobs - shared_right.logprobs)
        cases = shared_left.cases
        finite = ~np.isnan(gaps)

        # A position that only one side has is broken too.
        case_count = len(shared_left.lengths)
        positions = np.maximum(left.lengths[:case_count], right.lengths[:case_count]).sum()
        broken = int(positions - finite.sum())

        largest = float(gaps[finite].max(initial=0))
        worst_case = None
        if largest and names:
            worst_case = names[cases[np.nanargmax(gaps)]]

        counted = finite & shared_left.is_new
        return cls(gaps[counted], cases[counted], largest, broken, worst_case)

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
            return coded_finding("differs", "logprobs", figures, **fields)
        return Finding("agree", figures=figures)


@dataclass(frozen=True)
class Flips:
    """The cases in which two sides generate other tokens, sorted into faults and near-ties."""

    #: All cases, whether they differ or not.
    paired: Sequence[Paired]
    #: The cases that differ, and don't part at a near-tie.
    faults: list[Paired]
    #: The ids of the cases that part at a near-tie.
    ties: list[str]
    #: For each side, whether it chooses by scores that no record holds, as with a penalty or beams.
    #: It is looked into only if some case differs.
    steered: list[bool]

    @classmethod
    def of(cls, paired: Sequence[Paired], margin: float, *, one_side_suffices: bool = False) -> Flips:
        """Returns the flips among these outputs. `margin` and `one_side_suffices` are as for `is_near_tie`."""
        paired = [(case, left, _comparable_output(left, right)) for case, left, right in paired]
        differing = [(case, left, right) for case, left, right in paired if left["ids"] != right["ids"]]
        if not differing:
            return cls(paired, faults=[], ties=[], steered=[False, False])

        left_outputs = [left for _, left, _ in paired]
        right_outputs = [right for _, _, right in paired]
        steered = [is_steered(left_outputs), is_steered(right_outputs)]

        ties = []
        for case, left, right in differing:
            position = first_difference(left["ids"], right["ids"])
            passed_over = passes_over_likeliest(left, position) or passes_over_likeliest(right, position)
            if passed_over and not all(steered):
                # What steers only one side has decided this token, and not rounding.
                continue
            if is_near_tie(left, right, margin, one_side_suffices=one_side_suffices):
                ties.append(case)
        faults = [(case, left, right) for case, left, right in differing if case not in ties]
        return cls(paired, faults, ties, steered)

    @property
    def hides_ties(self) -> bool:
        """Whether both sides are steered, so that a near-tie could not be seen in their logprobs."""
        return all(self.steered)

    def figures(self) -> dict[str, Any]:
        """Returns the figures that a finding gives of these flips."""
        differing = [case for case, _, _ in self.faults]
        return {"cases": len(self.paired), "differing": differing, "near_ties": self.ties}

    def distance(self, *, rivals: bool = False) -> Distance:
        """Returns the distance between the logprobs of the generated tokens, up to where each case's outputs part.

        With `rivals`, the other top tokens count too. They show a change where the chosen token is all but certain.
        """
        left_items: list[Item] = []
        right_items: list[Item] = []
        for _, left, right in self.paired:
            pairs = _shared_logprobs(left, right, rivals=rivals)
            left_items.append({"logprobs": [logprob for logprob, _ in pairs]})
            right_items.append({"logprobs": [logprob for _, logprob in pairs]})
        names = [case for case, _, _ in self.paired]
        return Distance.of(ScoreTable.of(left_items), ScoreTable.of(right_items), names)

    def lengths(self) -> tuple[int, int]:
        """Returns how many of the faulty answers are longer on the right side, and how many are shorter."""
        changes = [len(right["ids"]) - len(left["ids"]) for _, left, right in self.faults]
        longer = sum(change > 0 for change in changes)
        shorter = sum(change < 0 for change in changes)
        return longer, shorter

    def fields(self) -> Fields:
        """Returns the fields of a reason that says how many answers change. The first fault is its example."""
        case, left, right = self.faults[0]
        left_text = left["text"][:QUOTED_CHARACTERS]
        right_text = right["text"][:QUOTED_CHARACTERS]
        if left_text != right_text:
            example = f"{case}: {left_text!r} → {right_text!r}"
        else:
            position = first_difference(left["ids"], right["ids"])
            quoted = slice(position, position + 3)
            example = f"{case}: ids {left['ids'][quoted]} → {right['ids'][quoted]} from token {position}"
        return {"count": len(self.faults), "total": len(self.paired), "example": example}


def _comparable_output(left: Item, right: Item) -> Item:
    """Returns the right output. Where either side gave only text, the same text stands for the same ids."""
    only_text = left.get("from_text") or right.get("from_text")
    if only_text and left["text"].strip() == right["text"].strip():
        return {"ids": left["ids"], "text": right["text"]}
    return right


def _shared_logprobs(left: Item, right: Item, *, rivals: bool) -> list[tuple[float | None, float | None]]:
    """Returns both sides' logprobs of each token before two outputs part, and with `rivals` of other top tokens too."""
    if "logprobs" not in left or "logprobs" not in right:
        return []
    shared_positions = range(first_difference(left["ids"], right["ids"]))
    pairs = [(left["logprobs"][position], right["logprobs"][position]) for position in shared_positions]
    if not rivals:
        return pairs
    for position in shared_positions:
        right_top = dict(right["top"][position])
        for token, logprob in left["top"][position]:
            if token in right_top and token != left["ids"][position]:
                pairs.append((logprob, right_top[token]))
    return pairs
