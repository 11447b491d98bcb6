"""`adapter`: with the adapter, the script must get the same logprobs, and the adapter the same effect."""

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
from lora_parity.analysis.scores.logprobs import Distance, Tolerance, top_figures
from lora_parity.analysis.statistics import Estimate, rounded
from lora_parity.core.features import features_of
from lora_parity.results.mappings import Fields
from lora_parity.results.model import NO_EFFECT, Diagnosis, Finding
from lora_parity.results.wording import coded_cause, coded_finding

#: Two sides agree only if the slope's interval lies within these, and so rules out a scale of 0.8 or 1.25.
RULED_OUT = (0.85, 1.18)


def questions(replay: Replay) -> Asking[None]:
    varied = replay.calibrates or replay.coarse
    yield from replay.ask_scores("adapter_scores", replay.adapter, Turn.ADAPTER, varied=varied)
    yield from next_tokens.questions(replay, "adapter_scores", replay.adapter, Turn.ADAPTER)
    yield from replay.ask_stress_scores("adapter_scores", replay.adapter, Turn.STRESS)


def effects(side: Side) -> ScoreTable:
    return side.scores("adapter_scores").minus(side.scores("base_scores"))


def slope_of(comparison: Comparison) -> Estimate | None:
    clean = comparison.calibration.clean(comparison.left, comparison.precisions)
    if clean is None or effect_size(clean) < NO_EFFECT:
        return None
    return slope(clean, comparison.left, comparison.right)


def compare(comparison: Comparison) -> Finding:
    """Whether the two sides differ from each other. Two adapters that both do nothing don't."""
    tolerance, scores = comparison.tolerance(), comparison.scores("adapter_scores")
    gap = Distance.of(effects(comparison.left), effects(comparison.right))
    sizes = effect_size(comparison.left), effect_size(comparison.right)
    figures = top_figures(*scores) | {
        "effect": rounded(sizes[1]),
        "reference_effect": rounded(sizes[0]),
        "effect_mean_abs": rounded(gap.mean_abs),
    }
    healthy = comparison.calibration.healthy_slopes(comparison.precisions)
    band = min(healthy) - tolerance.slope, max(healthy) + tolerance.slope
    if found := slope_of(comparison):
        figures |= found.figures("slope") | {"slope_tokens": found.count, "slope_band": list(map(rounded, band))}
    finding = Distance.of(*scores, comparison.cases).finding(tolerance, "adapter", figures)
    if not gap.broken and min(sizes) < NO_EFFECT <= max(sizes) / 2:
        code = "no_effect" if sizes[1] < NO_EFFECT else "no_effect_in_reference"
        return coded_finding("differs", code, finding.figures, effect=sizes[1], reference_effect=sizes[0])
    if finding.status != "agree":
        return finding
    if found and (found.high < band[0] or found.low > band[1]):
        return coded_finding("differs", "slope", finding.figures, slope=found.value, low=found.low, high=found.high)
    # An effect is the difference of two scores, and carries the noise of both.
    wider = dataclasses.replace(tolerance, mean_abs=2 * tolerance.mean_abs, max_abs=2 * tolerance.max_abs)
    return dataclasses.replace(gap.finding(wider, "effect"), figures=finding.figures)


def check(comparison: Comparison) -> Finding:
    finding = compare(comparison)
    figures = finding.figures
    if finding.status != "agree":
        return finding
    if figures["effect"] < NO_EFFECT:
        return coded_finding("differs", "no_effect_anywhere", figures)
    if not figures["max_abs"]:
        return finding
    if "slope" in figures:
        return _if_sure(finding, comparison)
    if figures["reference_effect"] < comparison.tolerance().mean_abs:
        return coded_finding("inconclusive", "weak_adapter", figures, effect=figures["reference_effect"])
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
    fields: Fields = {"low": low, "high": high, "count": figures["slope_tokens"], "needed": needed}
    return coded_finding("inconclusive", "slope_unsure", figures | {"tokens_needed": needed}, **fields)


def under_stress(comparison: Comparison) -> Finding:
    """One case is too little for the other figures, and an adapter need not have an effect on it."""
    return comparison.distance("adapter_scores", "adapter")


def cause(evidence: Evidence) -> Diagnosis | None:
    if evidence.comparison.stress_case:
        # The trials score the spec's own cases, so they say nothing about this one.
        return not_a_number(evidence, "adapter")
    if found := next_tokens.only_prompt_logprobs(evidence, "adapter_scores"):
        return found
    left, right = evidence.sides
    idle = [effect_size(side) < NO_EFFECT for side in evidence.sides]
    # The reference's own cell has it on both sides, and no engine has run there.
    names = [name for name, is_idle in zip(evidence.names, idle, strict=True) if is_idle][: 1 if left is right else 2]
    # Engines differ in what they make of a bad file, so it can be the reference that drops the adapter.
    for side, is_idle in zip((right, left), idle[::-1], strict=True):
        for problem in side.adapter_problems:
            if problem.kind == "adapter_nan" and not_a_number(evidence, "adapter"):
                return problem
            whole = problem.fields.get("count") == problem.fields.get("total") or problem.code == "foreign_keys"
            if is_idle and whole and problem.kind in ("adapter_keys", "adapter_zero"):
                return coded_cause(problem.code, **problem.fields, sides=names)
    if found := not_a_number(evidence, "adapter") or reference_drops(evidence.comparison):
        return found
    if idle[0] and left.engine.training_library:
        known = next(filter(None, (feature.idle_cause for feature in features_of(left.adapter_config))), None)
        return coded_cause(known or "peft_ignores_adapter", sides=names)
    if any(idle):
        return coded_cause("adapter_ignored", side=names[-1])
    # Weights that hold the adapter already are never the same files as the adapter.
    comparable_files = right.applies_adapter or not left.applies_adapter
    if comparable_files and (found := other_source(evidence, "adapter")):
        return found
    return varies(evidence, "adapter") or _admitted(evidence)


def cause_by_trial(evidence: Evidence) -> Asking[Diagnosis | None]:
    """Returns what the reference must be altered by to score like the cell, or else a symptom of the cell's."""
    proved = yield from trials.proved_cause(evidence)
    return proved or repeated_token(evidence)


def _admitted(evidence: Evidence) -> Diagnosis | None:
    """If the engine warns that it leaves out one of the adapter's modules."""
    cell = evidence.comparison.right
    for pattern, code in cell.engine.known_warnings.items():
        for warning in cell.records["adapter_scores"].warnings:
            if (found := re.search(pattern, warning)) and found["key"] in cell.adapter_modules:
                return coded_cause(code, side=evidence.names[1], key=found["key"])
    return None
