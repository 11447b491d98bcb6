"""What the checks share that try several ways of using an engine, and hold each side against itself."""

import dataclasses
from collections.abc import Callable

from lora_parity.analysis.scores.comparison import Comparison
from lora_parity.results.findings import Finding


def compare_ways(check: Callable[[Comparison], Finding], comparison: Comparison) -> Finding:
    """Returns whether two runs differ, which is so if one fails in a way in which the other passes."""
    right = check(comparison)
    left = check(dataclasses.replace(comparison, right=comparison.left))
    for finding, other in ((right, left), (left, right)):
        passed_by_other = set(other.figures["ways"]) - set(other.figures["failed_ways"])
        if finding.status == "differs" and passed_by_other.intersection(finding.figures["failed_ways"]):
            return finding
    return Finding("agree", figures=right.figures)
