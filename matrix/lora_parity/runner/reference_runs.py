"""The reference once more, in other dtypes or with an altered adapter: the records that judging wants."""

from __future__ import annotations

import contextlib
import dataclasses
import json

from lora_parity.analysis.judge import Wanted
from lora_parity.analysis.script import Script
from lora_parity.core.checks import TRIAL_CASES, VARIED
from lora_parity.core.errors import RunFailure
from lora_parity.runner.devices import float32_fits
from lora_parity.runner.measurer import Measurer, RunOutcome, Scope
from lora_parity.runner.plan import Run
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
        return float32_fits(reference.variant.engine, reference.model.parameters, plan.runtime.machine, plan.device)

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
        """Scores with an altered adapter; none unless all could be had. The engine stays for the next trial."""
        script, changes = self._scripts[wanted.adapter], json.loads(str(wanted.changes))
        assert isinstance(script, Script)
        if self._recorder is None:
            self._recorder, _ = self._engine.enter_context(
                self._measurer.recording(self._run(wanted), purpose="trials")
            )
        inputs = {"adapter_scores": script.sequences[:TRIAL_CASES], VARIED["adapter_scores"]: script.varied}
        what = f"adapter {wanted.adapter} with " + ", ".join(f"{key}={value}" for key, value in changes.items())
        try:
            records = {
                name: self._recorder.measure(Request("score", ids, wanted.adapter, changes=changes), what).record
                for name, ids in inputs.items()
                if ids
            }
        except RunFailure:
            self.close()
            return {}
        self.executed |= self._recorder.asked
        return records if all(record.ok for record in records.values()) else {}
