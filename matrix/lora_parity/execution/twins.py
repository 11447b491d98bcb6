"""The reference once more, in other dtypes or with an altered adapter: what noise and causes are measured by."""

from __future__ import annotations

import contextlib
import dataclasses
from typing import Any

from lora_parity.devices import float32_fits
from lora_parity.errors import RunFailure
from lora_parity.execution.measurer import Measurer
from lora_parity.execution.outcomes import Outcome, Scope
from lora_parity.execution.recorder import Recorder
from lora_parity.execution.script import Script
from lora_parity.ladder import TRIAL_CASES, VARIED
from lora_parity.plan import Run
from lora_parity.spec.variants import Variant
from lora_parity_harness.protocol import Record, Request


class Twins:
    """Close it to end the engine that answers trials."""

    def __init__(self, measurer: Measurer) -> None:
        self._measurer = measurer
        self._plan = measurer.plan
        self._scripts = measurer.scripts
        self._outcomes: dict[tuple[str, bool], Outcome] = {}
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

    def scores(self, dtype: str, *, other_attention: bool | None = None) -> Outcome:
        """With `other_attention` given, an engine of its own computes them; if it is true, with eager attention."""
        key = dtype, other_attention is not None
        if key not in self._outcomes:
            # Two engines might not fit side by side.
            self.close()
            adapters = tuple(name for name, script in self._scripts.items() if isinstance(script, Script))
            scope = Scope(adapters, ("base",) if adapters == (None,) else ("base", "adapter"))
            run = self._twin(dtype, eager=bool(other_attention))
            outcome = self._measurer.carry_out(run, scope, repeat=int(key[1]))
            self.executed |= outcome.executed
            self._outcomes[key] = outcome
        return self._outcomes[key]

    def _twin(self, dtype: str, *, eager: bool = False) -> Run:
        reference = self._plan.runs[0]
        variant = reference.variant
        if eager:
            variant = Variant(variant.side, variant.engine, variant.axes | {"settings.attention": "eager"})
        label = f"the reference in {dtype}{' with eager attention' if eager else ''}"
        return dataclasses.replace(reference, variant=variant, dtype=dtype, label=label, twin=True)

    def trial(self, dtype: str, adapter: str, changes: dict[str, Any], *, dry: bool) -> dict[str, Record] | None:
        """Scores with an altered adapter. With `dry`, only if the store has them."""
        script = self._scripts[adapter]
        assert isinstance(script, Script)
        inputs = {"adapter_scores": script.sequences[:TRIAL_CASES], VARIED["adapter_scores"]: script.varied}
        with contextlib.ExitStack() as stack:
            if dry:
                recorder, _ = stack.enter_context(self._measurer.recording(self._twin(dtype), dry=True))
            else:
                recorder = self._live(dtype)
            what = f"adapter {adapter} with " + ", ".join(f"{key}={value}" for key, value in changes.items())
            try:
                records = {
                    name: recorder.measure(Request("score", ids, adapter, changes=changes), what).record
                    for name, ids in inputs.items()
                    if ids
                }
            except RunFailure:
                self.close()
                return None
        self.executed |= recorder.asked and not dry
        return records if all(record.ok for record in records.values()) else None

    def _live(self, dtype: str) -> Recorder:
        if self._recorder is None:
            session = self._measurer.recording(self._twin(dtype), purpose="trials")
            self._recorder, _ = self._engine.enter_context(session)
        return self._recorder
