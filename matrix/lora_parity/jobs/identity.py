"""What names a subject, a reference and a cell, the same on every machine."""

from __future__ import annotations

import dataclasses
import re
from pathlib import PurePath
from typing import Any

from lora_parity.cache import digest
from lora_parity.environments.quirks import quirks
from lora_parity.execution.kernels import head_sizes
from lora_parity.plan import Plan, Run
from lora_parity.spec.versions import brief

#: Shown for each cell beside the packages that its entry pins. The lock has the rest. The likeliest culprit is first.
MAIN_PACKAGES = ("vllm", "sglang", "transformers", "peft", "tokenizers", "torch", "accelerate")


def subject_of(plan: Plan) -> dict[str, Any]:
    reference, cases = plan.runs[0], plan.spec.cases
    model, task = reference.model, plan.spec.task
    return {
        "model": {"name": model.name, "revision": model.revision, "digest": model.digest},
        "tokenizer": {"name": reference.tokenizer.name, "digest": reference.tokenizer.digest},
        "cases": {"count": len(cases), "digest": digest([case.prompt for case in cases])},
        "task": task and {"match": task.match, "count": len(task.cases), "digest": digest(dataclasses.asdict(task))},
        "settings": {"generation": reference.generation, "digest": digest(reference.generation)},
        "adapters": {name: source.digest for name, source in reference.adapters.items()},
        "checks": plan.spec.checks,
    }


def cell_id(plan: Plan, subject: dict[str, Any], run: Run, adapter: str | None) -> str:
    """Other adapters and the choice of checks are no part of it, so adding one renames no cell."""
    shared = [subject[part]["digest"] for part in ("model", "tokenizer", "cases", "settings")]
    own = [run.variant.identity, adapter, run.adapters[adapter].digest if adapter else None]
    version = brief(run.variant.pins.get(quirks().engines[run.variant.family].package, ""))
    readable = "-".join(filter(None, [PurePath(run.variant.engine).stem, version, adapter]))
    safe = re.sub(r"[^A-Za-z0-9._-]+", "_", readable)[:60]
    return f"{safe}-{digest(shared, plan.runs[0].variant.identity, own)[:8]}"


def packages_of(run: Run) -> dict[str, str]:
    if run.lock is None:
        return run.variant.pins
    return {name: run.lock.pins[name] for name in (*MAIN_PACKAGES, *run.variant.pins) if name in run.lock.pins}


def sources_of(run: Run, adapter: str | None) -> dict[str, dict[str, Any]]:
    sources = {
        "model": run.model,
        "tokenizer": run.tokenizer,
        **({"adapter": run.adapters[adapter]} if adapter else {}),
    }
    return {kind: source.to_json() for kind, source in sources.items()}


def setup_of(run: Run, *, started: bool) -> dict[str, Any]:
    variables = {name: value for rule in run.rules for name, value in rule.env.items()}
    kernels = {"head_sizes": head_sizes(run.model.folder())} if started and run.needs_kernels else {}
    return {"variables": variables, **kernels}


def releases_before(plan: Plan, run: Run) -> dict[str, str]:
    target = run.lock and run.lock.target
    released = {name: pin for name, pin in run.variant.pins.items() if target and not target.wheel_of(name)}
    return {name: found for name, pin in released.items() if (found := plan.index.previous(name, pin))}


def settings_of(plan: Plan, run: Run) -> dict[str, Any]:
    return {
        "dtype": run.dtype,
        "device": run.device,
        "cuda": run.lock.cuda if run.lock and run.device == "cuda" else None,
        "runtime": plan.runtime.name,
        "python": run.lock.target.python if run.lock else run.variant.axes.get("python"),
        "generation": run.generation,
        "settings": run.settings,
        "options": run.options,
        "env": run.variant.under("env."),
        "force": run.variant.side.entry.force,
    }
