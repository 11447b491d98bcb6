"""`text`: the same ids must decode to the same text."""

from __future__ import annotations

from lora_parity.checks.comparison import Comparison
from lora_parity.results.sequences import first_difference
from lora_parity.results.values import Finding


def check(comparison: Comparison) -> Finding:
    paired = comparison.paired("text")
    differing = [(case, a["text"], b["text"]) for case, a, b in paired if a["text"] != b["text"]]
    figures = {"cases": len(paired), "differing": [case for case, _, _ in differing]}
    if not differing:
        return Finding("agree", figures=figures)
    case, left, right = differing[0]
    start = max(0, first_difference(left, right) - 10)
    example = f"{case}: {left[start : start + 30]!r} → {right[start : start + 30]!r}"
    return Finding(
        "differs", f"the same ids decode differently in {len(differing)} of {len(paired)} cases ({example})", figures
    )
