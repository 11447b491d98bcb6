"""The little of two sides' records that a cell keeps, so that a report can show it without them."""

import math
from collections.abc import Mapping

import numpy as np

from lora_parity.analysis.scores.comparison import Comparison
from lora_parity.core.checks import CHECKS
from lora_parity.core.text import first_difference
from lora_parity.results.model import Finding, Output, Profile

MOST_POINTS = 40
MOST_OUTPUTS = 3
CHARACTERS = 300


def _seen_by(comparison: Comparison, finding: Finding) -> Comparison:
    case = finding.figures.get("stress_case")
    return comparison.stress(case) if case else comparison


def _measured(comparison: Comparison, findings: Mapping[str, Finding], check: str) -> bool:
    seen = _seen_by(comparison, findings[check]) if check in findings else None
    return bool(seen and seen.left.measured(check) and seen.right.measured(check))


def profile(comparison: Comparison, findings: Mapping[str, Finding]) -> Profile | None:
    """Of the lowest rung that differs; or else with the adapter, where that was measured."""
    known = [c for c in ("base", "adapter") if _measured(comparison, findings, c) and "tokens" in findings[c].figures]
    if not known or comparison.left is comparison.right:
        return None
    check = next((name for name in known if findings[name].status == "differs"), known[-1])
    left, right = _seen_by(comparison, findings[check]).scores(CHECKS[check].records[-1])
    step = math.ceil(left.lengths.max() / MOST_POINTS) or 1
    apart = left.minus(right)
    finite = ~np.isnan(apart.logprobs)
    gaps, points = np.abs(apart.logprobs[finite]), apart.positions[finite] // step
    spans = [gaps[points == at] for at in range(points.max(initial=-1) + 1)]
    means = [_brief(span.sum() / max(len(span), 1)) for span in spans]
    return Profile(check, step, means, [_brief(span.max(initial=0)) for span in spans]) if spans else None


def _brief(value: float) -> float:
    return float(f"{value:.2g}")


def outputs(comparison: Comparison, findings: Mapping[str, Finding]) -> list[Output]:
    """Cases that differ, from the lowest rung up; or else one answer."""
    known = [check for check, row in CHECKS.items() if row.text_key and _measured(comparison, findings, check)]
    answered = [check for check in known if check in ("greedy", "generation")][-1:]
    found: dict[str, Output] = {}
    for check in [check for check in known if findings[check].figures.get("differing")] or answered:
        differing = findings[check].figures.get("differing")
        seen, name = _seen_by(comparison, findings[check]), CHECKS[check].records[-1]
        for at in [at for at, case in enumerate(seen.cases) if case in differing] if differing else [0]:
            case, left, right = seen.cases[at], seen.left.records[name].items[at], seen.right.records[name].items[at]
            texts = [item.get(str(CHECKS[check].text_key), "") for item in (left, right)]
            start = max(0, first_difference(*texts) - CHARACTERS // 2) if differing else 0
            cut = (
                "…" * bool(start) + t[start : start + CHARACTERS] + "…" * bool(t[start + CHARACTERS :]) for t in texts
            )
            found.setdefault(case, Output(check, case, *cut))
    return list(found.values())[:MOST_OUTPUTS]
