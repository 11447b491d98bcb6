"""Why an adapter's logprobs differ. A guess counts only if the reference, altered in that way, scores like the cell."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from lora_parity.analysis.causes.evidence import Evidence, feature_cause
from lora_parity.analysis.records.questions import Asking
from lora_parity.analysis.records.sides import Side
from lora_parity.analysis.scores.calibration import aligned, share, slope
from lora_parity.analysis.scores.logprobs import Distance
from lora_parity.core.checks import TRIAL_CASES, VARIED
from lora_parity.core.features import Feature, features_of, has_scale, scaled
from lora_parity.results.mappings import Fields
from lora_parity.results.model import NO_EFFECT, Diagnosis
from lora_parity.results.wording import coded_cause

SCORES = "adapter_scores"
MOST_SCALES = 4
SAME_SLOPE = 0.007
#: A slope this far from 1 gets trials of the known wrong scales, even if its interval includes 1.
WORTH_A_TRIAL = 0.05
#: A scale is tried at two decimals, so this share of the difference may stay unexplained.
UNEXPLAINED = 0.15
#: A trial must come as close to the cell as a healthy run would, which is this share of the tolerance.
WITHIN_NOISE = 0.7


def proved_cause(evidence: Evidence) -> Asking[Diagnosis | None]:
    (left, right), anchor = evidence.sides, evidence.comparison.calibration.anchor
    if anchor is None or not anchor.measured("adapter") or not has_scale(left.adapter_config):
        return None
    return (yield from _Trials(evidence, _common_part(anchor, right)).explain())


def _common_part(anchor: Side, cell: Side) -> Side:
    """Slopes differ from text to text, so the cell's and the trials' must be over those that both have scored."""
    records = {name: record for name, record in anchor.records.items() if cell.has(VARIED[SCORES]) or name in VARIED}
    for name in VARIED:
        records[name] = dataclasses.replace(records[name], items=records[name].items[:TRIAL_CASES])
    return dataclasses.replace(anchor, records=records)


def _distance(one: Side, other: Side, others: str = SCORES) -> Distance:
    left, right = aligned((one, SCORES), (other, others))
    return Distance.of(left, right)


@dataclass(frozen=True)
class _Trials:
    evidence: Evidence
    #: The reference in the dtype in which the trials are run.
    anchor: Side

    def explain(self) -> Asking[Diagnosis | None]:
        config = self.evidence.comparison.left.adapter_config
        known = features_of(config)
        for group in [[feature] for feature in known] + [known] * (len(known) > 1):
            found = yield from self._without(group)
            if found:
                return found
        return (yield from self._scale())

    def _trial(self, changes: dict[str, Any]) -> Asking[Side | None]:
        """Returns the reference's scores with these keys of the adapter's config replaced, if they can be had."""
        if self.evidence.trial is None:
            return None
        return (yield from self.evidence.trial(changes))

    def _matches(self, trial: Side, scores: str = SCORES, leeway: float = 0) -> bool:
        comparison = self.evidence.comparison
        cell, anchor = comparison.right, self.anchor
        left_over = _distance(cell, trial, scores)
        noise = WITHIN_NOISE * comparison.tolerance().mean_for(left_over.tokens)
        moved = share(((trial, scores), (anchor, SCORES)), ((cell, SCORES), (anchor, SCORES)))
        close = left_over.mean_abs <= max(noise, leeway * _distance(cell, anchor).mean_abs)
        return close and moved is not None and 0.75 <= moved.value <= 1.33

    def _without(self, group: list[Feature]) -> Asking[Diagnosis | None]:
        config = self.evidence.comparison.left.adapter_config
        trial = yield from self._trial(
            {key: value for feature in group for key, value in feature.without(config).items()}
        )
        if trial is None:
            return None
        names, (reference, cell) = [feature.name for feature in group], self.evidence.names
        # peft has every feature, so where one changes nothing there, it is idle in this adapter.
        may_lack = not self.anchor.engine.training_library and len(group) == 1
        if may_lack and _distance(trial, self.anchor).mean_abs < NO_EFFECT:
            return coded_cause("reference_ignores_feature", side=reference, features=names)
        if not self._matches(trial):
            return None
        return feature_cause("ignored", group, config, side=cell)

    def _scale(self) -> Asking[Diagnosis | None]:
        config, anchor = self.evidence.comparison.left.adapter_config, self.anchor
        cell = self.evidence.names[1]
        target = slope(anchor, anchor, self.evidence.comparison.right)
        if target is None:
            return None
        # A saturated adapter on few tokens has a wide interval. That is too little to search by, but not to try by.
        uncertain = target.low <= 1 <= target.high
        if uncertain and abs(target.value - 1) < WORTH_A_TRIAL:
            return None
        if not uncertain and self._matches(anchor, "base_scores") and target.low < 0.1:
            return coded_cause("adapter_ignored", side=cell)
        rank, alpha = config["r"], config["lora_alpha"]
        predicted = {
            "rslora": None if config.get("use_rslora") else rank**0.5,
            "no_scale": rank / alpha,
            "scale_twice": alpha / rank,
            "adapter_twice": 2,
        }
        likely = [k for k in predicted.values() if k and (k - 1) * (target.value - 1) > 0]
        factor = yield from self._first_matching(likely)
        if not factor:
            factor = None if uncertain else (yield from self._search(target.value))
        if factor is None:
            return None
        fields: Fields = {"side": cell, "factor": factor}
        if slips := [slip for slip, k in predicted.items() if k and k != 1 and abs(factor / k - 1) < 0.06]:
            fields["slips"] = slips
        return coded_cause("adapter_scaled", **fields)

    def _first_matching(self, factors: list[float]) -> Asking[float | None]:
        """Far into saturation several scales have one slope, so a likely one counts first if it leaves only noise."""
        config = self.evidence.comparison.left.adapter_config
        for factor in dict.fromkeys(factors):
            trial = yield from self._trial(scaled(config, factor))
            if trial and self._matches(trial):
                return round(factor, 2)
        return None

    def _search(self, target: float) -> Asking[float | None]:
        """The slope is not the scale once an adapter saturates, so the scale with that slope is found by secants."""
        config, anchor = self.evidence.comparison.left.adapter_config, self.anchor
        slopes, matching = {0.0: 0.0, 1.0: 1.0}, []
        for _ in range(MOST_SCALES):
            (k1, s1), (k2, s2) = sorted(slopes.items(), key=lambda pair: abs(pair[1] - target))[:2]
            factor = round(k1 + (target - s1) * (k2 - k1) / ((s2 - s1) or 1), 2)
            if not 0 < factor < 100 or factor in slopes:
                break
            trial = yield from self._trial(scaled(config, factor))
            if trial is None or (found := slope(anchor, anchor, trial)) is None:
                break
            slopes[factor] = found.value
            matching += [factor] * self._matches(trial, leeway=UNEXPLAINED)
            if factor in matching and abs(found.value - target) < SAME_SLOPE:
                break
        return min(matching, key=lambda k: abs(slopes[k] - target), default=None)
