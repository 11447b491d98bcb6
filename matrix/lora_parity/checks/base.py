"""`base`: without the adapter, the script must get the same logprobs."""

from __future__ import annotations

from lora_parity.checks.comparison import Comparison
from lora_parity.checks.logprobs import Distance, top_figures
from lora_parity.checks.tolerances import LEAST_TOKENS
from lora_parity.results.values import Finding


def check(comparison: Comparison) -> Finding:
    paired = comparison.paired("base_scores")
    distance = Distance.of(paired)
    finding = distance.finding(comparison.tolerance("base_scores"), "the base model's logprobs", top_figures(paired))
    if problem := wrong_dtype(comparison):
        return Finding("differs", "; ".join(filter(None, [problem, finding.reason])), finding.figures)
    if finding.status == "agree" and distance.max_abs and distance.tokens < LEAST_TOKENS and not comparison.in_float32:
        reason = f"{distance.tokens} distinct tokens are too few in half precision; {LEAST_TOKENS} would do"
        return Finding("inconclusive", reason, finding.figures | {"tokens_needed": LEAST_TOKENS})
    return finding


def wrong_dtype(comparison: Comparison) -> str | None:
    right = comparison.right
    loaded = right.loaded.get("dtype")
    expected = comparison.left.loaded.get("dtype") if right.dtype == "auto" else right.dtype
    return f"the model is loaded in {loaded} instead of {expected}" if loaded and loaded != expected else None
