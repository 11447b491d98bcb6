"""Why the base model's logprobs differ, and the causes that can lie behind any logprob."""

from __future__ import annotations

from statistics import fmean, median

from lora_parity.checks.base import wrong_dtype
from lora_parity.checks.batch import variation
from lora_parity.diagnosis.evidence import Evidence, other_source
from lora_parity.ladder import LADDER
from lora_parity.results.values import Diagnosis

#: The error in the second half of the cases must be this many times that at the early positions.
GROWTH = 2
EARLY = 4
LEAST_POSITIONS = 8


def broken(evidence: Evidence, check: str) -> Diagnosis | None:
    for side, name in zip(evidence.sides[::-1], evidence.names[::-1], strict=True):
        records = [record for record in LADDER[check] if side.has(record)]
        if any(None in item.get("logprobs", ()) for record in records for item in side.items(record)):
            advice = "use bfloat16 or float32, since float16 overflows" if side.precision == "float16" else ""
            advice = advice or "look for NaN in the weights, and try another attention backend"
            return Diagnosis("nan", f"{name} computes NaN or infinity", advice)
    return None


def varies(evidence: Evidence, check: str) -> Diagnosis | None:
    """If a side lies about as far from itself as from the other."""
    observed = evidence.findings[check].figures.get("mean_abs")
    for side, name in zip(evidence.sides[::-1], evidence.names[::-1], strict=True):
        own = variation(side).mean_abs if side.has("scored_twice") else 0
        if observed and own >= observed / 2:
            return varying(name, f": the same ids, scored twice, differ by {own:.2g} on average")
    return None


def varying(name: str, detail: str = "") -> Diagnosis:
    advice = "call model.eval(), so that dropout is off; on a GPU, turn on the engine's deterministic mode"
    return Diagnosis("varies", f"{name} varies between runs{detail}", advice)


def of_base(evidence: Evidence) -> Diagnosis | None:
    if problem := wrong_dtype(evidence.comparison):
        auto = evidence.comparison.right.dtype == "auto"
        advice = "pass the dtype yourself instead of relying on the default" if auto else "look at the log's warnings"
        return Diagnosis("dtype", problem + (", which is its default" if auto else ""), advice)
    return (
        broken(evidence, "base") or varies(evidence, "base") or _position(evidence) or other_source(evidence, "model")
    )


def _position(evidence: Evidence) -> Diagnosis | None:
    """The first token attends only to itself, so no position encoding and no window can change its logprobs."""
    comparison = evidence.comparison
    gaps = [
        [abs(a - b) for a, b in zip(left["logprobs"], right["logprobs"], strict=False)]
        for _, left, right in comparison.paired("base_scores")
    ]
    gaps = [case for case in gaps if len(case) >= LEAST_POSITIONS]
    if not gaps:
        return None
    tolerance = comparison.tolerance("base_scores")
    first, early = median(case[0] for case in gaps), median(gap for case in gaps for gap in case[:EARLY])
    late = fmean(gap for case in gaps for gap in case[len(case) // 2 :])
    if first > tolerance.max_abs / 2 or late < GROWTH * early or late <= tolerance.mean_abs:
        return None
    start = min((at for case in gaps for at, gap in enumerate(case) if gap > tolerance.max_abs), default=0)
    if start >= 4 * LEAST_POSITIONS and comparison.in_float32:
        advice = "compare sliding_window, rope_scaling and the size of prefill chunks on both sides"
        return Diagnosis("position", f"the error begins at position {start}, as with a sliding window", advice)
    text = f"the error grows with position, from {early:.2g} to {late:.2g}, as with other RoPE settings"
    return Diagnosis("position", text, "check that both releases apply the model's rope_theta and rope_scaling")
