"""Finds out by trial why an adapter's logprobs differ.

A trial runs the reference with an altered adapter: without a feature, or with another scale. A guess counts only if
the reference then scores like the cell. Trials run on the anchor, which is the reference in float32 where it has that.
"""

import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from lora_parity.analysis.causes.evidence import LEFT, RIGHT, Evidence, feature_cause
from lora_parity.analysis.records.questions import Asking
from lora_parity.analysis.records.sides import Side
from lora_parity.analysis.scores.calibration import aligned, share, slope
from lora_parity.analysis.scores.logprobs import Distance
from lora_parity.core.checks import TRIAL_CASES, VARIED
from lora_parity.core.features import Config, Feature, features_of, has_scale, scaled
from lora_parity.results.findings import NO_EFFECT, Diagnosis
from lora_parity.results.shapes import Fields
from lora_parity.results.wording import coded_cause
from lora_parity_harness.images.parts import IMAGE_PARTS
from lora_parity_harness.protocol import WITHOUT_TENSORS

SCORES = "adapter_scores"
#: The search for a scale makes at most this many trials, each with a factor below the largest.
MOST_SCALES = 4
LARGEST_FACTOR = 100
#: The search for a scale ends at a trial whose slope is this close to the cell's.
SAME_SLOPE = 0.007
#: A slope this far from 1 gets trials of the known wrong scales, even if its interval includes 1.
WORTH_A_TRIAL = 0.05
#: An adapter counts as ignored only if the interval of its slope reaches below this.
IGNORED_SLOPE = 0.1
#: A scale is tried at two decimals, so this share of the difference may stay unexplained.
UNEXPLAINED = 0.15
#: A trial must come as close to the cell as a healthy run would, which is this share of the tolerance.
WITHIN_NOISE = 0.7
#: A trial must move the anchor's scores by between these shares of the way to the cell's.
LEAST_MOVE = 0.75
MOST_MOVE = 1.33
#: A known slip is named if the factor that was proved is within this share of the one that the slip gives.
SAME_FACTOR = 0.06


def proved_cause(evidence: Evidence) -> Asking[Diagnosis | None]:
    """Returns the cause of a difference in the adapter's scores, if a trial proves one."""
    left, right = evidence.sides
    anchor = evidence.comparison.calibration.anchor
    if anchor is None or not anchor.measured("adapter") or not has_scale(left.adapter_config):
        return None
    trials = _Trials(evidence, _common_part(anchor, right))
    return (yield from trials.explain())


def without_parts(parts: Iterable[str]) -> dict[str, Any]:
    """Returns the changes that take an adapter's tensors out of the tower, the projector or both."""
    return {WITHOUT_TENSORS + part: IMAGE_PARTS[part] for part in sorted(parts)}


def _common_part(anchor: Side, cell: Side) -> Side:
    """Returns the anchor with only the texts that both the cell and the trials score.

    Slopes differ from text to text, so they can be compared only over the same texts.
    """
    if cell.has(VARIED[SCORES]):
        records = dict(anchor.records)
    else:
        records = {name: record for name, record in anchor.records.items() if name in VARIED}
    for name in VARIED:
        records[name] = dataclasses.replace(records[name], items=records[name].items[:TRIAL_CASES])
    return dataclasses.replace(anchor, records=records)


def _distance(one: Side, other: Side, other_scores: str = SCORES) -> Distance:
    """Returns how far one side's scores with the adapter are from that record of the other side."""
    left, right = aligned((one, SCORES), (other, other_scores))
    return Distance.of(left, right)


def _known_slips(config: Config) -> dict[str, float]:
    """Returns the mistakes that engines are known to make with a scale, each with the factor that it gives."""
    rank = config["r"]
    alpha = config["lora_alpha"]
    slips = {}
    if not config.get("use_rslora"):
        slips["rslora"] = rank**0.5
    slips["no_scale"] = rank / alpha
    slips["scale_twice"] = alpha / rank
    slips["adapter_twice"] = 2
    return {slip: factor for slip, factor in slips.items() if factor != 1}


def _next_factor(slopes: dict[float, float], target: float) -> float:
    """Returns the factor at which the secant through the two nearest of the known slopes reaches the target."""
    nearest = sorted(slopes, key=lambda factor: abs(slopes[factor] - target))
    first, second = nearest[:2]
    rise = (slopes[second] - slopes[first]) or 1
    return round(first + (target - slopes[first]) * (second - first) / rise, 2)


@dataclass(frozen=True)
class _Trials:
    """Makes the trials for one cell."""

    evidence: Evidence
    #: The reference in the dtype in which the trials are run.
    anchor: Side

    @property
    def _config(self) -> Config:
        return self.evidence.comparison.left.adapter_config

    def explain(self) -> Asking[Diagnosis | None]:
        """Returns the first cause that holds: that a part or a feature is ignored, or that the scale is off."""
        if cause := (yield from self._ignored_for_images()):
            return cause
        features = features_of(self._config)
        groups = [[feature] for feature in features]
        if len(features) > 1:
            groups.append(features)
        for group in groups:
            cause = yield from self._ignored_features(group)
            if cause:
                return cause
        return (yield from self._wrong_scale())

    def _trial(self, changes: dict[str, Any]) -> Asking[Side | None]:
        """Returns the reference's scores with these keys of the adapter's config replaced, if they can be had."""
        if self.evidence.trial is None:
            return None
        return (yield from self.evidence.trial(changes))

    def _matches(self, trial: Side, scores: str = SCORES, leeway: float = 0) -> bool:
        """Returns whether that record of the trial is like the cell's scores with the adapter.

        What is left between them must be noise, or at most the share `leeway` of the cell's distance from the anchor.
        """
        comparison = self.evidence.comparison
        cell = comparison.right
        left_over = _distance(cell, trial, scores)
        noise = WITHIN_NOISE * comparison.tolerance().mean_for(left_over.tokens)
        allowed = max(noise, leeway * _distance(cell, self.anchor).mean_abs)

        move_of_trial = (trial, scores), (self.anchor, SCORES)
        move_of_cell = (cell, SCORES), (self.anchor, SCORES)
        moved = share(move_of_trial, move_of_cell)
        return left_over.mean_abs <= allowed and moved is not None and LEAST_MOVE <= moved.value <= MOST_MOVE

    def _ignored_for_images(self) -> Asking[Diagnosis | None]:
        """Returns a cause if the cell scores as the reference does without the adapter's tower, projector or both."""
        left = self.evidence.comparison.left
        groups = [[part] for part in left.image_modules] if left.chats else []
        if len(groups) > 1:
            groups.insert(0, list(left.image_modules))
        for parts in groups:
            trial = yield from self._trial(without_parts(parts))
            if trial and self._matches(trial):
                ignored = left.modules_for_images(parts)
                return coded_cause("tower_ignored", side=self.evidence.names[RIGHT], ignored=ignored)
        return None

    def _ignored_features(self, group: list[Feature]) -> Asking[Diagnosis | None]:
        """Returns a cause if a trial without these features shows that one of the sides ignores them."""
        changes: dict[str, Any] = {}
        for feature in group:
            changes.update(feature.without(self._config))
        trial = yield from self._trial(changes)
        if trial is None:
            return None

        # peft has every feature, so where one changes nothing there, it is idle in this adapter.
        reference_may_lack_it = not self.anchor.engine.training_library and len(group) == 1
        if reference_may_lack_it and _distance(trial, self.anchor).mean_abs < NO_EFFECT:
            return coded_cause("reference_ignores_feature", side=self.evidence.names[LEFT], features=[group[0].name])
        if not self._matches(trial):
            return None
        return feature_cause("ignored", group, self._config, side=self.evidence.names[RIGHT])

    def _wrong_scale(self) -> Asking[Diagnosis | None]:
        """Returns a cause if the cell scales the adapter by a wrong factor, or ignores it altogether."""
        cell_name = self.evidence.names[RIGHT]
        cell_slope = slope(self.anchor, self.anchor, self.evidence.comparison.right)
        if cell_slope is None:
            return None
        # A saturated adapter on few tokens has a wide interval. That is too little to search by, but not to try by.
        uncertain = cell_slope.low <= 1 <= cell_slope.high
        if uncertain and abs(cell_slope.value - 1) < WORTH_A_TRIAL:
            return None
        if not uncertain and self._matches(self.anchor, "base_scores") and cell_slope.low < IGNORED_SLOPE:
            return coded_cause("adapter_ignored", side=cell_name)

        slips = _known_slips(self._config)
        # Only a factor on the same side of 1 as the slope can explain it.
        likely_factors = [factor for factor in slips.values() if (factor - 1) * (cell_slope.value - 1) > 0]
        proved = yield from self._first_matching(likely_factors)
        if not proved and not uncertain:
            proved = yield from self._search(cell_slope.value)
        if not proved:
            return None

        fields: Fields = {"side": cell_name, "factor": proved}
        fitting_slips = [slip for slip, factor in slips.items() if abs(proved / factor - 1) < SAME_FACTOR]
        if fitting_slips:
            fields["slips"] = fitting_slips
        return coded_cause("adapter_scaled", **fields)

    def _first_matching(self, factors: Iterable[float]) -> Asking[float | None]:
        """Returns the first of these factors whose trial leaves only noise.

        Far into saturation several scales have one slope, so the likely ones are tried before any search.
        """
        for factor in dict.fromkeys(factors):
            trial = yield from self._trial(scaled(self._config, factor))
            if trial and self._matches(trial):
                return round(factor, 2)
        return None

    def _search(self, target: float) -> Asking[float | None]:
        """Returns the factor whose trial matches the cell and comes nearest to the target slope, if any matches.

        The slope is not the scale once an adapter saturates, so the scale with that slope is found by secants.
        """
        slopes = {0.0: 0.0, 1.0: 1.0}
        matching_factors = []
        for _ in range(MOST_SCALES):
            factor = _next_factor(slopes, target)
            if not 0 < factor < LARGEST_FACTOR or factor in slopes:
                break
            trial = yield from self._trial(scaled(self._config, factor))
            if trial is None:
                break
            trial_slope = slope(self.anchor, self.anchor, trial)
            if trial_slope is None:
                break
            slopes[factor] = trial_slope.value
            if self._matches(trial, leeway=UNEXPLAINED):
                matching_factors.append(factor)
                if abs(trial_slope.value - target) < SAME_SLOPE:
                    break
        return min(matching_factors, key=lambda factor: abs(slopes[factor] - target), default=None)
