"""Runs the checks on two sides.

The checks form a ladder: they run from the lowest rung up, since a fault in one, such as in the tokens, can explain
those above it.
"""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from lora_parity.analysis.causes.evidence import effect_size
from lora_parity.analysis.checks import LADDER
from lora_parity.analysis.records.sides import Side
from lora_parity.analysis.scores.comparison import Comparison
from lora_parity.core.checks import CHECKS
from lora_parity.results.findings import Finding
from lora_parity.results.shapes import Fields
from lora_parity.results.wording import coded_finding, reason_text
from lora_parity_harness.protocol import Record

#: The outcomes of a record after which its engine is gone.
ENGINE_ENDED = ("crashed", "timeout")


class StressFault(NamedTuple):
    """Holds the finding of a check that fails on one stress case."""

    case: str
    check: str
    finding: Finding


def climb(comparison: Comparison, checks: Iterable[str], *, against_reference: bool = True) -> dict[str, Finding]:
    """Returns each check's finding, from the lowest rung up. Unless `against_reference`, either side may be wrong."""
    findings = {}
    for check in checks:
        findings[check] = _run_check(comparison, check, against_reference=against_reference)
    if comparison.strict:
        for fault in stress_faults(comparison, findings):
            if findings[fault.check].status != "differs":
                findings[fault.check] = _naming_its_case(fault)
    return findings


def _run_check(comparison: Comparison, check: str, *, against_reference: bool) -> Finding:
    """Returns the check's finding on the spec's own cases."""
    needs_left = not (against_reference and CHECKS[check].held_to_itself)
    unmeasured = _unmeasured(comparison, check, of_reference=False)
    if unmeasured is None and needs_left:
        unmeasured = _unmeasured(comparison, check, of_reference=True)
    if unmeasured:
        return unmeasured

    functions = LADDER[check]
    if functions.compare and not against_reference:
        return functions.compare(comparison)
    return functions.check(comparison)


def _unmeasured(comparison: Comparison, check: str, *, of_reference: bool) -> Finding | None:
    """Returns why the check can't be made, if the right side, or else the reference, is without one of its records."""
    side = comparison.left if of_reference else comparison.right
    check_type = CHECKS[check]
    for name in check_type.records:
        record = side.records.get(name)
        if record is None:
            return Finding("not_run")
        if record.ok:
            continue

        fields: Fields = {"message": record.reason}
        if of_reference and name == "adapter_scores":
            fields["effect"] = effect_size(comparison.right)
        code = "reference_unmeasured" if of_reference else "unmeasured"
        refused = record.lacking or (record.outcome == "unsupported" and not of_reference)
        if not refused:
            return coded_finding("not_run", code, **fields)
        # An engine that takes an adapter may still refuse the copies of it that such a check needs.
        needs_copies = check_type.held_to_itself and name == check_type.records[-1]
        figures = {"lacking": True} if record.lacking or needs_copies else {}
        return coded_finding("unsupported", code, figures, **fields)
    return None


def _naming_its_case(fault: StressFault) -> Finding:
    """Returns the fault's finding, with the stress case in its reason, its fields and its figures."""
    finding = fault.finding
    fields = finding.fields | {"stress_case": fault.case}
    figures = finding.figures | {"stress_case": fault.case}
    reason = reason_text(finding.code, fields) if finding.code else finding.reason
    return dataclasses.replace(finding, reason=reason, fields=fields, figures=figures)


def stress_faults(comparison: Comparison, findings: Mapping[str, Finding]) -> list[StressFault]:
    """Returns each check that fails on a stress case, where the spec's own cases don't show that already."""
    faults: list[StressFault] = []
    tried = list(findings)
    for case in comparison.right.stress_cases:
        faults.extend(_faults_on(case, comparison, findings, tried))
        # An adapter that has ended the engine is not tried again. The later cases' records only repeat that ending.
        with_adapter = comparison.right.stress(case).records.get("adapter_scores")
        if with_adapter and with_adapter.outcome in ENGINE_ENDED:
            tried = [check for check in tried if not CHECKS[check].uses_adapter]
    return faults


def _faults_on(
    case: str, comparison: Comparison, findings: Mapping[str, Finding], tried: list[str]
) -> Iterator[StressFault]:
    """Yields what the `tried` checks find on one stress case, but for what follows from a fault on a lower rung."""
    passed = [check for check, finding in findings.items() if finding.status in ("agree", "inconclusive")]
    failed = findings.keys() - passed
    survived_own_cases = not any(record.outcome in ENGINE_ENDED for record in comparison.right.case_records.values())
    stressed = comparison.stress(case)
    for check in passed:
        check_under_stress = LADDER[check].under_stress
        if check not in tried or check_under_stress is None or not failed.isdisjoint(CHECKS[check].follows):
            continue
        ending = _record_that_ended_engine(stressed.right, check)
        if ending and survived_own_cases:
            finding = coded_finding("differs", "engine_ended", outcome=ending.outcome, message=ending.reason)
            yield StressFault(case, check, finding)
            return
        if stressed.left.measured(check) and stressed.right.measured(check):
            finding = check_under_stress(stressed)
            if finding.status == "differs":
                yield StressFault(case, check, finding)
                failed.add(check)


def _record_that_ended_engine(side: Side, check: str) -> Record | None:
    """Returns the first of the check's records at which the side's engine crashed or ran out of time."""
    for name in CHECKS[check].records:
        record = side.records.get(name)
        if record and record.outcome in ENGINE_ENDED:
            return record
    return None


def between(comparison: Comparison, names: Iterable[str]) -> dict[str, Finding]:
    """Returns how two runs differ from each other in these checks, whether or not either is right."""
    findings = climb(comparison, names, against_reference=False)
    for check, finding in findings.items():
        # Equal records can both be wrong, as with NaN, but nothing changed from one to the other.
        if finding.status == "differs" and _has_equal_records(comparison, check, finding):
            findings[check] = dataclasses.replace(finding, status="agree", reason="", code="", fields={})
    return findings


def _has_equal_records(comparison: Comparison, check: str, finding: Finding) -> bool:
    """Returns whether both sides loaded the same dtype, and gave the very same answers for this finding."""
    if comparison.left.loaded.get("dtype") != comparison.right.loaded.get("dtype"):
        return False
    judged = comparison_behind(finding, comparison)
    for name in CHECKS[check].records:
        if not judged.left.has(name) or judged.left.items(name) != judged.right.items(name):
            return False
    return True


def comparison_behind(finding: Finding, comparison: Comparison) -> Comparison:
    """Returns the part of the comparison that the finding is about: its stress case, or else the spec's own cases."""
    case = finding.figures.get("stress_case")
    return comparison.stress(case) if case else comparison


def is_near(finding: Finding) -> bool:
    """Returns whether noise could tip the finding.

    That is so if it is inconclusive, if its figures are within a factor of two of the tolerance, or if they are lower
    and a near-tie flipped.
    """
    if finding.status == "inconclusive":
        return True
    figures = finding.figures
    tolerance = figures.get("tolerance", {})
    shares = [figures[name] / tolerance[name] for name in ("mean_abs", "max_abs") if name in tolerance]
    share = max(shares, default=0)
    if 0.5 <= share <= 2:
        return True
    return bool(share < 2 and figures.get("near_ties"))
