"""`greedy`: the same prompt ids must be continued alike. A flip between two near-tied tokens is no fault."""

from __future__ import annotations

from lora_parity.checks.comparison import Comparison
from lora_parity.results.values import Finding

UNSURE = "which rounding in half precision can also cause"


def check(comparison: Comparison) -> Finding:
    tolerance = comparison.tolerance()
    flips = comparison.flips(comparison.paired("greedy"))
    distance = flips.distance()
    finding = distance.finding(tolerance, "logprobs while decoding", flips.figures())
    if not flips.faults:
        # With no shared logprob, the ids have said all that there is to say.
        return finding if distance.tokens or distance.broken else Finding("agree", figures=finding.figures)
    if flips.hidden and not comparison.in_float32 and finding.status != "differs":
        return Finding("inconclusive", f"{flips.describe()}, {UNSURE}", finding.figures)
    return Finding("differs", flips.describe(), finding.figures)
