"""Lets a fault in the adapter's own files bear on a verdict, so that it is neither cleared nor laid on an engine."""

import dataclasses
from collections.abc import Mapping

from lora_parity.analysis.records.sides import Side
from lora_parity.core.checks import CHECKS
from lora_parity.results.file_causes import INCOMPLETE_KINDS
from lora_parity.results.findings import NO_VERDICT, Diagnosis, Finding
from lora_parity.results.wording import coded_cause, coded_finding

#: With a problem of one of these kinds, no library can be expected to load the adapter rightly.
_UNUSABLE_KINDS = ("adapter_empty", "adapter_incomplete", "adapter_targets", "other_layout")
#: These causes say no more than that the adapter didn't act as it should.
_VAGUE_CODES = ("unknown", "adapter_ignored", "peft_ignores_adapter")


def fault_of_both_sides(reference: Side) -> Finding | None:
    """Returns why agreeing with the reference doesn't mean answering as the trainer did, if its files show that."""
    for problem in reference.adapter_problems:
        if problem.kind in INCOMPLETE_KINDS:
            return dataclasses.replace(coded_finding("inconclusive", "adapter_incomplete"), cause=problem)
        if problem.kind == "another_model":
            return dataclasses.replace(coded_finding("inconclusive", "not_as_trained"), cause=problem)
    return None


def with_causes_in_files(side: Side, findings: Mapping[str, Finding]) -> dict[str, Finding]:
    """Returns the findings, with a problem that makes the adapter unusable as the cause of those that it explains."""
    problem = _unusable(side)
    revised = dict(findings)
    if problem is None:
        return revised
    for check, finding in findings.items():
        lacks_cause = finding.cause is None or finding.cause.code in _VAGUE_CODES
        if lacks_cause and _failed_with_adapter(side, check, finding):
            revised[check] = dataclasses.replace(finding, cause=coded_cause(problem.code, **problem.fields))
    return revised


def _unusable(side: Side) -> Diagnosis | None:
    for problem in side.adapter_problems:
        # Every library takes a module without tensors for one without an update.
        if problem.code == "modules_missing":
            continue
        if problem.kind in _UNUSABLE_KINDS or problem.code == "unembed_layout":
            return problem
    return None


def _failed_with_adapter(side: Side, check: str, finding: Finding) -> bool:
    """Says whether the adapter's scores are wrong, or the side failed as it took the adapter up."""
    if finding.status == "differs":
        return check == "adapter"
    if finding.status not in NO_VERDICT or not CHECKS[check].uses_adapter or side.has("adapter_scores"):
        return False
    failure = side.first_failure(CHECKS[check].records)
    if failure is None or failure.lacking:
        return False
    # A lack of memory, of disk or of time says nothing about the adapter.
    return failure.code in (None, "", "killed") and failure.outcome != "timeout"
