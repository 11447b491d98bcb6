"""Joins a cell's two comparisons where the adapter was trained on a quantised model and is served on the original.

The reference on the original weights shows whether the engine is right. The quantised reference shows what the trainer
answered. A difference from the second is put down to the quantisation only in a check that agrees with the first.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

from lora_parity.analysis.records.sides import Side
from lora_parity.analysis.scores.comparison import Comparison
from lora_parity.analysis.scores.logprobs import Distance
from lora_parity.analysis.scores.quantisation import retained
from lora_parity.analysis.scores.top_tokens import top_figures
from lora_parity.analysis.verdicts.file_faults import fault_of_both_sides
from lora_parity.analysis.verdicts.judge import Verdict
from lora_parity.analysis.verdicts.ladder import climb
from lora_parity.core.checks import AGAIN, CHECKS
from lora_parity.results.findings import NO_VERDICT, Diagnosis, Finding, Risk
from lora_parity.results.quantised_causes import TRAINED_QUANTISED
from lora_parity.results.shapes import Fields
from lora_parity.results.wording import coded_cause, coded_finding


def is_nearer_to_original(cell: Side, as_trained: Side, original: Side) -> bool | None:
    """Returns whether the cell scores more like the reference on the original weights, or None if it has no scores."""
    name = "base_scores" if cell.applies_adapter else "adapter_scores"
    if not all(side.has(name) for side in (cell, as_trained, original)):
        return None
    from_trained = Distance.of(as_trained.scores(name), cell.scores(name))
    from_original = Distance.of(original.scores(name), cell.scores(name))
    return from_original.mean_abs <= from_trained.mean_abs


def with_base_scores_of(original: Side, as_trained: Side) -> Side:
    """Returns the quantised reference, with the scores that the original weights give without an adapter.

    That is for a cell whose weights hold the adapter already, so that its base scores come from the original model.
    """
    base_records = {name: record for name, record in original.records.items() if name.endswith(("base_scores", AGAIN))}
    return dataclasses.replace(as_trained, records={**as_trained.records, **base_records})


def joined_verdict(as_trained: Comparison, original: Side, on_original: Verdict, format_name: str) -> Verdict:
    """Returns the verdict on a cell, given the one against `original`, which is the reference on the original weights.

    `as_trained` holds the cell against the quantised reference.
    """
    against_trainer = climb(as_trained, on_original.findings)
    # A faulty engine's scores would overstate what the quantisation does.
    is_sound = all(finding.status == "agree" for finding in on_original.findings.values())
    by_reference = dataclasses.replace(as_trained, right=original)
    cause = coded_cause(TRAINED_QUANTISED, **_cost(as_trained if is_sound else by_reference, format_name))

    findings = {}
    for check, finding in on_original.findings.items():
        findings[check] = _joined_finding(finding, against_trainer[check], cause)
    if "adapter" in findings:
        figures = findings["adapter"].figures | _retained(as_trained)
        findings["adapter"] = dataclasses.replace(findings["adapter"], figures=figures)

    risks = list(on_original.risks)
    unearned = fault_of_both_sides(as_trained.left) or on_original.unearned
    is_named = any(finding.cause is cause for finding in findings.values())
    if is_named and unearned and unearned.cause:
        risks.append(Risk(None, "adapter", unearned.cause.text, unearned.cause))
    if not is_named and not is_sound and _differs(climb(by_reference, on_original.findings)):
        risks.append(Risk(None, "base", cause.text, cause))
    return Verdict(findings, risks, unearned)


def _joined_finding(on_original: Finding, against_trainer: Finding, cause: Diagnosis) -> Finding:
    """Returns the engine's own fault if the check shows one, and else the finding against the trainer."""
    if on_original.status in NO_VERDICT:
        return on_original
    finding = against_trainer
    if on_original.status != "agree":
        finding = on_original
    elif against_trainer.status == "agree":
        is_near_tie = against_trainer.figures.get("near_ties")
        finding = dataclasses.replace(finding, cause=coded_cause("near_tie") if is_near_tie else None)
    elif against_trainer.status not in NO_VERDICT:
        finding = dataclasses.replace(finding, cause=cause)
    summary: dict[str, Any] = {"status": on_original.status}
    for name in ("mean_abs", "max_abs"):
        if name in on_original.figures:
            summary[name] = on_original.figures[name]
    return dataclasses.replace(finding, figures=finding.figures | {"unquantised": summary})


def _differs(findings: Mapping[str, Finding]) -> bool:
    return any(finding.status == "differs" for finding in findings.values())


def _retained(comparison: Comparison) -> dict[str, Any]:
    """Returns the figures for the share of the adapter's effect on the left side that the right side has."""
    estimate = retained(comparison.left, comparison.right)
    return estimate.figures("retained") if estimate else {}


def _cost(comparison: Comparison, format_name: str) -> Fields:
    """Returns how far the right side's answers with the adapter are from the left side's, as far as was measured."""
    sides = comparison.left, comparison.right
    fields = Fields(expected=format_name)
    if all(side.measured("adapter") for side in sides):
        scores = comparison.scores("adapter_scores")
        figures = Distance.of(*scores).figures(comparison.tolerance()) | top_figures(*scores) | _retained(comparison)
        fields["mean"] = figures["mean_abs"]
        fields["largest"] = figures["max_abs"]
        if "mean_abs_interval" in figures:
            fields["mean_interval"] = figures["mean_abs_interval"]
        if "top1" in figures:
            fields["top1"] = figures["top1"]
            fields["top1_interval"] = figures["top1_interval"]
        if "retained" in figures:
            fields["retained"] = figures["retained"]
            fields["retained_interval"] = figures["retained_interval"]
    if all(side.measured("greedy") for side in sides):
        answers = comparison.paired("greedy")
        fields["count"] = sum(trained["ids"] != served["ids"] for _, trained, served in answers)
        fields["total"] = len(answers)
    return fields


def without_second_reference(verdict: Verdict, format_name: str, problem: str) -> Verdict:
    """Returns the verdict against the quantised reference alone, with no difference in scores laid on the engine."""
    cause = coded_cause("quantisation_unproved", expected=format_name, message=problem)
    findings = dict(verdict.findings)
    for check, finding in verdict.findings.items():
        if finding.status == "differs" and CHECKS[check].uses_weights and not CHECKS[check].held_to_itself:
            findings[check] = dataclasses.replace(finding, cause=cause)
    return dataclasses.replace(verdict, findings=findings)


def with_other_quantisation(verdict: Verdict, trained: str | None, served: str) -> Verdict:
    """Returns the verdict on a cell whose base differs, since it has the model in another format than the reference."""
    base = verdict.findings["base"]
    cause = coded_cause("quantised_to_serve", actual=served.upper())
    if trained:
        cause = coded_cause("other_quantisation", expected=trained.upper(), actual=served.upper())
    return dataclasses.replace(verdict, findings=verdict.findings | {"base": dataclasses.replace(base, cause=cause)})


def without_servers_quantisation(on_original: Verdict, format_name: str) -> Verdict:
    """Returns the verdict on a server that would quantise its model as the trainer did, but was run without that."""
    cause = coded_cause("quantisation_unmeasured", expected=format_name)
    unearned = dataclasses.replace(coded_finding("inconclusive", "not_as_trained"), cause=cause)
    return dataclasses.replace(on_original, unearned=on_original.unearned or unearned)
