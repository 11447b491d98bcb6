"""Sets two sides up for the checks, with tolerances measured on the reference, and finds the causes of faults."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterable, Mapping
from typing import Any

from lora_parity.checks.calibration import Calibration
from lora_parity.checks.comparison import Comparison
from lora_parity.checks.matching import Marking
from lora_parity.checks.sides import Side
from lora_parity.checks.statistics import rounded
from lora_parity.checks.tolerances import DEFAULTS
from lora_parity.checks.verdict import climb
from lora_parity.diagnosis.causes import cause_of
from lora_parity.diagnosis.evidence import NAMES, Evidence
from lora_parity.execution.measurer import Measurer
from lora_parity.execution.outcomes import Outcome
from lora_parity.execution.script import Script
from lora_parity.execution.twins import Twins
from lora_parity.jobs.adapters import look_at
from lora_parity.ladder import NOISY
from lora_parity.results.values import Finding


class Judge:
    """The reference must have run before it is asked anything. Close it to end the engine that it may start."""

    def __init__(self, measurer: Measurer) -> None:
        self.plan = measurer.plan
        self.scripts = measurer.scripts
        self.twins = Twins(measurer)
        spec = self.plan.spec
        self._overrides = {dtype: given.model_dump(exclude_none=True) for dtype, given in spec.file.tolerances.items()}
        task = spec.task
        self._marking = Marking(task.match, task.pattern, [(c.id, c.expected) for c in task.cases]) if task else None
        self._calibrations: dict[tuple[str | None, frozenset[str]], Calibration] = {}

    def close(self) -> None:
        self.twins.close()

    def side(self, outcome: Outcome, adapter: str | None) -> Side:
        run = outcome.run
        records = {name: measured.record for name, measured in outcome.cells.get(adapter, {}).items()}
        sources = {"model": run.model.digest, **({"adapter": run.adapters[adapter].digest} if adapter else {})}
        config, problems = look_at(self.plan, run, adapter)
        return Side(records, run.dtype, run.generation, run.variant.engine, sources, config, problems)

    def comparison(self, left: Side, right: Side, adapter: str | None) -> Comparison:
        spec = self.plan.spec
        calibration = Calibration(overrides=self._overrides)
        noisy = any(left.measured(check) or right.measured(check) for check in NOISY)
        # A running server can't be had in another dtype, or with an altered adapter.
        if noisy and not self.plan.runs[0].url and isinstance(self.scripts.get(adapter), Script):
            halves = frozenset(side.precision for side in (left, right) if side.loaded) & {"float16", "bfloat16"}
            if (adapter, halves) not in self._calibrations:
                self._calibrations[adapter, halves] = self._calibrate(adapter, halves)
            calibration = self._calibrations[adapter, halves]
        cases = [case.id for case in spec.cases]
        return Comparison(left, right, cases, calibration, self._marking, spec.file.stress.strict)

    def _calibrate(self, adapter: str | None, halves: Iterable[str]) -> Calibration:
        own = self.plan.runs[0].dtype
        anchor = self.side(self.twins.scores(own), adapter)
        if anchor.precision != "float32" and self.twins.has_float32():
            exact = self.side(self.twins.scores("float32"), adapter)
            if exact.records and all(record.ok for record in exact.records.values()):
                # The reference is itself the twin for its dtype, also where that is `auto`.
                twins = {
                    d: anchor if d == anchor.precision else self.side(self.twins.scores(d), adapter) for d in halves
                }
                return Calibration(exact, twins, self._overrides)
        twins = {}
        for dtype in sorted(halves):
            if dtype == anchor.precision:
                eager = anchor.engine == "hf" and anchor.loaded.get("attention") != "eager"
                twins[dtype] = self.side(self.twins.scores(own, other_attention=eager), adapter)
            else:
                twins[dtype] = self.side(self.twins.scores(dtype), adapter)
        return Calibration(anchor, twins, self._overrides)

    def evidence(
        self,
        comparison: Comparison,
        findings: Mapping[str, Finding],
        adapter: str | None,
        names: tuple[str, str] = NAMES,
    ) -> Evidence:
        trial = functools.partial(self._trial, comparison.calibration, adapter)
        if not self._overrides:
            return Evidence(comparison, findings, trial, names)
        # Which trials are run follows the measured tolerances alone, so that changing the spec's starts no engine.
        measured = dataclasses.replace(
            comparison, calibration=dataclasses.replace(comparison.calibration, overrides={})
        )
        if "adapter" in findings:
            cause_of(Evidence(measured, climb(measured, findings.keys() & {"base", "adapter"}), trial), "adapter")
        return Evidence(comparison, findings, functools.partial(trial, dry=True), names)

    def _trial(
        self, calibration: Calibration, adapter: str | None, changes: dict[str, Any], *, dry: bool = False
    ) -> Side | None:
        anchor = calibration.anchor
        records = self.twins.trial(anchor.dtype, adapter, changes, dry=dry) if anchor and adapter else None
        return dataclasses.replace(anchor, records=records) if anchor and records else None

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
