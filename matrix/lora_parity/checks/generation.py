"""`generation`: with the user's settings, the same prompt ids must end in the same ids."""

from __future__ import annotations

from lora_parity.checks.comparison import Comparison
from lora_parity.checks.greedy import UNSURE
from lora_parity.checks.statistics import sign_test
from lora_parity.results.values import Finding

SIGNIFICANT = 0.01


def check(comparison: Comparison) -> Finding:
    flips = comparison.flips(comparison.paired("generation"))
    if not flips.faults:
        return Finding("agree", figures=flips.figures())
    left, right = comparison.left, comparison.right
    hidden = flips.hidden or left.generation.get("repetition_penalty", 1) != 1
    if hidden and left.generation == right.generation and not comparison.in_float32:
        # Rounding has no direction, so answers that mostly grow, or mostly shrink, are not its doing.
        longer, shorter = flips.lengths()
        if sign_test(longer, shorter) < SIGNIFICANT:
            return Finding("differs", f"{flips.describe()}: {longer} grow and {shorter} shrink", flips.figures())
        return Finding("inconclusive", f"{flips.describe()}, {UNSURE}", flips.figures())
    return Finding("differs", flips.describe(), flips.figures())
