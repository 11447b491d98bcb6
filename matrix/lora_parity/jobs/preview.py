"""What a spec would run and cost."""

from __future__ import annotations

import shutil
from typing import Any

from packaging.version import Version

from lora_parity.cache import Cache
from lora_parity.events import Listener, Silent
from lora_parity.execution.local import stored
from lora_parity.jobs.adapters import warn_of_problems
from lora_parity.jobs.identity import cell_id, packages_of, settings_of, subject_of
from lora_parity.plan import Plan, Run
from lora_parity.planner import make_plan
from lora_parity.results.values import FORMAT
from lora_parity.spec.load import Spec

#: An unpacked wheel's size over the wheel's, for torch and its CUDA libraries.
UNPACKED = 1.9


def preview(spec: Spec, *, refresh: bool = False, listener: Listener | None = None) -> dict[str, Any]:
    """Resolves every lock, but builds nothing and fetches no weights."""
    listener = listener or Silent()
    plan = make_plan(spec, Cache.default(), listener, refresh=refresh, lenient=True)
    warn_of_problems(plan, listener, fetch=False)
    subject = subject_of(plan)
    cached = stored(plan)
    pending = [run for run, done in zip(plan.runs, cached, strict=True) if not done and not run.failure]
    with listener.step("estimating the disk needed"):
        # A plan for GPUs may be made, and built, on a machine without them.
        elsewhere = [run for run in plan.runs if run.failure and run.failure.elsewhere and plan.device == "cuda"]
        needed = _disk_needed(plan, pending + elsewhere)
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
        "runs": {"planned": len(pending), "cached": sum(cached)},
        "disk": {"needed_bytes": needed, "free_bytes": shutil.disk_usage(plan.cache.root).free},
    }


def _disk_needed(plan: Plan, runs: list[Run]) -> int:
    """For the environments. Each wheel is unpacked once; Docker also holds a copy of each layer."""
    layers = {
        (run.lock.target.python, *sorted(layer.pins.items())): (run.lock.target.python, layer.pins)
        for run in runs
        if run.lock
        for layer in plan.runtime.missing(run.lock)
    }
    wheels = [(python, name, version) for python, pins in layers.values() for name, version in pins.items()]
    plan.index.prefetch(name for _, name, _ in wheels)

    def size(python: str, name: str, version: str) -> int:
        release = plan.index.release(name, Version(version).public)
        return (release.wheel_size(python) or 0) if release else 0

    copies = wheels if plan.runtime.name == "docker" else []
    return int(UNPACKED * sum(size(*wheel) for wheel in (*set(wheels), *copies)))
