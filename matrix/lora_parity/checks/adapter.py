"""`adapter`: with the adapter, the script must get the same logprobs, and the adapter the same effect."""

from __future__ import annotations

from lora_parity.checks.logprobs import Distance, Logprobs, rounded
from lora_parity.checks.sides import Comparison, Side
from lora_parity.checks.tolerances import NO_EFFECT, Tolerance
from lora_parity.results.values import Finding


def effects(side: Side) -> list[Logprobs]:
    """For each case and token, the logprob with the adapter minus the one without."""
    return [
        [
            None if a is None or b is None else a - b
            for a, b in zip(with_["logprobs"], without["logprobs"], strict=False)
        ]
        for with_, without in zip(side.items("adapter_scores"), side.items("base_scores"), strict=True)
    ]


def _size(effect: list[Logprobs]) -> float:
    values = [abs(value) for case in effect for value in case if value is not None]
    return sum(values) / len(values) if values else 0.0


def compare(comparison: Comparison) -> Finding:
    """Whether the two sides differ from each other. Two adapters that both do nothing don't."""
    tolerance = comparison.tolerance
    left, right = effects(comparison.left), effects(comparison.right)
    scores = Distance.of(comparison, "adapter_scores")
    gap = Distance.between(zip(comparison.cases, left, right, strict=True))
    sizes = _size(left), _size(right)
    figures = scores.figures() | {
        "effect": rounded(sizes[1]),
        "reference_effect": rounded(sizes[0]),
        "effect_mean_abs": rounded(gap.mean_abs),
    }
    finding = scores.finding(tolerance, "logprobs with the adapter")
    if not gap.broken and min(sizes) < NO_EFFECT <= max(sizes) / 2:
        idle = "the adapter has no effect" if sizes[1] < NO_EFFECT else "the adapter has an effect"
        return Finding(
            "differs", f"{idle}: it moves logprobs by {sizes[1]:.2g} on average, against {sizes[0]:.2g}", figures
        )
    if finding.status == "agree":
        # An effect is the difference of two scores, and carries the noise of both.
        finding = gap.finding(Tolerance(2 * tolerance.mean_abs, 2 * tolerance.max_abs), "the adapter's effects")
    return Finding(finding.status, finding.reason, figures)


def check(comparison: Comparison) -> Finding:
    finding = compare(comparison)
    effect, reference_effect = finding.figures["effect"], finding.figures["reference_effect"]
    if finding.status != "agree":
        return finding
    if effect < NO_EFFECT:
        reason = "the adapter has no effect, even in the reference: its keys may match no layer, or its B be all zero"
        return Finding("differs", reason, finding.figures)
    if reference_effect < comparison.tolerance.mean_abs and comparison.left is not comparison.right:
        reason = (
            f"the adapter's whole effect, {reference_effect:.2g}, is within this dtype's tolerance, "
            "so a wrong scale would not show"
        )
        return Finding("inconclusive", reason, finding.figures)
    return finding
