"""Carries out a whole plan: first the reference, and then the other runs side by side."""

import dataclasses
import functools
import time

from lora_parity.core.threads import side_by_side
from lora_parity.envs.runtimes.ledger import torch_layer_key
from lora_parity.runner.measurer import Measurer, RunOutcome, Scope, Scripts, require_scripts
from lora_parity.runner.plan import Plan, Run
from lora_parity.runner.scheduler import ResourceRequest
from lora_parity_harness.protocol import Record


def in_build_order(runs: list[Run]) -> list[Run]:
    """Returns the runs grouped by torch layer, and then by environment, so that each of those is built once.

    A group stands where its first run stood, so the reference stays first.
    """
    first_positions: dict[str | None, int] = {}
    ranks: dict[Run, list[int]] = {}
    for position, run in enumerate(runs):
        groups = (torch_layer_key(run.lock), run.lock.digest) if run.lock else (None,)
        ranks[run] = [first_positions.setdefault(group, position) for group in groups]
    return sorted(runs, key=lambda run: ranks[run])


def shard_of(plan: Plan, number: int, count: int) -> Plan:
    """Returns a plan of the reference and one of `count` equal blocks of the other runs. `number` counts from 1."""
    reference, *others = in_build_order(plan.runs)
    start = len(others) * (number - 1) // count
    end = len(others) * number // count
    chosen = {reference, *others[start:end]}
    return dataclasses.replace(plan, runs=[run for run in plan.runs if run in chosen])


def execute(measurer: Measurer) -> list[RunOutcome]:
    """Carries out every run, and returns the outcomes in the plan's order. Raises JobError if the reference fails."""
    try:
        return _execute(measurer)
    finally:
        measurer.end_early_starts()


def _execute(measurer: Measurer) -> list[RunOutcome]:
    plan = measurer.plan
    executor = measurer.executor
    scope = Scope.whole(plan)
    reference_run, *other_runs = in_build_order(plan.runs)

    dry_measurer = dataclasses.replace(measurer, scripts={})
    stored_reference = dry_measurer.carry_out(reference_run, scope, dry=True)
    reference_lacks_records = stored_reference.executed

    @functools.cache
    def pending_runs() -> list[Run]:
        return in_build_order(pending(measurer))

    executor.make_ready(plan, pending_runs, ahead=reference_lacks_records)

    if reference_lacks_records:
        for run in _to_start_early(measurer, reference_run, other_runs):
            measurer.start_early(run)
        reference = _carry_out_and_tell(measurer, reference_run, against=None)
    else:
        reference = stored_reference
        measurer.scripts.update(dry_measurer.scripts)
        measurer.listener.note(f"{reference_run.label}: {_how_it_ended(reference, 0)}")
    place_in_spec = plan.spec.document.where(("reference",))
    require_scripts(reference, measurer.scripts, f"{place_in_spec}: the reference")

    # There is one more thread than engines can run, so that the next environment is built meanwhile.
    threads = executor.scheduler.width + 1
    others = side_by_side(lambda run: _carry_out_and_tell(measurer, run, against=reference), other_runs, threads)
    outcomes = {outcome.run: outcome for outcome in (reference, *others)}
    return [outcomes[run] for run in plan.runs]


def _to_start_early(measurer: Measurer, reference: Run, others: list[Run]) -> list[Run]:
    """Returns the first runs whose engines can start beside the reference's, and are all but sure to be asked.

    An environment that is still to be built would hold up the reference's own.
    """
    plan = measurer.plan
    scheduler = measurer.executor.scheduler
    if not measurer.executor.keeps_idle_engines:
        return []
    # A new reference may write the very script that the other runs have followed before.
    only_reference_is_new = not measurer.has_run_before(reference)
    needed = [ResourceRequest.of(plan, reference)]
    chosen = []
    for run in others[: scheduler.width - 1]:
        if run.failure or not run.lock or plan.runtime_of(run.lock).missing(run.lock):
            continue
        if only_reference_is_new and measurer.has_run_before(run):
            continue
        request = ResourceRequest.of(plan, run)
        if not request.gpus and scheduler.fit_together([*needed, request]):
            needed.append(request)
            chosen.append(run)
    return chosen


def _carry_out_and_tell(measurer: Measurer, run: Run, against: RunOutcome | None) -> RunOutcome:
    began = time.monotonic()
    outcome = measurer.carry_out(run, Scope.whole(measurer.plan), against=against)
    seconds = time.monotonic() - began
    measurer.listener.note(f"{run.label}: {_how_it_ended(outcome, seconds)}")
    return outcome


def _how_it_ended(outcome: RunOutcome, seconds: float) -> str:
    """Returns a few words for the progress display. Whether the run agrees is not known until all runs are judged."""
    record_outcomes: set[str] = set()
    for records in outcome.cells.values():
        record_outcomes.update(measured.record.outcome for measured in records.values())

    problem: str
    if outcome.failure:
        problem = outcome.failure.status
    elif "crashed" in record_outcomes:
        problem = "crashed"
    elif "timeout" in record_outcomes:
        problem = "timeout"
    elif outcome.executed:
        return f"measured in {seconds:.0f} s"
    else:
        return "cached"
    if outcome.log and outcome.log.exists():
        return f"{problem}; its log is {outcome.log}"
    return problem


def pending(measurer: Measurer) -> list[Run]:
    """Returns the runs that can be made, and for which the store lacks something. Nothing is built or started."""
    dry_measurer = dataclasses.replace(measurer, scripts={})
    scope = Scope.whole(measurer.plan)
    possible = [run for run in measurer.plan.runs if not run.failure]
    lacking = [run for run in possible if dry_measurer.carry_out(run, scope, dry=True).executed]
    # Without the reference's records, nobody knows what the others will be asked.
    return lacking if _were_all_stored(dry_measurer.scripts) else possible


def _were_all_stored(scripts: Scripts) -> bool:
    """Returns whether a dry run of the reference found in the store all that it needed to write its scripts."""
    any_skipped = any(isinstance(script, Record) and script.outcome == "skipped" for script in scripts.values())
    return bool(scripts) and not any_skipped
