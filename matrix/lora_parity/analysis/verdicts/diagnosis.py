"""Gives each finding its cause, by asking the functions that its check has for that."""

import dataclasses

from lora_parity.analysis.causes.evidence import Evidence
from lora_parity.analysis.causes.refusals import refusal_cause
from lora_parity.analysis.checks import LADDER
from lora_parity.analysis.records.questions import Asking
from lora_parity.analysis.verdicts.ladder import StressFault
from lora_parity.core.checks import CHECKS
from lora_parity.results.findings import NO_VERDICT, Diagnosis, Finding
from lora_parity.results.wording import coded_cause


def diagnose(evidence: Evidence) -> Asking[dict[str, Finding]]:
    """Returns the findings, each with its cause."""
    diagnosed = {}
    for check, finding in evidence.findings.items():
        cause = yield from cause_of(evidence, check)
        diagnosed[check] = dataclasses.replace(finding, cause=cause)
    return diagnosed


def cause_of(evidence: Evidence, check: str) -> Asking[Diagnosis | None]:
    """Returns the cause of one check's finding. A finding that agrees has one only if a near-tie flipped."""
    finding = evidence.findings[check]
    if finding.status == "agree":
        if not finding.figures.get("near_ties"):
            return None
        return coded_cause("quantisation_cost" if evidence.comparison.quantisation else "near_tie")
    cause = yield from _usual_cause(evidence, check)
    left, right = evidence.sides
    for rule in right.rules:
        cause = rule.revised_cause(left, right, check, finding, cause)
    return cause


def _usual_cause(evidence: Evidence, check: str) -> Asking[Diagnosis | None]:
    """Returns why the check doesn't agree, before the right side's own rules have had their say."""
    finding = evidence.findings[check]
    if finding.status in NO_VERDICT:
        return refusal_cause(evidence.comparison.right, check)
    if case := finding.figures.get("stress_case"):
        return stress_cause(evidence, StressFault(case, check, finding))
    if lower_check := _lower_fault(evidence, check):
        return coded_cause("follows", check=lower_check)

    functions = LADDER[check]
    if finding.status == "differs":
        cause = _cause_in_records(evidence, check)
        if cause is None and functions.cause_by_trial:
            cause = yield from functions.cause_by_trial(evidence)
        return cause or coded_cause("unknown")
    if functions.cause_if_inconclusive:
        return functions.cause_if_inconclusive(evidence)
    if evidence.comparison.quantisation and finding.code in ("retained_unsure", "weak_adapter", "cost_unknown"):
        return coded_cause("quantisation_hides")
    return coded_cause("half_precision" if finding.code == "answers_unsure" else "too_few")


def _lower_fault(evidence: Evidence, check: str) -> str | None:
    """Returns the first check that this one follows from, and that differs on the spec's own cases."""
    for lower_check in CHECKS[check].follows:
        finding = evidence.findings.get(lower_check)
        if finding and finding.status == "differs" and "stress_case" not in finding.figures:
            return lower_check
    return None


def _cause_in_records(evidence: Evidence, check: str) -> Diagnosis | None:
    """Returns why the check differs, if the records in hand show that."""
    find_cause = LADDER[check].cause
    return find_cause(evidence) if find_cause else None


def stress_cause(evidence: Evidence, fault: StressFault) -> Diagnosis:
    """Returns the cause of a fault on a stress case, as far as that case's own records show it."""
    stressed = evidence.comparison.stress(fault.case)
    if not (stressed.left.measured(fault.check) and stressed.right.measured(fault.check)):
        return coded_cause("unknown")
    case_evidence = Evidence(stressed, {fault.check: fault.finding}, names=evidence.names)
    return _cause_in_records(case_evidence, fault.check) or coded_cause("unknown")
