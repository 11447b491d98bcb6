"""Finds out why a merged checkpoint is not its model with its adapter."""

from collections.abc import Sequence
from dataclasses import dataclass

from lora_parity.analysis.causes.evidence import effect_size
from lora_parity.analysis.records.sides import Side, SideRule
from lora_parity.results.findings import Diagnosis, Finding
from lora_parity.results.wording import coded_cause

#: For each check, the faults in an export's files that can make it fail. The likeliest is first.
FAULTS = {
    "tokens": ("merge_template",),
    "adapter": ("merge_head_lost", "merge_missing", "merge_twice", "merge_scaled", "merge_head_tied"),
}
#: These causes hold for a merged checkpoint just as they do for an adapter.
SAME_FOR_AN_EXPORT = ("follows", "prompt_logprobs", "near_tie")
#: Rounding moves logprobs no more than this many times as far as the update does, for each one's size in the weights.
ROUNDING_FACTOR = 4
#: From this share on, an update that was rounded away is a risk even where the cases don't show it.
MUCH_LOST = 0.1


@dataclass(frozen=True)
class MergedRule(SideRule):
    """The engine was given no adapter, so a fault in applying one is a fault of the merge."""

    #: What a look at the checkpoint's files found.
    problems: Sequence[Diagnosis]

    def risks(self) -> list[Diagnosis]:
        return [problem for problem in self.problems if _is_risk(problem)]

    def revised_cause(
        self, left: Side, right: Side, check: str, finding: Finding, cause: Diagnosis | None
    ) -> Diagnosis | None:
        code = cause.code if cause else ""
        both_merged = not left.applies_adapter
        if both_merged or check == "base" or code in SAME_FOR_AN_EXPORT or finding.status == "inconclusive":
            return cause

        problems = {problem.code: problem for problem in self.problems}
        for fault in _possible_faults(check, finding, code):
            if fault in problems:
                return problems[fault]
        if check != "adapter" or finding.status != "differs":
            return cause

        if rounded := problems.get("merge_rounded"):
            most_from_rounding = ROUNDING_FACTOR * rounded.fields["error"] * effect_size(left)
            return rounded if finding.figures.get("mean_abs", 0) <= most_from_rounding else cause
        if code == "adapter_ignored":
            return coded_cause("merge_missing")
        if cause and code == "adapter_scaled":
            return coded_cause("merge_scaled", factor=cause.fields["factor"])
        return cause


def _is_risk(problem: Diagnosis) -> bool:
    """Returns whether the problem is worth a warning. Every one is, but for a little rounding."""
    return problem.code != "merge_rounded" or problem.fields["share"] >= MUCH_LOST


def _possible_faults(check: str, finding: Finding, code: str) -> Sequence[str]:
    """Returns the codes of the faults in an export that could lie behind this finding, whose cause has `code`."""
    if check not in FAULTS:
        return ["merge_stop_token"] if code == "stop_token" else []
    if finding.status == "differs":
        return FAULTS[check]
    # Of these faults, only a missing template or lm_head keeps an engine from answering.
    return FAULTS[check][:1]
