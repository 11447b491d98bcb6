"""Climbs the ladder, and gives a cell its status."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping

from lora_parity.checks import adapter, base, generation, greedy, text, tokens
from lora_parity.checks.sides import Comparison, Side
from lora_parity.checks.tolerances import Tolerance
from lora_parity.ladder import LADDER
from lora_parity.results.values import CELL_STATUSES, Finding

Check = Callable[[Comparison], Finding]

AGAINST_REFERENCE: Mapping[str, Check] = {
    "tokens": tokens.check,
    "base": base.check,
    "adapter": adapter.check,
    "greedy": greedy.check,
    "generation": generation.check,
    "text": text.check,
}
BETWEEN_NEIGHBOURS: Mapping[str, Check] = {**AGAINST_REFERENCE, "adapter": adapter.compare}


def climb(
    comparison: Comparison, names: Iterable[str], checks: Mapping[str, Check] = AGAINST_REFERENCE
) -> dict[str, Finding]:
    return {name: _unmeasured(comparison, name) or checks[name](comparison) for name in names}


def between(comparison: Comparison, names: Iterable[str]) -> dict[str, Finding]:
    """How two runs differ from each other, whether or not either is right."""
    left, right = comparison.left, comparison.right
    findings = climb(comparison, names, BETWEEN_NEIGHBOURS)
    for name, finding in findings.items():
        # Equal records can both be wrong, as with NaN, but nothing changed from one to the other.
        if (
            finding.status == "differs"
            and left.loaded.get("dtype") == right.loaded.get("dtype")
            and all(left.items(record) == right.items(record) for record in LADDER[name])
        ):
            findings[name] = Finding("agree", figures=finding.figures)
    return findings


def is_near(finding: Finding, tolerance: Tolerance) -> bool:
    """Whether noise could tip it: its figures are within a factor of two of the tolerance, or a near-tie flipped."""
    figures = finding.figures
    share = max(figures.get("mean_abs", 0) / tolerance.mean_abs, figures.get("max_abs", 0) / tolerance.max_abs)
    return bool(0.5 <= share <= 2 or (share < 2 and figures.get("near_ties")) or finding.status == "inconclusive")


def _unmeasured(comparison: Comparison, check: str) -> Finding | None:
    for side, prefix in ((comparison.right, ""), (comparison.left, "the reference has no answer: ")):
        for name in LADDER[check]:
            record = side.records.get(name)
            if record is None:
                return Finding("not_run")
            if not record.ok:
                refused = record.outcome == "unsupported" and not prefix
                return Finding("unsupported" if refused else "not_run", prefix + record.reason)
    return None


def status_of(side: Side, findings: Mapping[str, Finding]) -> tuple[str, str]:
    """A measured cell's status, and the reason for it."""
    reasons: dict[str, str] = {}
    for record in side.records.values():
        if not record.ok:
            reasons.setdefault(record.outcome, record.reason)
    for finding in findings.values():
        # The cell itself did run, so a check that could not be made leaves it open.
        reasons.setdefault("inconclusive" if finding.status == "not_run" else finding.status, finding.reason)
    status = min(reasons, key=CELL_STATUSES.index)
    return status, reasons[status] or "every check agrees"
