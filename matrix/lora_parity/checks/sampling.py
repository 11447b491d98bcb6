"""`sampling`: after the same ids, the user's settings must draw the same tokens equally often."""

from __future__ import annotations

from collections import Counter, defaultdict

from lora_parity.checks.comparison import Comparison
from lora_parity.checks.sides import Side
from lora_parity.checks.statistics import rounded, same_distribution
from lora_parity.results.values import Finding

SIGNIFICANT = 0.001
LEAST_DRAWS = 256


def counts(side: Side) -> list[Counter[int]]:
    """For each place in the script."""
    found: dict[tuple[int, ...], Counter[int]] = defaultdict(Counter)
    for item in side.items("samples"):
        found[tuple(item["ids"])].update(dict(item["counts"]))
    return list(found.values())


def check(comparison: Comparison) -> Finding:
    places = list(zip(counts(comparison.left), counts(comparison.right), strict=True))
    p_value, distance = same_distribution([[(a[token], b[token]) for token in sorted(a | b)] for a, b in places])
    draws = min(counter.total() for place in places for counter in place)
    kinds = [sum(len(place[side]) for place in places) for side in (0, 1)]
    figures = {
        "places": len(places),
        "draws": draws,
        "p_value": rounded(p_value),
        "total_variation": rounded(distance),
        "reference_distinct_tokens": kinds[0],
        "distinct_tokens": kinds[1],
    }
    # Logprobs that are all off by x move at most about x / 2 of the probability.
    if p_value < SIGNIFICANT and (comparison.in_float32 or distance > comparison.tolerance().mean_abs / 2):
        reason = (
            f"other tokens are drawn: {distance:.0%} of the probability moves, and {kinds[1]} distinct tokens come up "
            f"against {kinds[0]} (p < {SIGNIFICANT})"
        )
        return Finding("differs", reason, figures)
    if draws < LEAST_DRAWS and comparison.left is not comparison.right:
        return Finding("inconclusive", f"{draws} draws are too few; `samples: {LEAST_DRAWS}` would do", figures)
    return Finding("agree", figures=figures)
