"""Infers how two cells stand to each other from how each stands to the reference, where their records are gone."""

from lora_parity.results.cells import Cell
from lora_parity.results.findings import Finding
from lora_parity.results.wording import coded_finding

#: Figures are kept to a few digits, so they may be off by this share.
ROUNDING = 0.02


def inferred_findings(one: Cell, other: Cell) -> dict[str, Finding]:
    """Returns a finding for each check that both cells have, in ladder order. One left open is `inconclusive`."""
    findings = {}
    for check, finding in one.checks.items():
        if check in other.checks:
            findings[check] = _inferred(finding, other.checks[check])
    return findings


def _inferred(one: Finding, other: Finding) -> Finding:
    """Returns what two findings against the reference imply for the two cells against each other."""
    statuses = {one.status, other.status}
    if statuses == {"agree"}:
        return Finding("agree")
    if statuses == {"agree", "differs"}:
        return one if one.status == "differs" else other
    if statuses != {"differs"} or one.figures.get("stress_case") != other.figures.get("stress_case"):
        return Finding("inconclusive")

    if one.figures.get("differing") != other.figures.get("differing"):
        return coded_finding("differs", "other_cases")
    for figure in ("mean_abs", "max_abs"):
        if _lie_apart(one, other, figure):
            return coded_finding("differs", "other_distance", before=one.figures[figure], after=other.figures[figure])
    return Finding("inconclusive")


def _lie_apart(one: Finding, other: Finding, figure: str) -> bool:
    """Returns whether two distances from the reference are further from each other than either tolerance allows.

    Two sides lie at least as far from each other as their distances from the reference do.
    """
    distances = []
    limits = []
    for finding in (one, other):
        distance = finding.figures.get(figure)
        limit = finding.figures.get("tolerance", {}).get(figure)
        if distance is None or limit is None:
            return False
        distances.append(distance)
        limits.append(limit)
    return bool((1 - ROUNDING) * max(distances) - min(distances) > max(limits))
