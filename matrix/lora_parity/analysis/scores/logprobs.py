"""How far two sides' logprobs lie apart and where their outputs part, and how much of that is rounding."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from lora_parity.analysis import statistics
from lora_parity.analysis.records.score_table import ScoreTable, common
from lora_parity.analysis.statistics import Array, rounded
from lora_parity.core.text import first_difference
from lora_parity.results.mappings import Fields, ScoreKind
from lora_parity.results.model import Finding
from lora_parity.results.wording import coded_finding
from lora_parity_harness.protocol import Item

#: measured: against float32. spread: among the reference's own runs. default: neither could be had.
ToleranceSource = Literal["measured", "spread", "default", "spec"]


@dataclass(frozen=True)
class Tolerance:
    mean_abs: float
    max_abs: float
    #: How far the adapter's slope may lie from the healthy one.
    slope: float = 0.03
    source: ToleranceSource = "default"
    #: The part of `mean_abs` that is noise, and so less sure the fewer tokens it is the mean of.
    noise: float = 0.0

    def mean_for(self, tokens: int) -> float:
        return self.mean_abs + float(FEW_TOKENS_FACTOR * self.noise / max(tokens, 1) ** 0.5)


#: From the finest dtype on. float32's is also the least of all measured tolerances, since other libraries and
#: hardware round in ways that the reference can't show.
DEFAULTS = {"float32": Tolerance(0.0005, 0.005), "float16": Tolerance(0.02, 0.25), "bfloat16": Tolerance(0.15, 2.0)}
#: Measured noise times these is the tolerance.
MEAN_FACTOR = 2.0
MAX_FACTOR = 4.0
FEW_TOKENS_FACTOR = 6.0
#: In half precision, fewer distinct tokens than this can't show that two sides agree.
LEAST_TOKENS = 32


#: A case's id, and its item on either side.
Paired = tuple[str, Item, Item]


@dataclass(frozen=True, eq=False)
class Distance:
    #: The differences at the positions that count, and the number of each one's case.
    gaps: Array
    cases: Array
    max_abs: float
    #: Positions where either side has no finite logprob.
    broken: int
    worst_case: str | None

    @classmethod
    def of(cls, left: ScoreTable, right: ScoreTable, names: Sequence[str] = ()) -> Distance:
        """Over as many cases as both have. `names` are their ids."""
        one, other = common(left, right)
        gaps, cases, count = np.abs(one.logprobs - other.logprobs), one.cases, len(one.lengths)
        finite = ~np.isnan(gaps)
        broken = np.maximum(left.lengths[:count], right.lengths[:count]).sum() - finite.sum()
        largest = float(gaps[finite].max(initial=0))
        worst = names[cases[np.nanargmax(gaps)]] if largest and names else None
        counted = finite & one.is_new
        return cls(gaps[counted], cases[counted], largest, int(broken), worst)

    @classmethod
    def between(cls, left: Sequence[Item], right: Sequence[Item]) -> Distance:
        return cls.of(ScoreTable.of(left), ScoreTable.of(right))

    @property
    def tokens(self) -> int:
        return len(self.gaps)

    @property
    def mean_abs(self) -> float:
        return float(self.gaps.mean()) if self.tokens else 0.0

    def exceeds(self, tolerance: Tolerance) -> bool:
        return bool(self.broken) or self.mean_abs > tolerance.mean_for(self.tokens) or self.max_abs > tolerance.max_abs

    def figures(self, tolerance: Tolerance) -> dict[str, Any]:
        mean = statistics.mean(self.cases, self.gaps)
        return (mean.figures("mean_abs") if mean else {"mean_abs": 0.0}) | {
            "max_abs": rounded(self.max_abs),
            "tokens": self.tokens,
            "worst_case": self.worst_case,
            "tolerance": {
                "mean_abs": rounded(tolerance.mean_for(self.tokens)),
                "max_abs": rounded(tolerance.max_abs),
                "source": tolerance.source,
            },
        }

    def finding(self, tolerance: Tolerance, scores: ScoreKind, figures: dict[str, Any] | None = None) -> Finding:
        figures = self.figures(tolerance) | (figures or {})
        if self.broken:
            return coded_finding("differs", "nan", figures, scores=scores, count=self.broken)
        if not self.tokens:
            return coded_finding("inconclusive", "no_tokens", figures)
        if self.exceeds(tolerance):
            return coded_finding(
                "differs", "logprobs", figures, scores=scores, mean=self.mean_abs, largest=self.max_abs
            )
        return Finding("agree", figures=figures)


#: Logprobs are kept to seven places, so a smaller probability is not known.
LEAST_KNOWN = 1e-7


def _divergences(left: ScoreTable, right: ScoreTable) -> Array:
    """Each row's KL over the tokens that both lists hold, with all others as one. It can't exceed the true KL."""
    rated = left.top_as_rated_by(right)
    shared = ~np.isnan(rated)
    own = (np.where(shared, np.exp(logprobs), 0) for logprobs in (left.top_logprobs, rated))
    p, q = (np.column_stack([each, 1 - each.sum(axis=1)]) for each in own)
    terms = p * np.log(np.maximum(p, LEAST_KNOWN) / np.maximum(q, LEAST_KNOWN))
    return np.maximum(0, terms.sum(axis=1, where=p > LEAST_KNOWN))


def top_figures(left: ScoreTable, right: ScoreTable) -> dict[str, Any]:
    """How often the likeliest token is the same, and a KL estimate from the top tokens."""
    left, right = common(left, right)
    counted = left.is_new & left.has_top & right.has_top
    top1, kl = (
        statistics.mean(left.cases[counted], values[counted])
        for values in (left.top_ids[:, 0] == right.top_ids[:, 0], _divergences(left, right))
    )
    return top1.figures("top1") | kl.figures("kl") if top1 and kl else {}


def overruled(item: Item, at: int) -> bool:
    """Whether the token there is not the side's own likeliest, as after a penalty."""
    top = item.get("top", ())
    return at < len(top) and bool(top[at]) and (item["logprobs"][at] or 0) < top[at][0][1] - 1e-5


def overrules(items: Iterable[Item]) -> bool:
    return any(overruled(item, at) for item in items for at in range(len(item["ids"])))


def _with_ids_of(left: Item, right: Item) -> Item:
    """Where either side gave only text, the same text stands for the same ids."""
    by_text = left.get("from_text") or right.get("from_text")
    return (
        {"ids": left["ids"], "text": right["text"]}
        if by_text and left["text"].strip() == right["text"].strip()
        else right
    )


def is_near_tie(left: Item, right: Item, margin: float, *, blind: bool = False) -> bool:
    """Whether, where the two first part, each side rates the other's token almost like its own.

    With `blind`, a side that gives no top tokens leaves that to the other.
    """
    at = first_difference(left["ids"], right["ids"])
    if at >= min(len(left["ids"]), len(right["ids"])):
        return False
    rating = [(own, other) for own, other in ((left, right), (right, left)) if any(own.get("top", ())[at : at + 1])]
    rated = [(own["logprobs"][at], dict(own["top"][at]).get(other["ids"][at])) for own, other in rating]
    close = all(chosen is not None and rival is not None and abs(chosen - rival) <= margin for chosen, rival in rated)
    return close and len(rated) >= (1 if blind else 2)


@dataclass(frozen=True)
class Flips:
    paired: Sequence[Paired]
    faults: list[Paired]
    #: The ids of the cases that part at a near-tie.
    ties: list[str]
    #: For each side, whether it chooses by scores that no record holds, as with a penalty or beams.
    #: It is looked into only if some case differs.
    steered: list[bool]

    @classmethod
    def of(cls, paired: Sequence[Paired], margin: float, *, blind: bool = False) -> Flips:
        paired = [(case, left, _with_ids_of(left, right)) for case, left, right in paired]
        differing = [(case, left, right) for case, left, right in paired if left["ids"] != right["ids"]]
        if not differing:
            return cls(paired, [], [], [False, False])
        sides = [left for _, left, _ in paired], [right for _, _, right in paired]
        steered = [overrules(items) or not all("top" in item for item in items) for items in sides]

        def is_tie(left: Item, right: Item) -> bool:
            at = first_difference(left["ids"], right["ids"])
            one_sided = not all(steered) and (overruled(left, at) or overruled(right, at))
            return not one_sided and is_near_tie(left, right, margin, blind=blind)

        ties = [case for case, left, right in differing if is_tie(left, right)]
        return cls(paired, [entry for entry in differing if entry[0] not in ties], ties, steered)

    @property
    def hidden(self) -> bool:
        """Whether a near-tie could not be seen."""
        return all(self.steered)

    def figures(self) -> dict[str, Any]:
        return {"cases": len(self.paired), "differing": [case for case, _, _ in self.faults], "near_ties": self.ties}

    def distance(self, *, rivals: bool = False) -> Distance:
        """Of the logprobs while decoding, up to where the two part.

        With `rivals`, also of the other top tokens, which show a change where the chosen one is all but certain.
        """
        left, right = [], []
        for _, a, b in self.paired:
            end = first_difference(a["ids"], b["ids"]) if "logprobs" in a and "logprobs" in b else 0
            pairs = [(a["logprobs"][at], b["logprobs"][at]) for at in range(end)]
            for at in range(end if rivals else 0):
                others = dict(b["top"][at])
                pairs += [(v, others[token]) for token, v in a["top"][at] if token in others and token != a["ids"][at]]
            left.append({"logprobs": [x for x, _ in pairs]})
            right.append({"logprobs": [y for _, y in pairs]})
        return Distance.of(ScoreTable.of(left), ScoreTable.of(right), [case for case, _, _ in self.paired])

    def lengths(self) -> tuple[int, int]:
        """How many of the changed answers are longer on the right, and how many shorter."""
        changes = [len(right["ids"]) - len(left["ids"]) for _, left, right in self.faults]
        return sum(change > 0 for change in changes), sum(change < 0 for change in changes)

    def fields(self) -> Fields:
        """For a reason that says how many answers change."""
        case, left, right = self.faults[0]
        example = f"{case}: {left['text'][:60]!r} → {right['text'][:60]!r}"
        if left["text"][:60] == right["text"][:60]:
            at = first_difference(left["ids"], right["ids"])
            example = f"{case}: ids {left['ids'][at : at + 3]} → {right['ids'][at : at + 3]} from token {at}"
        return {"count": len(self.faults), "total": len(self.paired), "example": example}
