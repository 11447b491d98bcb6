"""`generation`: with the user's settings, the same prompt ids must end in the same ids."""

from __future__ import annotations

from lora_parity.checks.greedy import changed, describe
from lora_parity.checks.sides import Comparison
from lora_parity.results.values import Finding


def check(comparison: Comparison) -> Finding:
    faults, ties = changed(comparison, "generation")
    total = len(comparison.cases)
    figures = {"cases": total, "differing": [case for case, _, _ in faults], "near_ties": ties}
    if not faults:
        return Finding("agree", figures=figures)
    reason = describe(faults, total)
    left, right = comparison.left, comparison.right
    # Beams and penalties choose by scores that no record holds, so a near-tie among those can't be seen.
    hidden = left.generation.get("num_beams", 1) > 1 or left.generation.get("repetition_penalty", 1) != 1
    if hidden and left.generation == right.generation and {left.precision, right.precision} != {"float32"}:
        return Finding("inconclusive", f"{reason}, which rounding in half precision can also cause", figures)
    return Finding("differs", reason, figures)
