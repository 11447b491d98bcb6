"""Judges two sides by tolerances that were measured on the reference, and finds the causes of faults.

That can take records which no run of the matrix has: the reference in another dtype, or with an altered adapter. The
methods that may need one ask for it, as `records.questions` describes.
"""

import dataclasses
import functools
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypedDict, get_args

from lora_parity.analysis.causes.evidence import Evidence, reference_drops
from lora_parity.analysis.checks import ask_for_records
from lora_parity.analysis.records.questions import Asking, Question, ReferenceRun
from lora_parity.analysis.records.replay import Replay
from lora_parity.analysis.records.sides import Side
from lora_parity.analysis.scores.calibration import Calibration
from lora_parity.analysis.scores.comparison import Comparison
from lora_parity.analysis.scores.logprobs import DEFAULTS
from lora_parity.analysis.statistics import rounded
from lora_parity.analysis.verdicts.diagnosis import cause_of, diagnose
from lora_parity.analysis.verdicts.file_faults import fault_of_both_sides, with_causes_in_files
from lora_parity.analysis.verdicts.ladder import between, climb
from lora_parity.analysis.verdicts.risks import risks
from lora_parity.analysis.verdicts.status import status_of
from lora_parity.analysis.verdicts.tower import unseen_tower
from lora_parity.core.checks import CHECKS, TRIAL_CASES, VARIED, needs_weights
from lora_parity.core.engines import Engine
from lora_parity.results.findings import NO_EFFECT, Diagnosis, Finding, Risk
from lora_parity.results.model import Boundary
from lora_parity.results.wording import coded_cause, coded_finding
from lora_parity.spec.load import Spec
from lora_parity_harness.protocol import BatchWay, Item, Record, bits_in
from lora_parity_harness.requests import ScoreRequest

HALF_DTYPES = ("float16", "bfloat16")

_ItemKey = Literal[
    "ids",
    "text",
    "spell",
    "file_ids",
    "from_text",
    "logprobs",
    "unscored",
    "top",
    "next",
    "counts",
    "points",
    BatchWay,
    "neighbours",
    "swap",
]
#: Every key that an `Item` can have. mypy lets a key be removed from one only if it knows the key by name.
ITEM_KEYS: tuple[_ItemKey, ...] = get_args(_ItemKey)


@dataclass(frozen=True)
class Verdict:
    """Holds what judging says about one cell."""

    #: Each check's finding, with its cause.
    findings: dict[str, Finding]
    risks: list[Risk]
    #: Why the findings can't show that the adapter is applied, although the spec asks for that.
    unearned: Finding | None


@dataclass(frozen=True)
class Reference:
    """Says what judging can ask of the reference."""

    engine: Engine
    dtype: str
    #: Whether it can be run in float32 too.
    has_float32: bool
    #: How it went through the script, for each adapter that it could write one for.
    replays: Mapping[str | None, Replay]
    #: Those of its adapters that have an update for lm_head.
    adapters_on_head: Sequence[str] = ()


class MeasuredNoise(TypedDict):
    """Says how far the reference's scores with one adapter moved through rounding alone."""

    adapter: str | None
    #: The dtype of the scores that they were held against.
    against: str
    mean_abs: float
    max_abs: float


class Judge:
    """Judges the cells of one job. It asks for no record twice."""

    def __init__(self, spec: Spec, reference: Reference) -> None:
        self._spec = spec
        self._reference = reference
        #: The tolerances that the spec sets, by dtype.
        self._overrides = {dtype: given.model_dump(exclude_none=True) for dtype, given in spec.file.tolerances.items()}
        #: By the adapter, and the half-precision dtypes and quantisations among the two sides.
        self._calibrations: dict[tuple[str | None, frozenset[str]], Calibration] = {}
        #: By the run and the adapter.
        self._reruns: dict[tuple[ReferenceRun, str | None], Side] = {}
        #: By the adapter, the dtype, and the JSON of the changes to the adapter's config.
        self._trials: dict[tuple[str, str, str], dict[str, Record]] = {}
        #: By the adapter whose script was replayed, and the check.
        self._without_adapter: dict[tuple[str, str], dict[str, Record]] = {}

    def comparison(self, left: Side, right: Side, adapter: str | None) -> Asking[Comparison]:
        """Returns the two sides, cut to the cases that both took, with the tolerances that hold between them."""
        calibration = yield from self._calibration(left, right, adapter)
        count = left.most_cases or right.most_cases
        if count and left is right:
            # The reference is recognised by being the same object on both sides.
            left = right = left.first(count)
        elif count:
            left = left.first(count)
            right = right.first(count)
        cases = [case.id for case in self._spec.cases[:count]]
        return Comparison(left, right, cases, calibration, self._spec.task, self._spec.file.stress.strict)

    def _calibration(self, left: Side, right: Side, adapter: str | None) -> Asking[Calibration]:
        """Returns what the two sides' tolerances rest on: the reference's noise, if it matters and can be had."""
        # A running server can't be had in another dtype, or with an altered adapter.
        can_calibrate = adapter in self._reference.replays and not self._reference.engine.remote
        measured_checks = [check for check in CHECKS if left.measured(check) or right.measured(check)]
        if not can_calibrate or not needs_weights(measured_checks):
            return Calibration(overrides=self._overrides)
        precisions = frozenset(side.precision for side in (left, right) if side.loaded)
        half_dtypes = frozenset(name for name in precisions if name in HALF_DTYPES or bits_in(name))
        if (adapter, half_dtypes) not in self._calibrations:
            self._calibrations[adapter, half_dtypes] = yield from self._calibrate(adapter, sorted(half_dtypes))
        return self._calibrations[adapter, half_dtypes]

    def _calibrate(self, adapter: str | None, half_dtypes: Sequence[str]) -> Asking[Calibration]:
        """Returns the reference's most exact scores, with scores that show its noise in each of these dtypes."""
        reference = self._reference
        as_run = yield from self._rerun(ReferenceRun(reference.dtype), adapter)
        exact = None
        if as_run.precision != "float32" and reference.has_float32:
            in_float32 = yield from self._rerun(ReferenceRun("float32"), adapter)
            if in_float32.records and in_float32.has(*in_float32.records):
                exact = in_float32

        reruns = {}
        for dtype in half_dtypes:
            if bits := bits_in(dtype):
                if reference.engine.training_library:
                    reruns[dtype] = yield from self._rerun(ReferenceRun((exact or as_run).dtype, bits=bits), adapter)
            elif dtype != as_run.precision:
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
                checks = ["base"] if name is None else ["base", "adapter"]
                yield from ask_for_records(replay, checks)
                self._reruns[run, name] = Side(replay.records, run.dtype, replay.generation, self._reference.engine)
        return self._reruns[run, adapter]

    def verdict(self, comparison: Comparison, findings: Mapping[str, Finding], adapter: str | None) -> Asking[Verdict]:
        """Returns the findings with their causes, the latent risks, and whether an `agree` would be earned."""
        evidence = yield from self._evidence(comparison, findings, adapter)
        diagnosed = yield from diagnose(evidence)
        diagnosed = with_causes_in_files(comparison.right, diagnosed)
        unearned = yield from self._unearned(comparison, findings, adapter)
        latent_risks = risks(dataclasses.replace(evidence, findings=diagnosed), unearned)
        return Verdict(diagnosed, latent_risks, unearned)

    def _unearned(
        self, comparison: Comparison, findings: Mapping[str, Finding], adapter: str | None
    ) -> Asking[Finding | None]:
        """Returns why a cell whose checks all agree has still not earned `agree`, or None.

        A cell with an adapter earns it only if some check would have failed had the adapter been dropped.
        """
        cell = comparison.right
        if status_of(cell, findings).status != "agree":
            return None
        adapter_checks = [check for check in findings if CHECKS[check].can_see_adapter]
        judges_adapter = adapter is not None and bool(adapter_checks)
        for rule in cell.rules:
            if objection := rule.objection(cell, judges_adapter=judges_adapter):
                return objection
        if adapter is None or not adapter_checks:
            return None
        if shared_fault := fault_of_both_sides(comparison.left):
            return shared_fault
        if cause := reference_drops(comparison):
            return dataclasses.replace(coded_finding("inconclusive", "reference_incomplete"), cause=cause)
        if comparison.left.image_modules:
            evidence = yield from self._evidence(comparison, findings, adapter)
            if unseen := (yield from unseen_tower(evidence)):
                return unseen
        for check in adapter_checks:
            would_fail = yield from self._would_fail(comparison, findings[check], check, adapter)
            if would_fail:
                return None
        return dataclasses.replace(coded_finding("inconclusive", "adapter_unseen"), cause=coded_cause("adapter_unseen"))

    def _would_fail(self, comparison: Comparison, finding: Finding, check: str, adapter: str) -> Asking[bool]:
        """Returns whether the check fails for the base model's answers, given only as much of them as the cell gave."""
        if finding.status != "agree":
            return False
        if "reference_effect" in finding.figures:
            # That check compares the adapter's effect itself, and fails where one side has none.
            return bool(finding.figures["reference_effect"] >= 2 * NO_EFFECT)
        base_records = yield from self._records_without_adapter(adapter, check)
        if not all(record.ok for record in base_records.values()):
            return False
        cell = comparison.right
        records = {name: _with_answers_of(cell.records[name], base_records[name]) for name in CHECKS[check].records}
        cell_without_adapter = dataclasses.replace(cell, records=records)
        dropped = dataclasses.replace(comparison, right=cell_without_adapter, strict=False)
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
        """Returns why the comparison's right side, which is the wrong one, differs from its left."""
        findings = between(comparison, self._spec.checks)
        if CHECKS[boundary.check].held_to_itself:
            findings |= climb(comparison, [boundary.check])
        if findings[boundary.check].status != "differs":
            return None
        evidence = yield from self._evidence(comparison, findings, boundary.adapter)
        labelled = dataclasses.replace(evidence, names=labels)
        return (yield from cause_of(labelled, boundary.check))

    def _evidence(
        self, comparison: Comparison, findings: Mapping[str, Finding], adapter: str | None
    ) -> Asking[Evidence]:
        """Returns what causes are drawn from, with the means to try altered adapters on the reference."""
        anchor = comparison.calibration.anchor
        if anchor is None or adapter is None:
            return Evidence(comparison, findings)
        any_trial = functools.partial(self._trial, anchor, adapter, may_ask=True)
        on_head = self._reference.adapters_on_head
        if not self._overrides:
            return Evidence(comparison, findings, any_trial, adapters_on_head=on_head)

        # Which trials are wanted follows the measured tolerances alone, so that changing the spec's starts no engine.
        if "adapter" in findings:
            measured = comparison.with_measured_tolerances()
            score_checks = [check for check in ("base", "adapter") if check in findings]
            yield from cause_of(Evidence(measured, climb(measured, score_checks), any_trial), "adapter")
        earlier_trial = functools.partial(self._trial, anchor, adapter, may_ask=False)
        return Evidence(comparison, findings, earlier_trial, adapters_on_head=on_head)

    def _trial(self, anchor: Side, adapter: str, changes: dict[str, Any], *, may_ask: bool) -> Asking[Side | None]:
        """Returns the anchor's scores with these keys of the adapter's config replaced, if they can be had."""
        key = adapter, anchor.dtype, json.dumps(changes)
        if may_ask and key not in self._trials:
            self._trials[key] = yield from self._trial_records(ReferenceRun(anchor.dtype), adapter, changes)
        records = self._trials.get(key)
        if not records or not all(record.ok for record in records.values()):
            return None
        return dataclasses.replace(anchor, records=records)

    def _trial_records(self, run: ReferenceRun, adapter: str, changes: dict[str, Any]) -> Asking[dict[str, Record]]:
        """Asks that run to score the first cases and the varied texts with the altered adapter."""
        script = self._reference.replays[adapter].script
        title = "scores with " + ", ".join(f"{name}={value}" for name, value in changes.items())
        texts = {"adapter_scores": script.sequences[:TRIAL_CASES], VARIED["adapter_scores"]: script.varied}
        records = {}
        for name, sequences in texts.items():
            if sequences:
                request = ScoreRequest(script.chats.prompts(sequences), adapter, changes=changes)
                records[name] = yield Question(title, request, run=run)
        return records

    def tolerances(self) -> dict[str, Any]:
        """Returns, for each dtype, the default tolerances or the spec's, and the noise measured for each adapter."""
        by_dtype = {}
        for dtype, default in DEFAULTS.items():
            by_dtype[dtype] = {
                "mean_abs": default.mean_abs,
                "max_abs": default.max_abs,
                "slope": default.slope,
                **self._overrides.get(dtype, {}),
                "noise": self._measured_noise(dtype),
            }
        return by_dtype

    def _measured_noise(self, dtype: str) -> list[MeasuredNoise]:
        """Returns the noise in this dtype for each adapter that it was measured for."""
        by_adapter = {}
        for (adapter, half_dtypes), calibration in self._calibrations.items():
            anchor = calibration.anchor
            if anchor is None:
                continue
            was_measured = dtype in half_dtypes or anchor.precision == dtype == "float32"
            if not was_measured:
                continue
            noise = calibration.noise(dtype, "adapter_scores" if adapter else "base_scores")
            if noise:
                by_adapter[adapter] = MeasuredNoise(
                    adapter=adapter,
                    against=anchor.precision,
                    mean_abs=rounded(noise.mean_abs),
                    max_abs=rounded(noise.max_abs),
                )
        return list(by_adapter.values())


def _with_answers_of(record: Record, other: Record) -> Record:
    """Returns the record as if its engine had given the other's answers, but told no more about each than it did."""
    items = [_with_values_of(item, other_item) for item, other_item in zip(record.items, other.items, strict=False)]
    return dataclasses.replace(record, items=items)


def _with_values_of(item: Item, other: Item) -> Item:
    """Returns an item with the same keys, and with the other's values for those that the other has too."""
    replaced = item | other
    for key in ITEM_KEYS:
        if key in other and key not in item:
            del replaced[key]
    return replaced
