"""`adapter`: with the adapter, the script must get the same logprobs, and the adapter the same effect."""

from __future__ import annotations

import dataclasses
import math

from lora_parity.checks.comparison import Comparison
from lora_parity.checks.logprobs import Distance, top_figures
from lora_parity.checks.sides import Side
from lora_parity.checks.slope import slope
from lora_parity.checks.statistics import Estimate, rounded
from lora_parity.checks.tolerances import NO_EFFECT, Tolerance
from lora_parity.results.values import Finding
from lora_parity_harness.protocol import Item

#: Two sides agree only if the slope's interval lies within these, and so rules out a scale of 0.8 or 1.25.
RULED_OUT = (0.85, 1.18)


def effects(side: Side) -> list[Item]:
    """Items whose logprobs are those with the adapter minus those without."""
    return [
        with_
        | {
            "logprobs": [
                None if a is None or b is None else a - b
                for a, b in zip(with_["logprobs"], without["logprobs"], strict=False)
            ]
        }
        for with_, without in zip(side.items("adapter_scores"), side.items("base_scores"), strict=True)
    ]


def effect_size(side: Side) -> float:
    return Distance.between(side.items("adapter_scores"), side.items("base_scores")).mean_abs


def slope_of(comparison: Comparison) -> Estimate | None:
    clean = comparison.calibration.clean(comparison.left, comparison.precisions)
    if clean is None or effect_size(clean) < NO_EFFECT:
        return None
    return slope(clean, comparison.left, comparison.right)


def compare(comparison: Comparison) -> Finding:
    """Whether the two sides differ from each other. Two adapters that both do nothing don't."""
    tolerance, paired = comparison.tolerance(), comparison.paired("adapter_scores")
    gap = Distance.between(effects(comparison.left), effects(comparison.right))
    sizes = effect_size(comparison.left), effect_size(comparison.right)
    figures = top_figures(paired) | {
        "effect": rounded(sizes[1]),
        "reference_effect": rounded(sizes[0]),
        "effect_mean_abs": rounded(gap.mean_abs),
    }
    healthy = comparison.calibration.healthy_slopes(comparison.precisions)
    band = min(healthy) - tolerance.slope, max(healthy) + tolerance.slope
    if found := slope_of(comparison):
        figures |= found.figures("slope") | {"slope_tokens": found.count, "slope_band": list(map(rounded, band))}
    finding = Distance.of(paired).finding(tolerance, "logprobs with the adapter", figures)
    if not gap.broken and min(sizes) < NO_EFFECT <= max(sizes) / 2:
        idle = "the adapter has no effect" if sizes[1] < NO_EFFECT else "the adapter has an effect"
        reason = f"{idle}: it moves logprobs by {sizes[1]:.2g} on average, against {sizes[0]:.2g}"
        return Finding("differs", reason, finding.figures)
    if finding.status != "agree":
        return finding
    if found and (found.high < band[0] or found.low > band[1]):
        reason = f"the adapter has {found.value:.2f} times its effect ({found.low:.2f} to {found.high:.2f})"
        return Finding("differs", reason, finding.figures)
    # An effect is the difference of two scores, and carries the noise of both.
    wider = dataclasses.replace(tolerance, mean_abs=2 * tolerance.mean_abs, max_abs=2 * tolerance.max_abs)
    return dataclasses.replace(gap.finding(wider, "the adapter's effects"), figures=finding.figures)


def check(comparison: Comparison) -> Finding:
    finding = compare(comparison)
    figures = finding.figures
    if finding.status != "agree":
        return finding
    if figures["effect"] < NO_EFFECT:
        return Finding("differs", "the adapter has no effect, even in the reference", figures)
    if not figures["max_abs"]:
        return finding
    if "slope" in figures:
        return _if_sure(finding, comparison)
    if figures["reference_effect"] < comparison.tolerance().mean_abs:
        reason = (
            f"the adapter's whole effect, {figures['reference_effect']:.2g}, is within this dtype's tolerance, "
            "so a wrong scale would not show"
        )
        return Finding("inconclusive", reason, figures)
    return finding


def _if_sure(finding: Finding, comparison: Comparison) -> Finding:
    figures, margin = finding.figures, comparison.tolerance().slope
    healthy = comparison.calibration.healthy_slopes(comparison.precisions)
    low, high = figures["slope_interval"]
    # Rounding can wear a weak adapter down a little, and then wears a wrongly scaled one down as well.
    if min(RULED_OUT[0], 1 - margin) * min(healthy) <= low and high <= max(RULED_OUT[1], 1 + margin) * max(healthy):
        return finding
    # An interval narrows with the root of the tokens. At this width, any slope either agrees or differs.
    narrower = (high - low) / (1 - Tolerance.slope - RULED_OUT[0])
    needed = 100 * math.ceil(figures["slope_tokens"] * max(narrower**2, 2) / 100)
    reason = (
        f"the adapter has {low:.2f} to {high:.2f} times its effect, which doesn't rule out a wrong scale: "
        f"{figures['slope_tokens']} distinct tokens are too few, and about {needed} would do"
    )
    return Finding("inconclusive", reason, figures | {"tokens_needed": needed})
