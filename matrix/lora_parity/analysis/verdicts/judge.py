"""Judges two sides by tolerances that were measured on the reference, and finds the causes of faults.

That can take records which no run of the matrix has: the reference in another dtype, or with an altered adapter. The
methods that may need one ask for it, as `records.questions` describes.
"""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from lora_parity.analysis.causes.evidence import Evidence, reference_drops
from lora_parity.analysis.checks import ask_for_records
from lora_parity.analysis.records.questions import Asking, Question, ReferenceRun
from lora_parity.analysis.records.replay import Replay
from lora_parity.analysis.records.sides import Side
from lora_parity.analysis.scores.calibration import Calibration
from lora_parity.analysis.scores.comparison import Comparison
from lora_parity.analysis.scores.logprobs import DEFAULTS
from lora_parity.analysis.statistics import rounded
from lora_parity.analysis.verdicts.ladder import between, cause_of, climb, diagnose, risks
from lora_parity.analysis.verdicts.status import status_of
from lora_parity.core.checks import CHECKS, TRIAL_CASES, VARIED, needs_weights
from lora_parity.core.engines import EngineType
from lora_parity.results.model import NO_EFFECT, Boundary, Diagnosis, Finding, Risk
from lora_parity.results.wording import coded_cause, coded_finding
from lora_parity.spec.load import Spec
from lora_parity_harness.protocol import Record
from lora_parity_harness.requests import ScoreRequest, text_prompts


@dataclass(frozen=True)
class Verdict:
    #: With their causes.
    findings: dict[str, Finding]
    risks: list[Risk]
    #: Why the findings can't show that the adapter is applied, although the spec asks for that.
    unearned: Finding | None


@dataclass(frozen=True)
class Reference:
    """What judging can ask of the reference."""

    engine: EngineType
    dtype: str
    #: Whether it can be run in float32 too.
    has_float32: bool
    #: How it went through the script, for each adapter that it could write one for.
    replays: Mapping[str | None, Replay]


def _as_much_as(given: Record, whole: Record) -> Record:
    """With only those keys in each item that the given record has there."""
    items = [
        {**own, **{key: item[key] for key in own.keys() & item.keys()}}
        for own, item in zip(given.items, whole.items, strict=False)
    ]
    return dataclasses.replace(given, items=items)


class Judge:
    """Judges the cells of one job. It asks for no record twice."""

    def __init__(self, spec: Spec, reference: Reference) -> None:
        self._spec = spec
        self._reference = reference
        self._overrides = {dtype: given.model_dump(exclude_none=True) for dtype, given in spec.file.tolerances.items()}
        self._calibrations: dict[tuple[str | None, frozenset[str]], Calibration] = {}
        self._reruns: dict[tuple[ReferenceRun, str | None], Side] = {}
        #: By the adapter, the dtype, and the JSON of the changes to the adapter's config.
        self._trials: dict[tuple[str, str, str], dict[str, Record]] = {}
        #: By the adapter whose script was replayed, and the check.
        self._without_adapter: dict[tuple[str, str], dict[str, Record]] = {}

    def comparison(self, left: Side, right: Side, adapter: str | None) -> Asking[Comparison]:
        """Returns the two sides with the tolerances that hold between them."""
        spec, calibration = self._spec, Calibration(overrides=self._overrides)
        # A running server can't be had in another dtype, or with an altered adapter.
        can_calibrate = adapter in self._reference.replays and not self._reference.engine.remote
        if can_calibrate and needs_weights(check for check in CHECKS if left.measured(check) or right.measured(check)):
            halves = frozenset(side.precision for side in (left, right) if side.loaded) & {"float16", "bfloat16"}
            if (adapter, halves) not in self._calibrations:
                self._calibrations[adapter, halves] = yield from self._calibrate(adapter, sorted(halves))
            calibration = self._calibrations[adapter, halves]
        if count := left.most_cases or right.most_cases:
            left, right = (left.first(count),) * 2 if left is right else (left.first(count), right.first(count))
        cases = [case.id for case in spec.cases[:count]]
        return Comparison(left, right, cases, calibration, spec.task, spec.file.stress.strict)

    def _calibrate(self, adapter: str | None, halves: Sequence[str]) -> Asking[Calibration]:
        reference = self._reference
        as_run = yield from self._rerun(ReferenceRun(reference.dtype), adapter)
        exact = None
        if as_run.precision != "float32" and reference.has_float32:
            in_float32 = yield from self._rerun(ReferenceRun("float32"), adapter)
            if in_float32.records and in_float32.has(*in_float32.records):
                exact = in_float32

        reruns = {}
        for dtype in halves:
            if dtype != as_run.precision:
                reruns[dtype] = yield from self._rerun(ReferenceRun(dtype), adapter)
            elif exact:
                # Against float32, the reference itself shows the noise of its dtype, also where that is `auto`.
                reruns[dtype] = as_run
            else:
                eager = reference.engine.training_library and as_run.loaded.get("attention") != "eager"
                second_start = ReferenceRun(reference.dtype, new_start=True, eager_attention=eager)
                reruns[dtype] = yield from self._rerun(second_start, adapter)
        return Calibration(exact or as_run, reruns, self._overrides)

    def _rerun(self, run: ReferenceRun, adapter: str | None) -> Asking[Side]:
        """Returns that run's scores. It scores every adapter at once, since the others will be wanted too."""
        if (run, adapter) not in self._reruns:
            for name, first_replay in self._reference.replays.items():
                replay = dataclasses.replace(first_replay, run=run, records={})
                yield from ask_for_records(replay, ["base"] if name is None else ["base", "adapter"])
                self._reruns[run, name] = Side(replay.records, run.dtype, replay.generation, self._reference.engine)
        return self._reruns[run, adapter]

    def verdict(self, comparison: Comparison, findings: Mapping[str, Finding], adapter: str | None) -> Asking[Verdict]:
        """Returns the findings with their causes, the latent risks, and whether an `agree` would be earned."""
        evidence = yield from self._evidence(comparison, findings, adapter)
        diagnosed = yield from diagnose(evidence)
        unearned = yield from self._unearned(comparison, findings, adapter)
        return Verdict(diagnosed, risks(dataclasses.replace(evidence, findings=diagnosed)), unearned)

    def _unearned(
        self, comparison: Comparison, findings: Mapping[str, Finding], adapter: str | None
    ) -> Asking[Finding | None]:
        """The rule: a cell with an adapter agrees only if some check would have failed had the adapter been dropped."""
        side = comparison.right
        if status_of(side, findings).status != "agree":
            return None
        able = [check for check in findings if CHECKS[check].can_see_adapter]
        for rule in side.rules:
            if objection := rule.objection(side, judges_adapter=adapter is not None and bool(able)):
                return objection
        if adapter is None or not able:
            return None
        if cause := reference_drops(comparison):
            return dataclasses.replace(coded_finding("inconclusive", "reference_incomplete"), cause=cause)
        for check in able:
            would_fail = yield from self._would_fail(comparison, findings[check], check, adapter)
            if would_fail:
                return None
        return dataclasses.replace(coded_finding("inconclusive", "adapter_unseen"), cause=coded_cause("adapter_unseen"))

    def _would_fail(self, comparison: Comparison, finding: Finding, check: str, adapter: str) -> Asking[bool]:
        """Whether the check fails for the base model's answers, given only as much of them as the cell gave."""
        if finding.status != "agree":
            return False
        if "reference_effect" in finding.figures:
            # That check compares the adapter's effect itself, and fails where one side has none.
            return bool(finding.figures["reference_effect"] >= 2 * NO_EFFECT)
        base_records = yield from self._records_without_adapter(adapter, check)
        if not all(record.ok for record in base_records.values()):
            return False
        cell = comparison.right
        records = {name: _as_much_as(cell.records[name], base_records[name]) for name in CHECKS[check].records}
        dropped = dataclasses.replace(comparison, right=dataclasses.replace(cell, records=records), strict=False)
        return climb(dropped, [check])[check].status == "differs"

    def _records_without_adapter(self, adapter: str, check: str) -> Asking[dict[str, Record]]:
        """Returns a check's records from the reference, on that adapter's script but without the adapter."""
        if (adapter, check) not in self._without_adapter:
            replay = dataclasses.replace(
                self._reference.replays[adapter],
                adapter=None,
                calibrates=False,
                run=ReferenceRun(self._reference.dtype),
                records={},
            )
            yield from ask_for_records(replay, [check])
            self._without_adapter[adapter, check] = replay.records
        return self._without_adapter[adapter, check]

    def boundary_cause(
        self, comparison: Comparison, boundary: Boundary, labels: tuple[str, str]
    ) -> Asking[Diagnosis | None]:
        """Why the comparison's right side, which is the wrong one, differs from its left."""
        findings = between(comparison, self._spec.checks)
        if CHECKS[boundary.check].held_to_itself:
            findings |= climb(comparison, [boundary.check])
        if findings[boundary.check].status != "differs":
            return None
        evidence = yield from self._evidence(comparison, findings, boundary.adapter)
        return (yield from cause_of(dataclasses.replace(evidence, names=labels), boundary.check))

    def _evidence(
        self, comparison: Comparison, findings: Mapping[str, Finding], adapter: str | None
    ) -> Asking[Evidence]:
        """Returns what causes are drawn from, with the means to try altered adapters on the reference."""
        anchor = comparison.calibration.anchor
        if anchor is None or adapter is None:
            return Evidence(comparison, findings)

        def any_trial(changes: dict[str, Any]) -> Asking[Side | None]:
            return self._trial(anchor, adapter, changes, may_ask=True)

        def earlier_trial(changes: dict[str, Any]) -> Asking[Side | None]:
            return self._trial(anchor, adapter, changes, may_ask=False)

        if not self._overrides:
            return Evidence(comparison, findings, any_trial)
        # Which trials are wanted follows the measured tolerances alone, so that changing the spec's starts no engine.
        if "adapter" in findings:
            measured = comparison.with_measured_tolerances()
            lowest = climb(measured, [check for check in ("base", "adapter") if check in findings])
            yield from cause_of(Evidence(measured, lowest, any_trial), "adapter")
        return Evidence(comparison, findings, earlier_trial)

    def _trial(self, anchor: Side, adapter: str, changes: dict[str, Any], *, may_ask: bool) -> Asking[Side | None]:
        """Returns the anchor's scores with these keys of the adapter's config replaced, if they can be had."""
        key = adapter, anchor.dtype, json.dumps(changes)
        if may_ask and key not in self._trials:
            script = self._reference.replays[adapter].script
            title = "scores with " + ", ".join(f"{name}={value}" for name, value in changes.items())
            texts = {"adapter_scores": script.sequences[:TRIAL_CASES], VARIED["adapter_scores"]: script.varied}
            answers = {}
            for name, sequences in texts.items():
                if sequences:
                    request = ScoreRequest(text_prompts(sequences), adapter, changes=changes)
                    answers[name] = yield Question(title, request, run=ReferenceRun(anchor.dtype))
            self._trials[key] = answers
        records = self._trials.get(key)
        if not records or not all(record.ok for record in records.values()):
            return None
        return dataclasses.replace(anchor, records=records)

    def tolerances(self) -> dict[str, Any]:
        """For each dtype the defaults, under the spec's own; and the noise that was measured for each adapter."""
        found: dict[str, Any] = {}
        for dtype, default in DEFAULTS.items():
            measured = {
                adapter: {
                    "adapter": adapter,
                    "against": calibration.anchor.precision,
                    "mean_abs": rounded(noise.mean_abs),
                    "max_abs": rounded(noise.max_abs),
                }
                for (adapter, halves), calibration in self._calibrations.items()
                if calibration.anchor and (dtype in halves or calibration.anchor.precision == dtype == "float32")
                if (noise := calibration.noise(dtype, "adapter_scores" if adapter else "base_scores"))
            }
            stated = {name: getattr(default, name) for name in ("mean_abs", "max_abs", "slope")}
            found[dtype] = stated | self._overrides.get(dtype, {}) | {"noise": list(measured.values())}
        return found
