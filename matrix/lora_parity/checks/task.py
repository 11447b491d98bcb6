"""`task`: from the cases to the answers, with each side's own tokenizer and settings, accuracy must not change."""

from __future__ import annotations

import math
from typing import Any

from lora_parity.checks import statistics
from lora_parity.checks.comparison import Comparison
from lora_parity.checks.logprobs import Paired
from lora_parity.checks.statistics import rounded, sign_test
from lora_parity.results.values import Finding

SIGNIFICANT = 0.01
#: With more than this share of the answers changed, and not at near-ties, equal accuracy is not yet agreement.
MOST_CHANGED = 0.05
MOST_LISTED = 100


def _ties(changed: list[Paired], comparison: Comparison) -> list[str]:
    if all("ids" in left for _, left, _ in changed):
        return comparison.flips(changed).ties
    margin = comparison.tolerance().max_abs
    chosen = ((case, a["logprobs"], b["logprobs"]) for case, a, b in changed)
    return [
        case
        for case, a, b in chosen
        if None not in a + b and max(max(a) - a[b.index(max(b))], max(b) - b[a.index(max(a))]) <= margin
    ]


def check(comparison: Comparison) -> Finding:
    marking = comparison.marking
    assert marking
    rows = list(zip(marking.expected, comparison.left.items("answers"), comparison.right.items("answers"), strict=True))
    changed = [(case, a, b) for (case, _), a, b in rows if marking.answer(a["text"]) != marking.answer(b["text"])]
    ties = _ties(changed, comparison)
    faults = [case for case, _, _ in changed if case not in ties]
    figures: dict[str, Any] = {
        "cases": len(rows),
        "match": marking.match,
        "match_rate": rounded(1 - len(changed) / len(rows)),
        "differing": faults[:MOST_LISTED],
        "near_ties": ties[:MOST_LISTED],
    }
    marks = [[marking.is_right(item["text"], right) for item in (a, b)] for (_, right), a, b in rows if right]
    lost, gained = marks.count([True, False]), marks.count([False, True])
    told = f"{len(changed)} of {len(rows)} answers change"
    if change := statistics.mean([[b - a] for a, b in marks]):
        before, after = (sum(pair[side] for pair in marks) / len(marks) for side in (0, 1))
        p_value = sign_test(lost, gained)
        figures |= {"accuracy": rounded(after), "reference_accuracy": rounded(before), "lost": lost, "gained": gained}
        figures |= change.figures("accuracy_change") | {"p_value": rounded(p_value)}
        told += (
            f", and accuracy goes from {before:.1%} to {after:.1%} ({lost} lost, {gained} gained, p = {p_value:.2g})"
        )
        if p_value < SIGNIFICANT:
            return Finding("differs", told, figures)
    if len(faults) <= MOST_CHANGED * len(rows):
        return Finding("agree", figures=figures)
    if not marks:
        return Finding("differs" if comparison.in_float32 else "inconclusive", told, figures)
    if lost == gained:
        return Finding("inconclusive", f"{told}: the answers are others, but no better or worse", figures)
    # The normal approximation of the test, with its continuity correction roughly in the factor.
    needed = math.ceil(len(marks) * max(8 * (lost + gained) / (lost - gained) ** 2, 1.5))
    return Finding("inconclusive", f"{told}; about {needed} cases would tell", figures | {"cases_needed": needed})
