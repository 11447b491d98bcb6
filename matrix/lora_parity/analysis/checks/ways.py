"""What the checks share that try several ways of using an engine, and hold each side against itself."""

import dataclasses
from collections.abc import Callable

from lora_parity.analysis.scores.comparison import Comparison
from lora_parity.results.findings import Finding


def changed_way(check: Callable[[Comparison], Finding], comparison: Comparison) -> tuple[Finding, str | None]:
    """Returns a way in which one of two runs fails and the other passes, after the finding of the one that fails.

    If there is no such way, the two agree.
    """
    right = check(comparison)
    left = check(dataclasses.replace(comparison, right=comparison.left))
    for finding, other in ((right, left), (left, right)):
        passed_by_other = set(other.figures["ways"]) - set(other.figures["failed_ways"])
        for way in finding.figures["failed_ways"]:
            if way in passed_by_other:
                return finding, way
    return Finding("agree", figures=right.figures), None
