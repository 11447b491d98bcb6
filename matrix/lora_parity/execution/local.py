"""Carries out a plan's runs on this machine, one after another."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass, field
from pathlib import Path

from lora_parity.errors import JobError, RunFailure
from lora_parity.events import Listener, Silent
from lora_parity.execution.recorder import Recorder, run_key
from lora_parity.execution.replay import CellRecorder, Records, Script
from lora_parity.execution.worker import Worker
from lora_parity.plan import Plan, Run
from lora_parity.store import Store
from lora_parity_harness.protocol import Record, Request

#: For each adapter, the reference's script, or the record that says why it has none.
Scripts = dict[str | None, Script | Record]


@dataclass
class Outcome:
    run: Run
    failure: RunFailure | None = None
    cells: dict[str | None, Records] = field(default_factory=dict)
    #: Whether the store lacked any of its records.
    executed: bool = False
    log: Path | None = None


def execute(plan: Plan, listener: Listener) -> tuple[list[Outcome], Scripts]:
    scripts: Scripts = {}
    reference = _carry_out(plan, plan.runs[0], scripts, listener)
    failed = [script for script in scripts.values() if isinstance(script, Record)]
    if reference.failure or len(failed) == len(scripts):
        status, reason = (
            (reference.failure.status, reference.failure)
            if reference.failure
            else (failed[0].outcome, failed[0].reason)
        )
        where = plan.spec.document.where(("reference",))
        log = f"\nIts log is {reference.log}" if reference.log and reference.log.exists() else ""
        raise JobError(f"{where}: the reference, {reference.run.label}, can't run ({status}): {reason}{log}")
    return [reference, *(_carry_out(plan, run, scripts, listener) for run in plan.runs[1:])], scripts


def stored(plan: Plan) -> list[bool]:
    """For each run, whether the store holds all that it needs. Nothing is built or started."""
    scripts: Scripts = {}
    outcomes = [_carry_out(plan, run, scripts, Silent(), dry=True) for run in plan.runs]
    # Without the reference's records, nobody knows what the others will be asked.
    known = bool(scripts) and not any(isinstance(s, Record) and s.outcome == "skipped" for s in scripts.values())
    return [known and not (outcome.failure or outcome.executed) for outcome in outcomes]


def _absent(_request: Request, _what: str) -> Record:
    return Record("skipped")


def _carry_out(plan: Plan, run: Run, scripts: Scripts, listener: Listener, *, dry: bool = False) -> Outcome:
    """The reference's run fills `scripts`."""
    if run.failure or run.lock is None:
        return Outcome(run, run.failure)
    key = run_key(plan, run, run.lock)
    log = plan.cache.root / "logs" / f"{run.variant.engine}-{key}.log"
    outcome = Outcome(run, log=log)
    with contextlib.closing(Worker(plan, run, run.lock, log, listener)) as worker:
        recorder = Recorder(run, key, Store(plan.cache), _absent if dry else worker.ask)
        try:
            for adapter in plan.adapters:
                cell = CellRecorder(plan, run, recorder, adapter)
                outcome.cells[adapter] = cell.records
                if run is plan.runs[0]:
                    scripts[adapter] = cell.write_script()
                if isinstance(script := scripts.get(adapter), Script):
                    cell.replay(script)
        except RunFailure as failure:
            outcome.failure = failure
    outcome.executed = recorder.asked
    return outcome
