"""The `adapter` check: with the adapter, the script must get the same logprobs, and the adapter the same effect.

The adapter's effect is what it adds to the base model's logprobs. The slope says how much of the left side's effect
the right side has. It shows a wrong scale that rounding would hide in the distance.
"""

import dataclasses
import math
import re

from lora_parity.analysis.causes import next_tokens, trials
from lora_parity.analysis.causes.evidence import (
    Evidence,
    effect_size,
    not_a_number,
    other_source,
    reference_drops,
    repeated_token,
    varies,
)
from lora_parity.analysis.records.questions import Asking
from lora_parity.analysis.records.replay import Replay, Turn
from lora_parity.analysis.records.score_table import ScoreTable
from lora_parity.analysis.records.sides import Side
from lora_parity.analysis.scores.calibration import slope
from lora_parity.analysis.scores.comparison import Comparison
from lora_parity.analysis.scores.logprobs import Distance, Tolerance
from lora_parity.analysis.scores.quantisation import noise_share, retained
from lora_parity.analysis.scores.top_tokens import top_figures
from lora_parity.analysis.statistics import Estimate, rounded
from lora_parity.core.features import features_of
from lora_parity.results.findings import NO_EFFECT, Diagnosis, Finding
from lora_parity.results.shapes import Fields
from lora_parity.results.wording import coded_cause, coded_finding
from lora_parity_harness.images.parts import is_for_images

#: Two sides agree only if the slope's interval lies between these, and so rules out a scale of 0.8 or 1.25.
LOWEST_SURE_SLOPE = 0.85
HIGHEST_SURE_SLOPE = 1.18


def questions(replay: Replay) -> Asking[None]:
    """Asks for the scores of the script and of the stress cases, with the adapter."""
    varied = replay.calibrates or replay.coarse
    yield from replay.ask_scores("adapter_scores", replay.adapter, Turn.ADAPTER, varied=varied)
    yield from next_tokens.questions(replay, "adapter_scores", replay.adapter, Turn.ADAPTER)
    yield from replay.ask_stress_scores("adapter_scores", replay.adapter, Turn.STRESS)


def check(comparison: Comparison) -> Finding:
    """Returns the finding against the reference. To agree, the adapter must also do enough for a fault to show."""
    finding = compare(comparison)
    if finding.status != "agree":
        return finding
    figures = finding.figures
    if figures["effect"] < NO_EFFECT:
        return coded_finding("differs", "no_effect_anywhere", figures)
    if not figures["max_abs"]:
        return finding
    if "slope" in figures:
        return _unsure_slope(finding, comparison) or finding
    if figures["reference_effect"] < comparison.tolerance().mean_abs:
        return coded_finding("inconclusive", "weak_adapter", figures, effect=figures["reference_effect"])
    return finding


def compare(comparison: Comparison) -> Finding:
    """Returns whether the two sides differ from each other. Two adapters that both do nothing don't differ."""
    tolerance = comparison.tolerance()
    left_scores, right_scores = comparison.scores("adapter_scores")
    effect_distance = Distance.of(_effects(comparison.left), _effects(comparison.right))
    left_effect = effect_size(comparison.left)
    right_effect = effect_size(comparison.right)
    leeway = tolerance.slope
    if comparison.quantisation:
        leeway += noise_share(comparison)
    healthy_slopes = _healthy_slopes(comparison)
    lowest_slope = min(healthy_slopes) - leeway
    highest_slope = max(healthy_slopes) + leeway
    estimate = _slope_estimate(comparison)

    figures = top_figures(left_scores, right_scores)
    figures["effect"] = rounded(right_effect)
    figures["reference_effect"] = rounded(left_effect)
    figures["effect_mean_abs"] = rounded(effect_distance.mean_abs)
    if estimate:
        figures |= estimate.figures("slope")
        figures["slope_tokens"] = estimate.count
        figures["slope_band"] = [rounded(lowest_slope), rounded(highest_slope)]
    if comparison.right.engine.quantize and (kept := retained(comparison.left, comparison.right)):
        figures |= kept.figures("retained")
    finding = Distance.of(left_scores, right_scores, comparison.cases).finding(tolerance, "adapter", figures)

    weaker, stronger = sorted([left_effect, right_effect])
    if not effect_distance.broken and weaker < NO_EFFECT <= stronger / 2:
        code = "no_effect" if right_effect < NO_EFFECT else "no_effect_in_reference"
        return coded_finding("differs", code, finding.figures, effect=right_effect, reference_effect=left_effect)
    if finding.status != "agree":
        return finding
    if estimate and (estimate.high < lowest_slope or estimate.low > highest_slope):
        fields: Fields = {"slope": estimate.value, "low": estimate.low, "high": estimate.high}
        return coded_finding("differs", "slope", finding.figures, **fields)

    # An effect is the difference of two scores, and carries the noise of both.
    doubled = dataclasses.replace(tolerance, mean_abs=2 * tolerance.mean_abs, max_abs=2 * tolerance.max_abs)
    effect_finding = effect_distance.finding(doubled, "effect")
    return dataclasses.replace(effect_finding, figures=finding.figures)


def under_stress(comparison: Comparison) -> Finding:
    """Returns the finding on one stress case, by its distance alone.

    One case is too little for the other figures, and an adapter need not have an effect on it.
    """
    return comparison.distance("adapter_scores", "adapter")


def _effects(side: Side) -> ScoreTable:
    """Returns what the adapter adds to each of the side's logprobs."""
    return side.scores("adapter_scores").minus(side.scores("base_scores"))


def _healthy_slopes(comparison: Comparison) -> list[float]:
    """Returns the slopes that a healthy run may have. The reference's own quantised run says nothing of another's."""
    return [1.0] if comparison.quantisation else comparison.calibration.healthy_slopes(comparison.precisions)


def _slope_estimate(comparison: Comparison) -> Estimate | None:
    """Returns the right side's slope, or None if no run shows an effect that it could be measured by."""
    if comparison.quantisation:
        return retained(comparison.left, comparison.right)
    clean = comparison.calibration.clean_side(comparison.left, comparison.precisions)
    if clean is None or effect_size(clean) < NO_EFFECT:
        return None
    return slope(clean, comparison.left, comparison.right)


def _unsure_slope(finding: Finding, comparison: Comparison) -> Finding | None:
    """Returns an inconclusive finding if the slope's interval is too wide to rule out a wrong scale."""
    margin = comparison.tolerance().slope
    healthy_slopes = _healthy_slopes(comparison)
    # Rounding can wear a weak adapter down a little, and then wears a wrongly scaled one down as well.
    lowest = min(LOWEST_SURE_SLOPE, 1 - margin) * min(healthy_slopes)
    highest = max(HIGHEST_SURE_SLOPE, 1 + margin) * max(healthy_slopes)
    low, high = finding.figures["slope_interval"]
    if lowest <= low and high <= highest:
        return None

    if comparison.quantisation:
        return coded_finding("inconclusive", "retained_unsure", finding.figures, low=low, high=high)
    tokens = finding.figures["slope_tokens"]
    needed = _tokens_needed(tokens, width=high - low)
    figures = finding.figures | {"tokens_needed": needed}
    return coded_finding("inconclusive", "slope_unsure", figures, low=low, high=high, count=tokens, needed=needed)


def _tokens_needed(tokens: int, width: float) -> int:
    """Returns how many tokens would settle a slope whose interval is this wide, in whole hundreds."""
    # With an interval of this width, any slope either agrees or differs.
    decisive_width = 1 - Tolerance.slope - LOWEST_SURE_SLOPE
    # An interval narrows with the root of the number of tokens.
    factor = max((width / decisive_width) ** 2, 2)
    return 100 * math.ceil(tokens * factor / 100)


def cause(evidence: Evidence) -> Diagnosis | None:
    """Returns why the scores with the adapter differ, if the records in hand show that."""
    if evidence.comparison.stress_case:
        # The trials score the spec's own cases, so they say nothing about this one.
        return not_a_number(evidence, "adapter")
    return (
        next_tokens.only_prompt_logprobs(evidence, "adapter_scores")
        or _bad_adapter_file(evidence)
        or not_a_number(evidence, "adapter")
        or reference_drops(evidence.comparison)
        or _ignored_adapter(evidence)
        or _other_adapter_files(evidence)
        or varies(evidence, "adapter")
        or _admitted_in_warning(evidence)
    )


def cause_by_trial(evidence: Evidence) -> Asking[Diagnosis | None]:
    """Returns what the reference must be altered by to score like the cell, or else a symptom of the cell's."""
    proved = yield from trials.proved_cause(evidence)
    return proved or repeated_token(evidence)


def _is_idle(side: Side) -> bool:
    """Returns whether the adapter does nothing on this side."""
    return effect_size(side) < NO_EFFECT


def _idle_side_names(evidence: Evidence) -> list[str]:
    """Returns the names of the sides on which the adapter does nothing."""
    left, right = evidence.sides
    names = [name for name, side in zip(evidence.names, evidence.sides, strict=True) if _is_idle(side)]
    if left is right:
        # The reference's own cell has the reference on both sides, and no other engine has run there.
        return names[:1]
    return names


def _bad_adapter_file(evidence: Evidence) -> Diagnosis | None:
    """Returns a problem in either side's adapter files that explains NaN, or why the adapter does nothing."""
    left, right = evidence.sides
    # Engines differ in what they make of a bad file, so it can be the reference that drops the adapter.
    for side in (right, left):
        for problem in side.adapter_problems:
            if problem.kind == "adapter_nan" and not_a_number(evidence, "adapter"):
                return problem
            if _voids_adapter(problem) and _is_idle(side):
                return coded_cause(problem.code, **problem.fields, sides=_idle_side_names(evidence))
    return None


def _voids_adapter(problem: Diagnosis) -> bool:
    """Returns whether the problem is that all of the adapter's tensors are wrongly named or zero."""
    if problem.kind not in ("adapter_keys", "adapter_zero"):
        return False
    return problem.code == "foreign_keys" or problem.fields.get("count") == problem.fields.get("total")


def _ignored_adapter(evidence: Evidence) -> Diagnosis | None:
    """Returns the cause if the adapter does nothing on some side."""
    names = _idle_side_names(evidence)
    if not names:
        return None
    left = evidence.comparison.left
    if left.image_modules and not left.adapter_places and not _is_idle(left):
        return coded_cause("tower_ignored", side=names[-1], ignored=left.modules_for_images())
    if not (left.engine.training_library and _is_idle(left)):
        return coded_cause("adapter_ignored", side=names[-1])
    for feature in features_of(left.adapter_config):
        if feature.idle_cause:
            return coded_cause(feature.idle_cause, sides=names)
    return coded_cause("peft_ignores_adapter", sides=names)


def _other_adapter_files(evidence: Evidence) -> Diagnosis | None:
    """Returns the cause if the two sides were given different adapters."""
    left, right = evidence.sides
    if left.applies_adapter and not right.applies_adapter:
        # Weights that hold the adapter already are never the same files as the adapter.
        return None
    return other_source(evidence, "adapter")


def _admitted_in_warning(evidence: Evidence) -> Diagnosis | None:
    """Returns the cause if the engine warns that it leaves out one of the adapter's modules."""
    cell = evidence.comparison.right
    for pattern, code in cell.engine.known_warnings.items():
        for warning in cell.records["adapter_scores"].warnings:
            match = re.search(pattern, warning)
            # A trial names the modules of a tower better.
            if match and match["key"] in cell.adapter_modules and not is_for_images(match[0]):
                return coded_cause(code, side=evidence.names[1], key=match["key"])
    return None
