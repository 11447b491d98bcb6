"""The distance between two series of logprobs."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from lora_parity.checks.sides import Comparison
from lora_parity.checks.tolerances import Tolerance
from lora_parity.results.values import Finding

#: None stands for NaN or infinity.
Logprobs = Sequence[float | None]


@dataclass(frozen=True)
class Distance:
    mean_abs: float
    max_abs: float
    tokens: int
    #: Positions where either side has no finite logprob.
    broken: int
    worst_case: str | None

    @classmethod
    def between(cls, cases: Iterable[tuple[str, Logprobs, Logprobs]]) -> Distance:
        gaps: list[tuple[float, str]] = []
        broken = 0
        for case, left, right in cases:
            own = [(abs(a - b), case) for a, b in zip(left, right, strict=False) if a is not None and b is not None]
            broken += max(len(left), len(right)) - len(own)
            gaps += own
        largest, worst = max(gaps, default=(0.0, None))
        mean = sum(gap for gap, _ in gaps) / len(gaps) if gaps else 0.0
        return cls(mean, largest, len(gaps), broken, worst if largest else None)

    @classmethod
    def of(cls, comparison: Comparison, name: str) -> Distance:
        return cls.between((case, a["logprobs"], b["logprobs"]) for case, a, b in comparison.paired(name))

    def figures(self) -> dict[str, Any]:
        return {
            "mean_abs": rounded(self.mean_abs),
            "max_abs": rounded(self.max_abs),
            "tokens": self.tokens,
            "worst_case": self.worst_case,
        }

    def finding(self, tolerance: Tolerance, what: str) -> Finding:
        if self.broken:
            return Finding("differs", f"{what} are NaN, infinite or missing at {self.broken} positions", self.figures())
        if not self.tokens:
            return Finding("inconclusive", "there is no token to compare", self.figures())
        if self.mean_abs > tolerance.mean_abs or self.max_abs > tolerance.max_abs:
            reason = f"{what} differ by {self.mean_abs:.2g} on average and {self.max_abs:.2g} at most"
            return Finding("differs", reason, self.figures())
        return Finding("agree", figures=self.figures())


def rounded(value: float) -> float:
    return float(f"{value:.4g}")
