"""`base`: without the adapter, the script must get the same logprobs."""

from __future__ import annotations

from lora_parity.checks.logprobs import Distance
from lora_parity.checks.sides import Comparison
from lora_parity.results.values import Finding


def check(comparison: Comparison) -> Finding:
    finding = Distance.of(comparison, "base_scores").finding(comparison.tolerance, "the base model's logprobs")
    if problem := _wrong_dtype(comparison):
        return Finding("differs", "; ".join(filter(None, [problem, finding.reason])), finding.figures)
    return finding


def _wrong_dtype(comparison: Comparison) -> str | None:
    right = comparison.right
    loaded = right.loaded.get("dtype")
    expected = comparison.left.loaded.get("dtype") if right.dtype == "auto" else right.dtype
    return f"the model is loaded in {loaded} instead of {expected}" if loaded and loaded != expected else None
