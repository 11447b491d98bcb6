"""Judges two sides by tolerances that were measured on the reference, and finds the causes of faults.

That can take records which no run of the matrix has: the reference in another dtype, or with an altered adapter. A
method that lacks one returns a `Wanted` for it. The caller puts it into `supplied`, and asks again.
"""

import dataclasses
import functools
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ParamSpec, TypeVar, cast

from lora_parity.analysis.calibration import Calibration
from lora_parity.analysis.comparison import Comparison
from lora_parity.analysis.evidence import Evidence, reference_drops
from lora_parity.analysis.logprobs import DEFAULTS
from lora_parity.analysis.sides import Side
from lora_parity.analysis.statistics import rounded
from lora_parity.analysis.verdict import between, cause_of, climb, diagnose, risks, status_of
from lora_parity.core.checks import CHECKS, needs_weights
from lora_parity.results.model import NO_EFFECT, Boundary, Diagnosis, Finding, Risk
from lora_parity.results.wording import coded_cause, coded_finding
from lora_parity.spec.load import Spec
from lora_parity_harness.protocol import Record

P = ParamSpec("P")
T = TypeVar("T")


@dataclass(frozen=True)
class Wanted:
    """The reference's scores."""

    adapter: str | None
    dtype: str
    #: Whether an engine of its own must compute them, and whether with eager attention.
    new_start: bool = False
    eager: bool = False
    #: For a trial, the keys of the adapter's config to replace, as JSON.
    changes: str | None = None
    #: In place of scores: this check's records, on the adapter's script but without the adapter.
    without_adapter: str | None = None


@dataclass(frozen=True)
class Verdict:
    #: With their causes.
    findings: dict[str, Finding]
    risks: list[Risk]
    #: Why the findings can't show that the adapter is applied, although the spec asks for that.
    unearned: Finding | None


class _NotSupplied(Exception):
    """Leaves a computation that can't go on without what it names."""


def _or_wanted(method: Callable[P, T]) -> Callable[P, T | Wanted]:
    @functools.wraps(method)
    def attempt(*arguments: P.args, **keywords: P.kwargs) -> T | Wanted:
        try:
            return method(*arguments, **keywords)
        except _NotSupplied as lacking:
            return cast(Wanted, lacking.args[0])

    return attempt


def _as_much_as(given: Record, whole: Record) -> Record:
    """With only those keys in each item that the given record has there."""
    items = [
        {**own, **{key: item[key] for key in own.keys() & item.keys()}}
        for own, item in zip(given.items, whole.items, strict=False)
    ]
    return dataclasses.replace(given, items=items)


class Judge:
    """`dtypes` are the reference's own, and then float32 if it can be had in that too."""

    def __init__(self, spec: Spec, dtypes: Sequence[str]) -> None:
        self._spec = spec
        self._dtypes = dtypes
        self._overrides = {dtype: given.model_dump(exclude_none=True) for dtype, given in spec.file.tolerances.items()}
        self._calibrations: dict[tuple[str | None, frozenset[str]], Calibration] = {}
        #: What could not be measured is a side without records.
        self.supplied: dict[Wanted, Side] = {}

    def _get(self, wanted: Wanted) -> Side:
        if wanted not in self.supplied:
            raise _NotSupplied(wanted)
        return self.supplied[wanted]

    @_or_wanted
    def comparison(self, left: Side, right: Side, adapter: str | None, *, calibrate: bool = True) -> Comparison:
        spec, calibration = self._spec, Calibration(overrides=self._overrides)
        if calibrate and needs_weights(check for check in CHECKS if left.measured(check) or right.measured(check)):
            halves = frozenset(side.precision for side in (left, right) if side.loaded) & {"float16", "bfloat16"}
            if (adapter, halves) not in self._calibrations:
                self._calibrations[adapter, halves] = self._calibrate(adapter, sorted(halves))
            calibration = self._calibrations[adapter, halves]
        if count := left.most_cases or right.most_cases:
            left, right = (left.first(count),) * 2 if left is right else (left.first(count), right.first(count))
        cases = [case.id for case in spec.cases[:count]]
        return Comparison(left, right, cases, calibration, spec.task, spec.file.stress.strict)

    def _calibrate(self, adapter: str | None, halves: Sequence[str]) -> Calibration:
        own = self._get(Wanted(adapter, self._dtypes[0]))
        exact = self._get(Wanted(adapter, "float32")) if own.precision != "float32" and self._dtypes[1:] else None
        if exact and not (exact.records and exact.has(*exact.records)):
            exact = None

        def rerun(dtype: str) -> Side:
            if dtype != own.precision:
                return self._get(Wanted(adapter, dtype))
            # Against float32, the reference itself shows the noise of its dtype, also where that is `auto`.
            eager = own.engine.training_library and own.loaded.get("attention") != "eager"
            return own if exact else self._get(Wanted(adapter, self._dtypes[0], new_start=True, eager=eager))

        return Calibration(exact or own, {dtype: rerun(dtype) for dtype in halves}, self._overrides)

    @_or_wanted
    def verdict(self, comparison: Comparison, findings: Mapping[str, Finding], adapter: str | None) -> Verdict:
        evidence = self._evidence(comparison, findings, adapter)
        diagnosed = diagnose(evidence)
        return Verdict(
            diagnosed,
            risks(dataclasses.replace(evidence, findings=diagnosed)),
            self._unearned(comparison, findings, adapter),
        )

    def _unearned(self, comparison: Comparison, findings: Mapping[str, Finding], adapter: str | None) -> Finding | None:
        """The rule: a cell with an adapter agrees only if some check would have failed had the adapter been dropped."""
        able = [check for check in findings if CHECKS[check].can_see_adapter]
        side, with_adapter = comparison.right, adapter is not None and bool(able)
        if status_of(side, findings)[0] != "agree":
            return None
        needs_kernel = side.interpreted and not side.merged and (with_adapter or side.asked_for_kernels)
        if needs_kernel and "lora" not in " ".join(side.kernels()):
            return coded_finding("inconclusive", "no_lora_kernel")
        if adapter is None or not able:
            return None
        if cause := reference_drops(comparison):
            return dataclasses.replace(coded_finding("inconclusive", "reference_incomplete"), cause=cause)
        if any(self._would_fail(comparison, findings[check], check, adapter) for check in able):
            return None
        return dataclasses.replace(coded_finding("inconclusive", "adapter_unseen"), cause=coded_cause("adapter_unseen"))

    def _would_fail(self, comparison: Comparison, finding: Finding, check: str, adapter: str) -> bool:
        """Whether the check fails for the base model's answers, given only as much of them as the cell gave."""
        if finding.status != "agree":
            return False
        if "reference_effect" in finding.figures:
            # That check compares the adapter's effect itself, and fails where one side has none.
            return bool(finding.figures["reference_effect"] >= 2 * NO_EFFECT)
        cell, base = comparison.right, self._get(Wanted(adapter, self._dtypes[0], without_adapter=check))
        if not base.measured(check):
            return False
        records = {name: _as_much_as(cell.records[name], base.records[name]) for name in CHECKS[check].records}
        dropped = dataclasses.replace(comparison, right=dataclasses.replace(cell, records=records), strict=False)
        return climb(dropped, [check])[check].status == "differs"

    @_or_wanted
    def boundary_cause(self, comparison: Comparison, boundary: Boundary, labels: tuple[str, str]) -> Diagnosis | None:
        """Why the comparison's right side, which is the wrong one, differs from its left."""
        findings = between(comparison, self._spec.checks)
        if CHECKS[boundary.check].held_to_itself:
            findings |= climb(comparison, [boundary.check])
        if findings[boundary.check].status != "differs":
            return None
        evidence = self._evidence(comparison, findings, boundary.adapter)
        return cause_of(dataclasses.replace(evidence, names=labels), boundary.check)

    def _evidence(self, comparison: Comparison, findings: Mapping[str, Finding], adapter: str | None) -> Evidence:
        anchor = comparison.calibration.anchor

        def trial(get: Callable[[Wanted], Side | None], changes: dict[str, Any]) -> Side | None:
            found = get(Wanted(adapter, anchor.dtype, changes=json.dumps(changes))) if anchor and adapter else None
            return dataclasses.replace(anchor, records=found.records) if anchor and found and found.records else None

        wanting = functools.partial(trial, self._get)
        if not self._overrides:
            return Evidence(comparison, findings, wanting)
        # Which trials are wanted follows the measured tolerances alone, so that changing the spec's starts no engine.
        measured = dataclasses.replace(
            comparison, calibration=dataclasses.replace(comparison.calibration, overrides={})
        )
        if "adapter" in findings:
            lowest = climb(measured, [check for check in ("base", "adapter") if check in findings])
            cause_of(Evidence(measured, lowest, wanting), "adapter")
        return Evidence(comparison, findings, functools.partial(trial, self.supplied.get))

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
