"""What a spec would run and cost."""

from __future__ import annotations

import shutil
from typing import Any

from lora_parity.cache import Cache
from lora_parity.events import Listener, Silent
from lora_parity.execution.choose import open_executor
from lora_parity.execution.disk import disk_needed
from lora_parity.execution.measurer import Measurer
from lora_parity.execution.schedule import pending
from lora_parity.jobs.adapters import warn_of_problems
from lora_parity.jobs.identity import cell_id, packages_of, settings_of, subject_of
from lora_parity.planner import make_plan
from lora_parity.results.values import FORMAT
from lora_parity.spec.load import Spec


def preview(spec: Spec, *, refresh: bool = False, listener: Listener | None = None) -> dict[str, Any]:
    """Resolves every lock, but builds nothing and fetches no weights."""
    listener, cache = listener or Silent(), Cache.default()
    with open_executor(spec.file, cache, listener, refresh=refresh) as executor:
        plan = make_plan(spec, cache, executor, listener, refresh=refresh, lenient=True)
        warn_of_problems(plan, listener, fetch=False)
        planned = set(pending(Measurer(plan, executor, listener)))
        with listener.step("estimating the disk needed"):
            # A plan for GPUs may be made, and built, on a machine without them.
            elsewhere = [run for run in plan.runs if run.failure and run.failure.elsewhere and plan.device == "cuda"]
            needed = disk_needed(plan, [*planned, *elsewhere])
    subject = subject_of(plan)
    cached = [not run.failure and run not in planned for run in plan.runs]
    cells = [
        {
            "id": cell_id(plan, subject, run, adapter),
            "label": run.label,
            "engine": run.variant.engine,
            "adapter": adapter,
            "reference": run is plan.runs[0],
            "axes": run.variant.axes,
            "lock": run.lock.digest if run.lock else None,
            "packages": packages_of(run),
            "settings": settings_of(plan, run),
            "status": run.failure.status if run.failure else "cached" if done else "planned",
            "reason": run.failure.reason if run.failure else "",
        }
        for run, done in zip(plan.runs, cached, strict=True)
        for adapter in plan.adapters
    ]
    return {
        "format": FORMAT,
        "subject": subject,
        "cells": cells,
        "locks": {run.lock.digest: run.lock.pins for run in plan.runs if run.lock},
        "runs": {"planned": len(planned), "cached": sum(cached)},
        "disk": {"needed_bytes": needed, "free_bytes": shutil.disk_usage(plan.cache.root).free},
    }
