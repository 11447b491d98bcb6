"""Carries out a whole plan: first the reference, and then the other runs side by side."""

import dataclasses
import functools
import time

from lora_parity.core.threads import side_by_side
from lora_parity.envs.runtimes.ledger import torch_layer
from lora_parity.runner.measurer import Measurer, RunOutcome, Scope, require_scripts
from lora_parity.runner.plan import Plan, Run
from lora_parity_harness.protocol import Record


def in_order(runs: list[Run]) -> list[Run]:
    """Those that share a torch layer, and then an environment, stay together, so that each is made once."""
    first: dict[str | None, int] = {}

    def rank(at: int, run: Run) -> tuple[int, ...]:
        keys = (torch_layer(run.lock), run.lock.digest) if run.lock else (None,)
        return tuple(first.setdefault(key, at) for key in keys)

    ranks = {run: rank(at, run) for at, run in enumerate(runs)}
    return sorted(runs, key=ranks.__getitem__)


def shard_of(plan: Plan, number: int, count: int) -> Plan:
    """The reference, with one of `count` equal blocks of the other runs. `number` counts from 1."""
    reference, *others = in_order(plan.runs)
    block = {reference, *others[len(others) * (number - 1) // count : len(others) * number // count]}
    return dataclasses.replace(plan, runs=[run for run in plan.runs if run in block])


def execute(measurer: Measurer) -> list[RunOutcome]:
    """In the plan's order."""
    plan, executor, scope = measurer.plan, measurer.executor, Scope.whole(measurer.plan)
    first, *others = in_order(plan.runs)
    looking = dataclasses.replace(measurer, scripts={})
    reference = looking.carry_out(first, scope, dry=True)
    executor.make_ready(plan, functools.cache(lambda: in_order(pending(measurer))), ahead=reference.executed)

    def carry_out(run: Run) -> RunOutcome:
        began = time.monotonic()
        outcome = measurer.carry_out(run, scope, against=None if run is first else reference)
        measurer.listener.note(f"{run.label}: {_ending(outcome, time.monotonic() - began)}")
        return outcome

    if reference.executed:
        reference = carry_out(first)
    else:
        measurer.scripts.update(looking.scripts)
        measurer.listener.note(f"{first.label}: {_ending(reference, 0)}")
    require_scripts(reference, measurer.scripts, f"{plan.spec.document.where(('reference',))}: the reference")
    # One more than can run, so that the next environment is built meanwhile.
    done = side_by_side(carry_out, others, executor.scheduler.width + 1)
    outcomes = {outcome.run: outcome for outcome in (reference, *done)}
    return [outcomes[run] for run in plan.runs]


def _ending(outcome: RunOutcome, seconds: float) -> str:
    """Whether it agrees is not known until all runs are judged."""
    ended = {found.record.outcome for cell in outcome.cells.values() for found in cell.values()} & {
        "crashed",
        "timeout",
    }
    how = f"measured in {seconds:.0f} s" if outcome.executed else "cached"
    how = outcome.failure.status if outcome.failure else min(ended, default=how)
    has_log = (ended or outcome.failure) and outcome.log and outcome.log.exists()
    return f"{how}; its log is {outcome.log}" if has_log else how


def pending(measurer: Measurer) -> list[Run]:
    """The runs that can be made, and for which the store lacks something. Nothing is built or started."""
    looking, scope = dataclasses.replace(measurer, scripts={}), Scope.whole(measurer.plan)
    runs = [run for run in measurer.plan.runs if not run.failure]
    lacking = [run for run in runs if looking.carry_out(run, scope, dry=True).executed]
    # Without the reference's records, nobody knows what the others will be asked.
    scripts = looking.scripts.values()
    known = scripts and not any(isinstance(script, Record) and script.outcome == "skipped" for script in scripts)
    return lacking if known else runs
