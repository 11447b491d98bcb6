"""Gives each finding its cause, and lists the risks that no finding shows."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping

from lora_parity.checks.batch import variation
from lora_parity.checks.comparison import Comparison
from lora_parity.checks.tokens import is_unlike_file
from lora_parity.checks.tolerances import DEFAULTS
from lora_parity.checks.verdict import under_stress
from lora_parity.diagnosis import adapting, batching, decoding, scoring, tokenizing
from lora_parity.diagnosis.evidence import Evidence, other_settings
from lora_parity.ladder import CONTAGIOUS, LADDER
from lora_parity.results.values import Diagnosis, Finding, Risk

CAUSES: Mapping[str, Callable[[Evidence], Diagnosis | None]] = {
    "tokens": tokenizing.of_tokens,
    "base": scoring.of_base,
    "adapter": adapting.of_adapter,
    "greedy": decoding.of_greedy,
    "generation": decoding.of_generation,
    "text": tokenizing.of_text,
    "batch": batching.of_batch,
    "sampling": decoding.of_sampling,
    "task": other_settings,
}
#: For each check, those below it whose fault it must share.
FOLLOWS = {
    **{check: CONTAGIOUS[:at] for at, check in enumerate(CONTAGIOUS)},
    "sampling": ("base", "adapter"),
    "task": ("tokens", *CONTAGIOUS, "text"),
}
UNKNOWN = Diagnosis("unknown", "the evidence fits no known cause", "read `lora-parity explain`, and bisect the engine")
NEAR_TIE = Diagnosis("near_tie", "rounding decides between two almost equally likely tokens, which is harmless")
TOO_FEW = Diagnosis("too_few", "there is too little to judge by", "add cases, or compare in float32")
OUT_OF_MEMORY = Diagnosis(
    "out_of_memory",
    "the run needs more memory than it had, which says nothing about its answers",
    "use half precision, more GPUs through tensor_parallel, or shorter cases and `stress: short`",
)
ROUNDING = Diagnosis("half_precision", "half precision hides whether this is rounding", "compare in float32")


def diagnose(evidence: Evidence) -> dict[str, Finding]:
    return {
        name: dataclasses.replace(found, cause=cause_of(evidence, name)) for name, found in evidence.findings.items()
    }


def cause_of(evidence: Evidence, check: str) -> Diagnosis | None:
    finding = evidence.findings[check]
    if finding.status == "agree":
        return NEAR_TIE if finding.figures.get("near_ties") else None
    if finding.status in ("unsupported", "not_run"):
        return _of_unmeasured(evidence, check)
    if case := finding.figures.get("stress_case"):
        return _of_stress(evidence, case, check, finding)
    for lower in FOLLOWS.get(check, ()):
        found = evidence.findings.get(lower)
        if found and found.status == "differs" and "stress_case" not in found.figures:
            return Diagnosis("follows", f"it follows from `{lower}`")
    if finding.status == "inconclusive":
        return other_settings(evidence) if check == "task" else ROUNDING if "rounding" in finding.reason else TOO_FEW
    return CAUSES[check](evidence) or (decoding.stuck(evidence) if check in CONTAGIOUS else None) or UNKNOWN


def _of_unmeasured(evidence: Evidence, check: str) -> Diagnosis | None:
    side = evidence.comparison.right
    failed = [side.records[name] for name in LADDER[check] if name in side.records and not side.records[name].ok]
    adapted = check not in ("tokens", "base", "text") and not side.has("adapter_scores")
    return adapting.of_refusal(side, failed[0].reason) if failed and adapted else None


def _of_stress(evidence: Evidence, case: str, check: str, finding: Finding) -> Diagnosis:
    alone = evidence.comparison.stress(case)
    if not all(side.measured(check) for side in (alone.left, alone.right)):
        return UNKNOWN
    own = Evidence(alone, {check: finding}, names=evidence.names)
    # The trials score the spec's own cases, so they say nothing about this one.
    return (scoring.broken(own, check) if check == "adapter" else CAUSES[check](own)) or UNKNOWN


def risks(evidence: Evidence) -> list[Risk]:
    """`evidence` has the findings with their causes."""
    comparison, findings = evidence.comparison, evidence.findings
    named = [finding.cause for finding in findings.values()]
    found = [Risk(None, "adapter", p.text, p) for p in comparison.right.adapter_problems if p not in named]
    found += [
        Risk(case, check, finding.reason, _of_stress(evidence, case, check, finding))
        for case, check, finding in under_stress(comparison, findings)
    ]
    side = comparison.right
    if evidence.agrees("batch") and (own := variation(side).mean_abs) > DEFAULTS["float32"].mean_abs:
        reason = f"the same ids, scored twice, differ by {own:.2g} on average, which is no more than rounding can"
        found.append(Risk("longest", "batch", reason, scoring.varying(evidence.names[1])))
    told = {risk.case for risk in found if risk.check == "tokens"}
    if "tokens" in findings and findings["tokens"].status != "differs":
        reason = "prompt ids don't match the model's tokenizer.json"
        found += [
            Risk(case, "tokens", reason, tokenizing.unlike_file()) for case in _unlike(comparison) if case not in told
        ]
    return found


def _unlike(comparison: Comparison) -> list[str]:
    views = [comparison, *map(comparison.stress, comparison.right.stress_cases)]
    return [
        case
        for view in views
        if view.right.measured("tokens")
        for case, item in zip(view.cases, view.right.items("prompt_ids"), strict=True)
        if is_unlike_file(item)
    ]
