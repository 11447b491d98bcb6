"""Picks the little of two sides' records that a cell keeps, so that a report can show it without them."""

import math
from collections.abc import Iterator, Mapping

import numpy as np

from lora_parity.analysis.scores.comparison import Comparison
from lora_parity.analysis.verdicts.ladder import comparison_behind
from lora_parity.core.checks import CHECKS
from lora_parity.core.text import first_difference
from lora_parity.results.cells import Output, Profile
from lora_parity.results.findings import Finding

#: A profile has at most this many entries, so in long cases each entry covers several positions.
MOST_POINTS = 40
#: A cell keeps the texts of at most this many cases, and this many characters of each text.
MOST_OUTPUTS = 3
CHARACTERS = 300


def profile(comparison: Comparison, findings: Mapping[str, Finding]) -> Profile | None:
    """Returns how far apart the two sides' logprobs are at each position, over all cases."""
    check = _check_to_profile(comparison, findings)
    if check is None or comparison.left is comparison.right:
        return None
    judged = comparison_behind(findings[check], comparison)
    left, right = judged.scores(CHECKS[check].records[-1])
    step = math.ceil(left.lengths.max() / MOST_POINTS) or 1

    differences = left.minus(right)
    is_finite = ~np.isnan(differences.logprobs)
    gaps = np.abs(differences.logprobs[is_finite])
    point_of_gap = differences.positions[is_finite] // step
    if len(gaps) == 0:
        return None

    means = []
    maxima = []
    for point in range(point_of_gap.max() + 1):
        point_gaps = gaps[point_of_gap == point]
        means.append(_two_digits(point_gaps.sum() / max(len(point_gaps), 1)))
        maxima.append(_two_digits(point_gaps.max(initial=0)))
    return Profile(check, step, means, maxima)


def _check_to_profile(comparison: Comparison, findings: Mapping[str, Finding]) -> str | None:
    """Returns the lowest check of scores that differs, or else the highest that was measured."""
    highest = None
    for check in ("base", "adapter"):
        if _was_measured(comparison, findings, check) and "tokens" in findings[check].figures:
            if findings[check].status == "differs":
                return check
            highest = check
    return highest


def _two_digits(value: float) -> float:
    return float(f"{value:.2g}")


def outputs(comparison: Comparison, findings: Mapping[str, Finding]) -> list[Output]:
    """Returns both sides' texts for the cases that differ, from the lowest rung up. If none does, it is one answer."""
    by_case: dict[str, Output] = {}
    for check in _checks_to_quote(comparison, findings):
        for output in _outputs_of(comparison, check, findings[check]):
            by_case.setdefault(output.case, output)
    return list(by_case.values())[:MOST_OUTPUTS]


def _checks_to_quote(comparison: Comparison, findings: Mapping[str, Finding]) -> list[str]:
    """Returns the checks whose texts differ in some case, or else the highest one that has the model's answers."""
    with_text = [check for check in CHECKS if CHECKS[check].text_key and _was_measured(comparison, findings, check)]
    differing = [check for check in with_text if findings[check].figures.get("differing")]
    if differing:
        return differing
    with_answers = [check for check in with_text if check in ("greedy", "generation")]
    return with_answers[-1:]


def _outputs_of(comparison: Comparison, check: str, finding: Finding) -> Iterator[Output]:
    """Yields the check's texts for each case that differs, cut around the difference; or else for the first case."""
    judged = comparison_behind(finding, comparison)
    record_name = CHECKS[check].records[-1]
    text_key = str(CHECKS[check].text_key)
    differing_cases = finding.figures.get("differing")
    indices = [0]
    if differing_cases:
        indices = [index for index, case in enumerate(judged.cases) if case in differing_cases]

    for index in indices:
        left_text = str(judged.left.records[record_name].items[index].get(text_key, ""))
        right_text = str(judged.right.records[record_name].items[index].get(text_key, ""))
        start = 0
        if differing_cases:
            start = max(0, first_difference(left_text, right_text) - CHARACTERS // 2)
        yield Output(check, judged.cases[index], _excerpt(left_text, start), _excerpt(right_text, start))


def _excerpt(text: str, start: int) -> str:
    """Returns a piece of the text from `start` on, with an ellipsis at each end where something is left out."""
    end = start + CHARACTERS
    excerpt = text[start:end]
    if start > 0:
        excerpt = "…" + excerpt
    if end < len(text):
        excerpt += "…"
    return excerpt


def _was_measured(comparison: Comparison, findings: Mapping[str, Finding], check: str) -> bool:
    """Returns whether the check has a finding, and both sides have the records behind it."""
    if check not in findings:
        return False
    judged = comparison_behind(findings[check], comparison)
    return judged.left.measured(check) and judged.right.measured(check)
