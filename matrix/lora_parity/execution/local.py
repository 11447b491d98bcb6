"""Carries out a plan's runs on this machine, one after another."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from lora_parity.errors import JobError, RunFailure
from lora_parity.events import Listener, Silent
from lora_parity.execution.ahead import build_ahead
from lora_parity.execution.recorder import Recorder, run_key
from lora_parity.execution.replay import CellRecorder, Records
from lora_parity.execution.script import Script
from lora_parity.execution.worker import Worker
from lora_parity.plan import Plan, Run
from lora_parity.store import Store
from lora_parity_harness.protocol import Record, Request

#: For each adapter, the reference's script, or the record that says why it has none.
Scripts = dict[str | None, Script | Record]


@dataclass(frozen=True)
class Scope:
    """What to measure."""

    adapters: tuple[str | None, ...]
    #: In ladder order.
    checks: tuple[str, ...]

    @classmethod
    def whole(cls, plan: Plan) -> Scope:
        return cls(tuple(plan.adapters), tuple(plan.spec.checks))


@dataclass
class Outcome:
    run: Run
    scope: Scope
    failure: RunFailure | None = None
    cells: dict[str | None, Records] = field(default_factory=dict)
    #: Whether the store lacked any of its records.
    executed: bool = False
    log: Path | None = None


def execute(plan: Plan, listener: Listener) -> tuple[list[Outcome], Scripts]:
    scripts: Scripts = {}
    scope = Scope.whole(plan)

    def one(at: int) -> Outcome:
        def build_next() -> None:
            for run in plan.runs[at + 1 :]:
                # Until the reference has run, nobody knows whether the store has what the others will be asked.
                if (
                    run.lock
                    and not run.failure
                    and (not at or carry_out(plan, run, scope, scripts, Silent(), dry=True).executed)
                ):
                    return build_ahead(plan.runtime, run.lock)
            return None

        return carry_out(plan, plan.runs[at], scope, scripts, listener, on_built=build_next)

    reference = one(0)
    require_scripts(reference, scripts, f"{plan.spec.document.where(('reference',))}: the reference")
    return [reference, *map(one, range(1, len(plan.runs)))], scripts


def require_scripts(reference: Outcome, scripts: Scripts, who: str) -> None:
    """Ends the job if the reference wrote no script at all."""
    failed = [script for script in scripts.values() if isinstance(script, Record)]
    if reference.failure or len(failed) == len(scripts):
        status, reason = (
            (reference.failure.status, reference.failure)
            if reference.failure
            else (failed[0].outcome, failed[0].reason)
        )
        log = f"\nIts log is {reference.log}" if reference.log and reference.log.exists() else ""
        raise JobError(f"{who}, {reference.run.label}, can't run ({status}): {reason}{log}")


def stored(plan: Plan) -> list[bool]:
    """For each run, whether the store holds all that it needs. Nothing is built or started."""
    scripts: Scripts = {}
    outcomes = [carry_out(plan, run, Scope.whole(plan), scripts, Silent(), dry=True) for run in plan.runs]
    # Without the reference's records, nobody knows what the others will be asked.
    known = bool(scripts) and not any(isinstance(s, Record) and s.outcome == "skipped" for s in scripts.values())
    return [known and not (outcome.failure or outcome.executed) for outcome in outcomes]


def _absent(_request: Request, _what: str) -> Record:
    return Record("skipped")


@contextlib.contextmanager
def recording(
    plan: Plan,
    run: Run,
    listener: Listener,
    *,
    repeat: int = 0,
    dry: bool = False,
    on_built: Callable[[], None] = lambda: None,
    purpose: str = "",
) -> Iterator[tuple[Recorder, Path]]:
    """A run's recorder and its log. The engine starts only if the store lacks something, and ends with the block."""
    assert run.lock
    key = run_key(plan, run, run.lock)
    name = "-".join(filter(None, [run.variant.family, key, str(repeat or ""), purpose]))
    log = plan.cache.root / "logs" / f"{name}.log"
    with contextlib.closing(Worker(plan, run, run.lock, log, listener, on_built)) as worker:
        yield Recorder(run, key, Store(plan.cache), _absent if dry else worker.ask, repeat), log


def carry_out(
    plan: Plan,
    run: Run,
    scope: Scope,
    scripts: Scripts,
    listener: Listener,
    *,
    repeat: int = 0,
    dry: bool = False,
    on_built: Callable[[], None] = lambda: None,
) -> Outcome:
    """The reference's first run fills `scripts`. Each repeat has records of its own, from an engine of its own."""
    if run.failure or run.lock is None:
        return Outcome(run, scope, run.failure)
    purpose = "noise" if run.twin else ""
    with recording(plan, run, listener, repeat=repeat, dry=dry, on_built=on_built, purpose=purpose) as (recorder, log):
        outcome = Outcome(run, scope, log=log)
        try:
            for adapter in scope.adapters:
                cell = CellRecorder(plan, run, recorder, adapter)
                outcome.cells[adapter] = cell.records
                if run is plan.runs[0] and adapter not in scripts:
                    scripts[adapter] = cell.write_script()
                if isinstance(script := scripts.get(adapter), Script):
                    cell.replay(script, scope.checks)
        except RunFailure as failure:
            outcome.failure = failure
    outcome.executed = recorder.asked
    return outcome
