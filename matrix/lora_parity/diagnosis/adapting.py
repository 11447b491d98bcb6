"""Why an adapter's logprobs differ. A guess counts only if the reference, altered in that way, scores like the cell."""

from __future__ import annotations

import dataclasses
import re
from dataclasses import dataclass

from lora_parity.checks.adapter import effect_size
from lora_parity.checks.logprobs import Distance
from lora_parity.checks.sides import Side
from lora_parity.checks.slope import aligned, share, slope
from lora_parity.checks.tolerances import NO_EFFECT
from lora_parity.diagnosis.evidence import Evidence, other_source
from lora_parity.diagnosis.features import MERGE, Feature, features, has_scale, scaled
from lora_parity.diagnosis.scoring import broken, varies
from lora_parity.ladder import TRIAL_CASES, VARIED
from lora_parity.results.values import Diagnosis

SCORES = "adapter_scores"
MOST_SCALES = 4
SAME_SLOPE = 0.007
#: A scale is tried at two decimals, so this share of the difference may stay unexplained.
UNEXPLAINED = 0.15
#: A trial must come as close to the cell as a healthy run would, which is this share of the tolerance.
WITHIN_NOISE = 0.7


def of_adapter(evidence: Evidence) -> Diagnosis | None:
    left, right = evidence.sides
    idle = [effect_size(side) < NO_EFFECT for side in evidence.sides]
    # Engines differ in what they make of a bad file, so it can be the reference that drops the adapter.
    for side, is_idle in zip((right, left), idle[::-1], strict=True):
        for problem in side.adapter_problems:
            if problem.kind == "adapter_nan" or (is_idle and problem.kind in ("adapter_keys", "adapter_zero")):
                return problem
    if found := broken(evidence, "adapter"):
        return found
    if all(idle):
        advice = "load it with peft and look for a warning about missing keys"
        return Diagnosis("adapter_ignored", "the adapter is ignored on both sides", advice)
    if any(idle):
        return _ignored(evidence.names[idle.index(True)])
    found = other_source(evidence, "adapter") or varies(evidence, "adapter")
    anchor = evidence.comparison.calibration.anchor
    if found or anchor is None or not anchor.measured("adapter"):
        return found
    return _Trials(evidence, _common_part(anchor, right)).explain() if has_scale(left.adapter_config) else None


def _common_part(anchor: Side, cell: Side) -> Side:
    """Slopes differ from text to text, so the cell's and the trials' must be over those that both have scored."""
    records = {name: record for name, record in anchor.records.items() if cell.has(VARIED[SCORES]) or name in VARIED}
    for name in VARIED:
        records[name] = dataclasses.replace(records[name], items=records[name].items[:TRIAL_CASES])
    return dataclasses.replace(anchor, records=records)


def _ignored(name: str) -> Diagnosis:
    advice = "check that requests name the adapter, and that the engine supports its target_modules"
    return Diagnosis("adapter_ignored", f"{name} ignores the adapter", advice)


def _distance(one: Side, other: Side, others: str = SCORES) -> Distance:
    return Distance.of([("", a, b) for a, b in aligned((one, SCORES), (other, others))])


@dataclass(frozen=True)
class _Trials:
    evidence: Evidence
    #: The reference in the dtype in which the trials are run.
    anchor: Side

    def explain(self) -> Diagnosis | None:
        config = self.evidence.comparison.left.adapter_config
        known = features(config)
        for group in [[feature] for feature in known] + [known] * (len(known) > 1):
            if found := self._without(group):
                return found
        return self._scale()

    def _matches(self, trial: Side, scores: str = SCORES, leeway: float = 0) -> bool:
        comparison = self.evidence.comparison
        cell, anchor = comparison.right, self.anchor
        left_over = _distance(cell, trial, scores)
        noise = WITHIN_NOISE * comparison.tolerance().mean_for(left_over.tokens)
        moved = share(((trial, scores), (anchor, SCORES)), ((cell, SCORES), (anchor, SCORES)))
        close = left_over.mean_abs <= max(noise, leeway * _distance(cell, anchor).mean_abs)
        return close and moved is not None and 0.75 <= moved.value <= 1.33

    def _without(self, group: list[Feature]) -> Diagnosis | None:
        trial = self.evidence.trial({key: value for feature in group for key, value in feature.without.items()})
        if trial is None:
            return None
        names = " and ".join(feature.name for feature in group)
        reference, cell = self.evidence.names
        # peft has every feature, so where one changes nothing there, it is idle in this adapter.
        if self.anchor.engine != "hf" and len(group) == 1 and _distance(trial, self.anchor).mean_abs < NO_EFFECT:
            text = f"{reference} ignores {names}: it scores the same without"
            return Diagnosis("feature_ignored", text, "take a reference that supports it, such as a recent peft")
        if not self._matches(trial):
            return None
        proof = "the reference scores the same without it"
        if len(group) == 1 and group[0].scale:
            text = f"{cell} ignores {names}, and so scales the adapter by {group[0].scale}; {proof}"
            return Diagnosis("adapter_scaled", text, group[0].advice)
        advice = group[0].advice if len(group) == 1 else MERGE
        return Diagnosis("feature_ignored", f"{cell} ignores {names}; {proof}", advice)

    def _scale(self) -> Diagnosis | None:
        config, anchor = self.evidence.comparison.left.adapter_config, self.anchor
        cell = self.evidence.names[1]
        target = slope(anchor, anchor, self.evidence.comparison.right)
        if target is None or target.low <= 1 <= target.high:
            return None
        if self._matches(anchor, "base_scores") and target.low < 0.1:
            return _ignored(cell)
        rank, alpha = config["r"], config["lora_alpha"]
        predicted = {
            "as if use_rslora were set": None if config.get("use_rslora") else rank**0.5,
            "as if lora_alpha / r were left out": rank / alpha,
            "as if lora_alpha / r were applied twice": alpha / rank,
            "as if the adapter were applied twice": 2,
        }
        factor = self._search(target.value, [k for k in predicted.values() if k and (k - 1) * (target.value - 1) > 0])
        if factor is None:
            return None
        likes = [words for words, k in predicted.items() if k and k != 1 and abs(factor / k - 1) < 0.06]
        text = f"{cell} scales the adapter by about {factor:g}" + (f", {' or '.join(likes)}" if likes else "")
        advice = "compare r, lora_alpha and any extra scale on both sides, and check that it isn't merged already"
        return Diagnosis("adapter_scaled", f"{text}; the reference scores the same at that scale", advice)

    def _search(self, target: float, likely: list[float]) -> float | None:
        """The slope is not the scale once an adapter saturates, so the scale with that slope is found by secants.

        Far into saturation several scales have one slope, so a `likely` one counts first if it leaves only noise.
        """
        config, anchor = self.evidence.comparison.left.adapter_config, self.anchor
        for factor in dict.fromkeys(likely):
            if (trial := self.evidence.trial(scaled(config, factor))) and self._matches(trial):
                return round(factor, 2)
        slopes, matching = {0.0: 0.0, 1.0: 1.0}, []
        for _ in range(MOST_SCALES):
            (k1, s1), (k2, s2) = sorted(slopes.items(), key=lambda pair: abs(pair[1] - target))[:2]
            factor = round(k1 + (target - s1) * (k2 - k1) / ((s2 - s1) or 1), 2)
            trial = self.evidence.trial(scaled(config, factor)) if 0 < factor < 100 and factor not in slopes else None
            if trial is None or (found := slope(anchor, anchor, trial)) is None:
                break
            slopes[factor] = found.value
            matching += [factor] * self._matches(trial, leeway=UNEXPLAINED)
            if factor in matching and abs(found.value - target) < SAME_SLOPE:
                break
        return min(matching, key=lambda k: abs(slopes[k] - target), default=None)


def of_refusal(side: Side, reason: str) -> Diagnosis | None:
    """For an adapter that an engine refuses, or dies of."""
    fatal = [p for p in side.adapter_problems if p.kind in ("adapter_empty", "adapter_shapes", "adapter_keys")]
    if fatal:
        return fatal[0]
    known = features(side.adapter_config)
    words = set(re.findall(r"[a-z_]+", reason.lower()))
    named = [f for f in known if words & set(re.findall(r"\w*_\w+|dora|rslora", f.name.lower()))]
    named = named or [f for f in known if f.name == "lora_bias" and "bias" in words]
    if named:
        return Diagnosis("feature_refused", f"the engine doesn't support {named[0].name}", named[0].advice)
    return None
