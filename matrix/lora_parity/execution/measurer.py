"""Carries out one run at a call. Several threads may call it at once."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from lora_parity.errors import RunFailure
from lora_parity.events import Listener
from lora_parity.execution.executor import Executor
from lora_parity.execution.gate import Need
from lora_parity.execution.outcomes import Outcome, Scope, Scripts
from lora_parity.execution.recorder import Recorder, run_key
from lora_parity.execution.replay import CellRecorder
from lora_parity.execution.script import Script
from lora_parity.execution.worker import Worker
from lora_parity.plan import Plan, Run
from lora_parity.store import Store
from lora_parity_harness.protocol import Record


@dataclass(frozen=True)
class Measurer:
    """With `dry`, its methods only look in the store, and what that lacks is `skipped`."""

    plan: Plan
    executor: Executor
    listener: Listener
    #: The reference's first run fills it.
    scripts: Scripts = field(default_factory=dict)

    @contextlib.contextmanager
    def recording(
        self, run: Run, *, repeat: int = 0, dry: bool = False, purpose: str = ""
    ) -> Iterator[tuple[Recorder, Path]]:
        """A run's recorder and log. The engine starts only if the store lacks something, and ends with the block."""
        plan = self.plan
        assert run.lock
        key, store = run_key(plan, run, run.lock), Store(plan.cache)
        name = "-".join(filter(None, [run.variant.family, key, str(repeat or ""), purpose]))
        log = plan.cache.root / "logs" / f"{name}.log"
        if dry:
            yield Recorder(run, key, store, lambda _request, _what: Record("skipped"), repeat, lambda: None), log
            return
        process = self.executor.process(plan, run, log)
        worker = Worker(run.label, process, self.executor.gate, Need.of(plan, run), self.listener)
        with contextlib.ExitStack() as held, contextlib.closing(worker):

            def claim() -> None:
                if not held.enter_context(plan.cache.if_free(name)):
                    with self.listener.step(f"{run.label}: waiting for the same run elsewhere"):
                        held.enter_context(plan.cache.exclusive(name))

            yield Recorder(run, key, store, worker.ask, repeat, claim), log

    def carry_out(self, run: Run, scope: Scope, *, repeat: int = 0, dry: bool = False) -> Outcome:
        """Each repeat has records of its own, from an engine of its own."""
        if run.failure or run.lock is None:
            return Outcome(run, scope, run.failure)
        with self.recording(run, repeat=repeat, dry=dry, purpose="noise" if run.twin else "") as (recorder, log):
            outcome = Outcome(run, scope, log=log)
            try:
                for adapter in scope.adapters:
                    cell = CellRecorder(self.plan, run, recorder, adapter)
                    outcome.cells[adapter] = cell.records
                    if run is self.plan.runs[0] and adapter not in self.scripts:
                        self.scripts[adapter] = cell.write_script()
                    if isinstance(script := self.scripts.get(adapter), Script):
                        cell.replay(script, scope.checks)
            except RunFailure as failure:
                outcome.failure = failure
        outcome.executed = recorder.asked
        return outcome
