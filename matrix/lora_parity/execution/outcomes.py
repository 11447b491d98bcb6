"""What is asked of a run, and what came of it."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

from lora_parity.errors import JobError, RunFailure
from lora_parity.execution.replay import Records
from lora_parity.execution.script import Script
from lora_parity.plan import Plan, Run
from lora_parity_harness.protocol import Record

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
