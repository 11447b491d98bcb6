"""Why a merged checkpoint is not its model with its adapter."""

from lora_parity.analysis.evidence import Evidence, effect_size
from lora_parity.results.model import Diagnosis
from lora_parity.results.wording import coded_cause

#: For each check, the faults in an export's files that can make it fail. The likeliest is first.
FAULTS = {
    "tokens": ("merge_template",),
    "adapter": ("merge_head_lost", "merge_missing", "merge_twice", "merge_scaled", "merge_head_tied"),
}
#: Rounding moves logprobs no more than this many times as far as the update does, for each one's size in the weights.
ROUNDING_FACTOR = 4
#: From this share on, an update that was rounded away is a risk even where the cases don't show it.
MUCH_LOST = 0.1


def is_risk(problem: Diagnosis) -> bool:
    return problem.code != "merge_rounded" or problem.fields["share"] >= MUCH_LOST


def export_cause(evidence: Evidence, check: str, cause: Diagnosis | None) -> Diagnosis | None:
    """`cause` is what the evidence would mean for an engine that was given the adapter."""
    left, right = evidence.sides
    code, found = cause.code if cause else "", {problem.code: problem for problem in right.export_problems or ()}
    if left.merged or not right.merged or check == "base" or code in ("follows", "prompt_logprobs", "near_tie"):
        return cause
    finding = evidence.findings[check]
    if finding.status == "inconclusive":
        return cause
    faults = FAULTS.get(check, ("merge_stop_token",) * (code == "stop_token"))
    if finding.status != "differs":
        # Of these faults, only a missing template or lm_head keeps an engine from answering.
        faults = faults[:1]
    if fault := next((found[name] for name in faults if name in found), None):
        return fault
    if check != "adapter" or finding.status != "differs":
        return cause
    if rounded := found.get("merge_rounded"):
        most = ROUNDING_FACTOR * rounded.fields["error"] * effect_size(left)
        return rounded if finding.figures.get("mean_abs", 0) <= most else cause
    if code == "adapter_ignored":
        return coded_cause("merge_missing")
    return coded_cause("merge_scaled", factor=cause.fields["factor"]) if cause and code == "adapter_scaled" else cause
