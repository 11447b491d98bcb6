"""The distance between two sides' logprobs, and how large it may be."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from lora_parity.analysis import statistics
from lora_parity.analysis.statistics import rounded
from lora_parity.results.mappings import ScoreKind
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
DEFAULTS = {
    "float32": Tolerance(0.0005, 0.005),
    "float16": Tolerance(0.02, 0.25),
    "bfloat16": Tolerance(0.15, 2.0),
}
#: Measured noise times these is the tolerance.
MEAN_FACTOR = 2.0
MAX_FACTOR = 4.0
FEW_TOKENS_FACTOR = 6.0
#: In half precision, fewer distinct tokens than this can't show that two sides agree.
LEAST_TOKENS = 32


#: None stands for NaN or infinity.
Logprobs = Sequence[float | None]
#: A case's id, and its item on either side.
Paired = tuple[str, Item, Item]


def new_from(items: Iterable[Item]) -> Iterator[int]:
    """For each scored item, the first position that no earlier one has too.

    Cases with one template repeat its rounding errors exactly, which must not count as evidence more than once.
    """
    tree: dict[int, Any] = {}
    for item in items:
        node, shared = tree, 0
        for token in item["ids"] if len(item.get("ids", ())) > len(item["logprobs"]) else ():
            shared += token in node
            node = node.setdefault(token, {})
        yield max(shared - 1, 0)


@dataclass(frozen=True)
class Distance:
    #: Each case's differences, at the positions that count.
    gaps: list[list[float]]
    max_abs: float
    #: Positions where either side has no finite logprob.
    broken: int
    worst_case: str | None

    @classmethod
    def of(cls, paired: Sequence[Paired]) -> Distance:
        gaps, broken, largest, worst = [], 0, 0.0, None
        for (case, left, right), start in zip(paired, new_from(left for _, left, _ in paired), strict=True):
            both = enumerate(zip(left["logprobs"], right["logprobs"], strict=False))
            own = [(at, abs(a - b)) for at, (a, b) in both if a is not None and b is not None]
            broken += max(len(left["logprobs"]), len(right["logprobs"])) - len(own)
            gaps.append([gap for at, gap in own if at >= start])
            if (most := max((gap for _, gap in own), default=0)) > largest:
                largest, worst = most, case
        return cls(gaps, largest, broken, worst)

    @classmethod
    def between(cls, left: Sequence[Item], right: Sequence[Item]) -> Distance:
        """Over as many items as both have."""
        return cls.of([("", a, b) for a, b in zip(left, right, strict=False)])

    @property
    def tokens(self) -> int:
        return sum(map(len, self.gaps))

    @property
    def mean_abs(self) -> float:
        return sum(map(sum, self.gaps)) / self.tokens if self.tokens else 0.0

    def exceeds(self, tolerance: Tolerance) -> bool:
        return bool(self.broken) or self.mean_abs > tolerance.mean_for(self.tokens) or self.max_abs > tolerance.max_abs

    def figures(self, tolerance: Tolerance) -> dict[str, Any]:
        mean = statistics.mean(self.gaps)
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


def _divergence(left: dict[int, float], right: dict[int, float]) -> float:
    """KL over the tokens that both lists hold, with all others as one. It can only be less than the true KL."""
    pairs = [(math.exp(logprob), math.exp(right[token])) for token, logprob in left.items() if token in right]
    pairs.append((1 - sum(p for p, _ in pairs), 1 - sum(q for _, q in pairs)))
    # Logprobs are kept to seven places, so a smaller rest is not known.
    return max(0.0, sum(p * math.log(p / max(q, 1e-7)) for p, q in pairs if p > 1e-7))


def top_figures(paired: Sequence[Paired]) -> dict[str, Any]:
    """How often the likeliest token is the same, and a KL estimate from the top tokens."""
    tops = [
        [(a, b) for a, b in zip(left.get("top", [])[start:], right.get("top", [])[start:], strict=False) if a and b]
        for (_, left, right), start in zip(paired, new_from(left for _, left, _ in paired), strict=True)
    ]
    top1 = statistics.mean([[a[0][0] == b[0][0] for a, b in case] for case in tops])
    kl = statistics.mean([[_divergence(dict(a), dict(b)) for a, b in case] for case in tops])
    return top1.figures("top1") | kl.figures("kl") if top1 and kl else {}
