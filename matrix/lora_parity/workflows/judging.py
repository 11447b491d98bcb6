"""Gets the records that judging still wants: the reference once more, in other dtypes or with an altered adapter."""

import contextlib
import dataclasses
import functools
import itertools
import json
from collections.abc import Callable
from typing import Any, TypeVar

from lora_parity import __version__
from lora_parity.analysis.comparison import Comparison
from lora_parity.analysis.judge import Judge, Wanted
from lora_parity.analysis.script import Script
from lora_parity.analysis.sides import Side
from lora_parity.core.cache import digest
from lora_parity.core.checks import TRIAL_CASES, VARIED
from lora_parity.core.errors import RunFailure
from lora_parity.core.events import Listener
from lora_parity.models.inspection import INSPECTION_VERSION, inspect
from lora_parity.results.model import Diagnosis
from lora_parity.runner.devices import float32_fits
from lora_parity.runner.interpreter import asks_for_interpreter
from lora_parity.runner.measurer import CellRecorder, Measurer, RunOutcome, Scope
from lora_parity.runner.plan import Plan, Run
from lora_parity.runner.store import Recorder
from lora_parity.spec.variants import Variant
from lora_parity_harness.protocol import Record, Request


class ReferenceRuns:
    """Close it to end the engine that answers trials."""

    def __init__(self, measurer: Measurer) -> None:
        self._measurer = measurer
        self._plan = measurer.plan
        self._scripts = measurer.scripts
        self._outcomes: dict[tuple[str, bool], RunOutcome] = {}
        self._engine = contextlib.ExitStack()
        self._recorder: Recorder | None = None
        #: Whether any engine had to be started.
        self.executed = False

    def close(self) -> None:
        self._recorder = None
        self._engine.close()

    def has_float32(self) -> bool:
        plan, reference = self._plan, self._plan.runs[0]
        fits = float32_fits(reference.variant.engine, reference.model.parameters, plan.runtime.machine, plan.device)
        return fits and all("float32" in rule.dtypes for rule in reference.rules if rule.dtypes)

    def scores(self, wanted: Wanted) -> RunOutcome:
        """One engine start scores every adapter, since the others will be wanted too."""
        key = wanted.dtype, wanted.new_start
        if key not in self._outcomes:
            # Two engines might not fit side by side.
            self.close()
            adapters = tuple(name for name, script in self._scripts.items() if isinstance(script, Script))
            scope = Scope(adapters, ("base",) if adapters == (None,) else ("base", "adapter"))
            self._outcomes[key] = self._measurer.carry_out(self._run(wanted), scope, repeat=int(wanted.new_start))
            self.executed |= self._outcomes[key].executed
        return self._outcomes[key]

    def _run(self, wanted: Wanted) -> Run:
        reference = self._plan.runs[0]
        variant = reference.variant
        if wanted.eager:
            variant = Variant(variant.side, variant.engine, variant.axes | {"settings.attention": "eager"})
        label = f"the reference in {wanted.dtype}{' with eager attention' if wanted.eager else ''}"
        return dataclasses.replace(reference, variant=variant, dtype=wanted.dtype, label=label, rerun=True)

    def trial(self, wanted: Wanted) -> dict[str, Record]:
        """With an altered adapter, or without it. There are none unless all could be had. The engine stays for more."""
        script, changes = self._scripts[wanted.adapter], json.loads(wanted.changes or "{}")
        assert isinstance(script, Script)
        if self._recorder is None:
            self._recorder, _ = self._engine.enter_context(
                self._measurer.recording(self._run(wanted), purpose="trials")
            )
        inputs = {"adapter_scores": script.sequences[:TRIAL_CASES], VARIED["adapter_scores"]: script.varied}
        what = f"adapter {wanted.adapter} with " + ", ".join(f"{key}={value}" for key, value in changes.items())
        try:
            if wanted.without_adapter:
                cell = CellRecorder(
                    self._plan, dataclasses.replace(self._run(wanted), rerun=False), self._recorder, None
                )
                cell.replay(script, [wanted.without_adapter])
                records = {name: found.record for name, found in cell.records.items()}
            else:
                requests = {
                    name: Request("score", ids, wanted.adapter, changes=changes) for name, ids in inputs.items() if ids
                }
                records = {name: self._recorder.measure(request, what).record for name, request in requests.items()}
        except RunFailure:
            self.close()
            return {}
        self.executed |= self._recorder.asked
        return records if all(record.ok for record in records.values()) else {}


T = TypeVar("T")


def _inspection(plan: Plan, run: Run, adapter: str | None, *, fetch: bool) -> dict[str, Any]:
    """What `inspect` finds in the adapter, if the run loads it. Without `fetch`, from local files alone."""
    if adapter is None or run.failure or not run.weights or not (fetch or run.adapters[adapter].local):
        return {"config": {}, "modules": [], "problems": [], "notes": []}
    source, model = run.adapters[adapter], run.model
    model_id, whole = model.name if model.revision else None, fetch or model.local
    key = digest(__version__, INSPECTION_VERSION, source.digest, model.digest, model_id, whole)
    found = plan.cache.remember(
        "inspections", key, lambda: inspect(source.folder(), model.folder() if whole else None, model_id)
    )
    return {**found, "problems": list(map(Diagnosis.from_json, found["problems"]))}


def warn_of_problems(plan: Plan, listener: Listener, *, fetch: bool = True) -> None:
    """Before any run, so that the user can stop. The runs go ahead, since what the engines make of it is a finding."""
    lines = []
    for run, adapter in itertools.product(plan.runs, plan.adapters):
        found = _inspection(plan, run, adapter, fetch=fetch)
        lines += [f"Adapter {adapter}: {problem.text}. Try this: {problem.advice}." for problem in found["problems"]]
        lines += [f"Adapter {adapter}: {note}." for note in found["notes"]]
    for line in dict.fromkeys(lines):
        listener.note(line)


class Judging:
    """A `Judge`, with the runs that supply it. The reference must have run first. Close it to end their engine."""

    def __init__(self, measurer: Measurer) -> None:
        self.plan = measurer.plan
        self.scripts = measurer.scripts
        self.reference_runs = ReferenceRuns(measurer)

    @functools.cached_property
    def judge(self) -> Judge:
        return Judge(self.plan.spec, [self.plan.runs[0].dtype, *["float32"] * self.reference_runs.has_float32()])

    def close(self) -> None:
        self.reference_runs.close()

    def side(self, outcome: RunOutcome, adapter: str | None) -> Side:
        run = outcome.run
        records = {name: measured.record for name, measured in outcome.cells.get(adapter, {}).items()}
        sources = {"model": run.model.digest, **({"adapter": run.adapters[adapter].digest} if adapter else {})}
        found = _inspection(self.plan, run, adapter, fetch=True)
        files = found["config"], found["problems"], found["modules"]
        return Side(
            records,
            run.dtype,
            run.generation,
            run.variant.kind,
            sources,
            *files,
            run.most_cases,
            asks_for_interpreter(run.variant),
        )

    def settled(self, ask: Callable[[], T | Wanted]) -> T:
        """Asks one of the judge's questions until it wants no more records."""
        while isinstance(answer := ask(), Wanted):
            if answer.changes or answer.without_adapter:
                side = Side(self.reference_runs.trial(answer), answer.dtype, {})
            else:
                side = self.side(self.reference_runs.scores(answer), answer.adapter)
            self.judge.supplied[answer] = side
        return answer

    def comparison(self, left: Side, right: Side, adapter: str | None) -> Comparison:
        # A running server can't be had in another dtype, or with an altered adapter.
        calibrate = not self.plan.runs[0].url and isinstance(self.scripts.get(adapter), Script)
        return self.settled(lambda: self.judge.comparison(left, right, adapter, calibrate=calibrate))
