"""Gets the records that judging still wants: the reference once more, in other dtypes or with an altered adapter."""

import contextlib
import dataclasses
import functools
import json
from collections.abc import Callable
from typing import TypeVar

from lora_parity.analysis.comparison import Comparison
from lora_parity.analysis.judge import Judge, Wanted
from lora_parity.analysis.script import Script
from lora_parity.analysis.sides import Side
from lora_parity.core.checks import TRIAL_CASES, VARIED
from lora_parity.core.errors import RunFailure
from lora_parity.runner.devices import float32_fits
from lora_parity.runner.measurer import CellRecorder, Measurer, RunOutcome, Scope
from lora_parity.runner.plan import Run
from lora_parity.runner.store import Recorder
from lora_parity.spec.variants import Variant
from lora_parity.workflows.inspecting import side_of
from lora_parity_harness.protocol import Record, Request


class ReferenceRuns:
    """Close it to end the engine that answers trials."""

    def __init__(self, measurer: Measurer) -> None:
        self._measurer = measurer
        self._plan = measurer.plan
        self._scripts = measurer.scripts
        self._outcomes: dict[tuple[str, bool], RunOutcome] = {}
        self._engine = contextlib.ExitStack()
        #: The one whose engine is kept, with its dtype and whether its attention is eager.
        self._open: tuple[tuple[str, bool], Recorder] | None = None
        self._executed = False

    @property
    def executed(self) -> bool:
        """Whether any engine had to be started."""
        return self._executed or bool(self._open and self._open[1].asked)

    def close(self) -> None:
        self._executed, self._open = self.executed, None
        self._engine.close()

    def recorder(self, wanted: Wanted) -> Recorder:
        """Its engine stays for more, until another is wanted."""
        if self._open is None or self._open[0] != (wanted.dtype, wanted.eager):
            self.close()
            recorder, _ = self._engine.enter_context(self._measurer.recording(self._run(wanted), purpose="trials"))
            self._open = (wanted.dtype, wanted.eager), recorder
        return self._open[1]

    def has_float32(self) -> bool:
        plan, reference = self._plan, self._plan.runs[0]
        fits = float32_fits(
            reference.variant.engine, reference.model.parameters, plan.runtime.machine, reference.device
        )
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
            self._executed |= self._outcomes[key].executed
        return self._outcomes[key]

    def _run(self, wanted: Wanted) -> Run:
        reference = self._plan.runs[0]
        variant = reference.variant
        if wanted.eager:
            variant = Variant(variant.side, variant.engine, variant.axes | {"settings.attention": "eager"})
        label = f"the reference in {wanted.dtype}{' with eager attention' if wanted.eager else ''}"
        return dataclasses.replace(reference, variant=variant, dtype=wanted.dtype, label=label, rerun=True)

    def trial(self, wanted: Wanted) -> dict[str, Record]:
        """With an altered adapter, or without it. There are none unless all could be had."""
        script, changes = self._scripts[wanted.adapter], json.loads(wanted.changes or "{}")
        assert isinstance(script, Script)
        recorder = self.recorder(wanted)
        inputs = {"adapter_scores": script.sequences[:TRIAL_CASES], VARIED["adapter_scores"]: script.varied}
        what = f"adapter {wanted.adapter} with " + ", ".join(f"{key}={value}" for key, value in changes.items())
        try:
            if wanted.without_adapter:
                cell = CellRecorder(self._plan, dataclasses.replace(self._run(wanted), rerun=False), recorder, None)
                cell.replay(script, [wanted.without_adapter])
                records = {name: found.record for name, found in cell.records.items()}
            else:
                requests = {
                    name: Request("score", ids, wanted.adapter, changes=changes) for name, ids in inputs.items() if ids
                }
                records = {name: recorder.measure(request, what).record for name, request in requests.items()}
        except RunFailure:
            self.close()
            return {}
        return records if all(record.ok for record in records.values()) else {}


T = TypeVar("T")


class Judging:
    """A `Judge`, with the runs that supply it. The reference must have run first. Close it to end their engine."""

    def __init__(self, measurer: Measurer) -> None:
        self.measurer = measurer
        self.plan = measurer.plan
        self.scripts = measurer.scripts
        self.reference_runs = ReferenceRuns(measurer)

    @functools.cached_property
    def judge(self) -> Judge:
        return Judge(self.plan.spec, [self.plan.runs[0].dtype, *["float32"] * self.reference_runs.has_float32()])

    def close(self) -> None:
        self.reference_runs.close()

    def side(self, outcome: RunOutcome, adapter: str | None) -> Side:
        return side_of(self.plan, outcome, adapter)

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
