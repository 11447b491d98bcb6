"""Says what a spec would run and cost, without running it."""

import shutil
from collections.abc import Collection
from typing import Any

from typing_extensions import TypedDict

from lora_parity.core.cache import Cache
from lora_parity.core.events import Listener, LogListener
from lora_parity.results.model import FORMAT
from lora_parity.runner import open_executor
from lora_parity.runner.disk import disk_needed
from lora_parity.runner.execution import pending
from lora_parity.runner.kernels.estimates import EstimateKeys, estimate_keys
from lora_parity.runner.measurer import Measurer
from lora_parity.runner.plan import Plan, Run
from lora_parity.runner.planner import make_plan
from lora_parity.spec.load import Spec
from lora_parity.workflows.inspecting import warn_of_problems
from lora_parity.workflows.planned_cells import PlannedCell, cell_id, planned_cell, subject_of


class CellInPlan(PlannedCell):
    """A cell as `plan` lists it."""

    #: It is `planned`, `cached`, or the status of a run that can't be made, for which `reason` then says why.
    status: str
    reason: str


class RunsInPlan(TypedDict):
    """How many runs have something to measure, and how many have all their records in the store."""

    planned: int
    cached: int


class DiskInPlan(TypedDict):
    """About how much disk the runs need, and how much is free where the cache is."""

    needed_bytes: int
    free_bytes: int


class PlanDocument(EstimateKeys):
    """What `plan` returns, and prints with --json."""

    format: int
    #: It is the same as a matrix's `subject`.
    subject: dict[str, Any]
    cells: list[CellInPlan]
    #: These are the pins of each lock, by its digest.
    locks: dict[str, dict[str, str]]
    runs: RunsInPlan
    disk: DiskInPlan


def plan(spec: Spec, *, refresh: bool = False, listener: Listener | None = None) -> PlanDocument:
    """Returns what the spec would run and cost. It resolves every lock, but builds nothing and fetches no weights."""
    listener = listener or LogListener()
    cache = Cache.default()
    with open_executor(spec.file, cache, listener, refresh=refresh) as executor:
        whole_plan = make_plan(spec, cache, executor, listener, refresh=refresh, lenient=True)
        warn_of_problems(whole_plan, listener, fetch=False)
        pending_runs = set(pending(Measurer(whole_plan, executor, listener)))
        with listener.step("estimating the disk needed"):
            needed_bytes = disk_needed(whole_plan, [*pending_runs, *_runs_for_other_machines(whole_plan)])

    subject = subject_of(whole_plan)
    cached_runs = [run for run in whole_plan.runs if _status(run, pending_runs) == "cached"]
    return {
        "format": FORMAT,
        "subject": subject,
        "cells": _cells(whole_plan, subject, pending_runs),
        "locks": {run.lock.digest: run.lock.pins for run in whole_plan.runs if run.lock},
        "runs": RunsInPlan(planned=len(pending_runs), cached=len(cached_runs)),
        **estimate_keys(_estimates(whole_plan, pending_runs)),
        "disk": DiskInPlan(needed_bytes=needed_bytes, free_bytes=shutil.disk_usage(whole_plan.cache.root).free),
    }


def _runs_for_other_machines(plan: Plan) -> list[Run]:
    """Returns the runs that this machine lacks the GPUs for. A plan for GPUs may be made, and built, without them."""
    if plan.device != "cuda":
        return []
    return [run for run in plan.runs if run.failure and run.failure.elsewhere]


def _status(run: Run, pending_runs: Collection[Run]) -> str:
    if run.failure:
        return run.failure.status
    return "planned" if run in pending_runs else "cached"


def _cells(plan: Plan, subject: dict[str, Any], pending_runs: Collection[Run]) -> list[CellInPlan]:
    cells: list[CellInPlan] = []
    for run in plan.runs:
        status = _status(run, pending_runs)
        reason = run.failure.reason if run.failure else ""
        for adapter in plan.adapters:
            cell = planned_cell(plan, run, adapter, cell_id(plan, subject, run, adapter))
            cells.append({**cell, "status": status, "reason": reason})
    return cells


def _estimates(plan: Plan, pending_runs: Collection[Run]) -> list[dict[str, Any]]:
    """Returns how long each pending run will take, for those whose kernels think that worth saying."""
    estimates = []
    for run in plan.runs:
        if run not in pending_runs:
            continue
        estimate = run.kernels.estimate(plan.spec, run.subject, run.generation)
        if estimate:
            estimates.append({"label": run.label, **estimate})
    return estimates
