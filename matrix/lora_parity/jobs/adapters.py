"""The look at each adapter's files, made once for each adapter and model."""

from __future__ import annotations

from typing import Any

from lora_parity import __version__
from lora_parity.cache import digest
from lora_parity.events import Listener
from lora_parity.plan import Plan, Run
from lora_parity.results.values import Diagnosis


def look_at(plan: Plan, run: Run, adapter: str | None, *, fetch: bool = True) -> tuple[dict[str, Any], list[Diagnosis]]:
    """The adapter's config and problems, if the run loads it. Without `fetch`, from local files alone."""
    if adapter is None or run.failure or not run.weights or not (fetch or run.adapters[adapter].local):
        return {}, []
    source, model = run.adapters[adapter], run.model
    model_id, whole = model.name if model.revision else None, fetch or model.local

    def look() -> dict[str, Any]:
        from lora_parity.sources.inspection import inspect

        return inspect(source.folder(), model.folder() if whole else None, model_id)

    key = digest(__version__, source.digest, model.digest, model_id, whole)
    found = plan.cache.remember("inspections", key, look)
    return found["config"], [Diagnosis(*problem) for problem in found["problems"]]


def warn_of_problems(plan: Plan, listener: Listener, *, fetch: bool = True) -> None:
    """Before any run, so that the user can stop. The runs go ahead, since what the engines make of it is a finding."""
    found = {
        f"Adapter {adapter}: {problem.text}. Try this: {problem.advice}.": None
        for run in plan.runs
        for adapter in plan.adapters
        for problem in look_at(plan, run, adapter, fetch=fetch)[1]
    }
    for line in found:
        listener.note(line)
