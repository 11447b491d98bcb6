"""What a spec would run and cost."""

import shutil
from typing import Any

from lora_parity.core.cache import Cache
from lora_parity.core.events import Listener, LogListener
from lora_parity.results.model import FORMAT
from lora_parity.runner import open_executor
from lora_parity.runner.execution import pending
from lora_parity.runner.kernels.choice import ESTIMATES_KEY
from lora_parity.runner.local import disk_needed
from lora_parity.runner.measurer import Measurer
from lora_parity.runner.planner import make_plan
from lora_parity.spec.load import Spec
from lora_parity.workflows.inspecting import warn_of_problems
from lora_parity.workflows.matrix import planned_cell, subject_of


def plan(spec: Spec, *, refresh: bool = False, listener: Listener | None = None) -> dict[str, Any]:
    """What the spec would run and cost. It resolves every lock, but builds nothing and fetches no weights."""
    listener, cache = listener or LogListener(), Cache.default()
    with open_executor(spec.file, cache, listener, refresh=refresh) as executor:
        made = make_plan(spec, cache, executor, listener, refresh=refresh, lenient=True)
        warn_of_problems(made, listener, fetch=False)
        planned = set(pending(Measurer(made, executor, listener)))
        with listener.step("estimating the disk needed"):
            # A plan for GPUs may be made, and built, on a machine without them.
            elsewhere = [run for run in made.runs if run.failure and run.failure.elsewhere and made.device == "cuda"]
            needed = disk_needed(made, [*planned, *elsewhere])
    subject = subject_of(made)
    cached = [not run.failure and run not in planned for run in made.runs]
    cells = [
        {
            **planned_cell(made, subject, run, adapter),
            "status": run.failure.status if run.failure else "cached" if done else "planned",
            "reason": run.failure.reason if run.failure else "",
        }
        for run, done in zip(made.runs, cached, strict=True)
        for adapter in made.adapters
    ]
    estimates = []
    for run in made.runs:
        if run in planned and (estimate := run.kernels.estimate(made.spec, run.subject, run.generation)):
            estimates.append({"label": run.label, **estimate})
    return {
        "format": FORMAT,
        "subject": subject,
        "cells": cells,
        "locks": {run.lock.digest: run.lock.pins for run in made.runs if run.lock},
        "runs": {"planned": len(planned), "cached": sum(cached)},
        ESTIMATES_KEY: estimates,
        "disk": {"needed_bytes": needed, "free_bytes": shutil.disk_usage(made.cache.root).free},
    }
