"""Fetches and makes all that a spec's runs need, so that they can be made with no network."""

import json
from pathlib import Path
from typing import Any

from lora_parity.core.cache import Cache
from lora_parity.core.errors import RunFailure
from lora_parity.core.events import Listener, LogListener
from lora_parity.envs.lock import Lock
from lora_parity.envs.runtimes.ledger import in_use
from lora_parity.results.model import FORMAT
from lora_parity.runner.local import LocalExecutor
from lora_parity.runner.plan import Plan, Run
from lora_parity.runner.planner import make_plan
from lora_parity.runner.programs import launch, run_to_end
from lora_parity.runner.setups import prepare
from lora_parity.spec.load import Spec
from lora_parity.workflows.inspecting import warn_of_problems


def build(spec: Spec, *, refresh: bool = False, listener: Listener | None = None) -> dict[str, Any]:
    """Also for the runs that this machine lacks the GPUs for. Each run's status is `built`, or says what is wrong."""
    listener = listener or LogListener()
    cache = Cache.default()
    executor = LocalExecutor(spec.file, cache, listener, refresh=refresh)
    plan = make_plan(spec, cache, executor, listener, refresh=refresh)
    warn_of_problems(plan, listener)
    imported: dict[str, dict[str, Any]] = {}
    runs = []
    for run in plan.runs:
        found: dict[str, Any] = {"status": "built", "reason": ""}
        try:
            if run.failure and not run.failure.elsewhere:
                raise run.failure
            found |= _build(plan, run, imported, listener)
        except RunFailure as failure:
            found = {"status": failure.status, "reason": failure.reason}
        runs.append({"label": run.label, "device": run.device, "lock": run.lock and run.lock.digest, **found})
    return {"format": FORMAT, "runtime": plan.runtime.name, "runs": runs}


def _build(plan: Plan, run: Run, imported: dict[str, dict[str, Any]], listener: Listener) -> dict[str, Any]:
    lock = run.lock
    assert lock
    log = plan.cache.root / "logs" / f"build-{lock.digest}.log"
    log.parent.mkdir(parents=True, exist_ok=True)
    with in_use(plan.cache, plan.local_runtime, lock):
        prepare(plan, run, lock, log, listener)
        for adapter in run.subject.substitutes:
            prepare(plan, run.on_substitute(adapter), lock, log, listener)
        if lock.digest not in imported:
            with listener.step(f"{run.label}: importing its packages"):
                imported[lock.digest] = _try_imports(plan, run, lock, log)
    found, asked = imported[lock.digest], run.variant.axes.get("cuda")
    if asked and "torch" in found["imported"] and found["cuda"] != asked:
        raise RunFailure("build_failed", f"CUDA {asked} was asked for, but its torch has CUDA {found['cuda']}")
    return found


def _try_imports(plan: Plan, run: Run, lock: Lock, log: Path) -> dict[str, Any]:
    names = [name for name in ("torch", run.variant.package) if name in lock.pins]
    with plan.cache.scratch() as folder:
        output = folder / "imported.json"
        program = launch(
            plan,
            lock,
            "lora_parity_harness.trial_import",
            [output, *names],
            log=log,
            folder=folder,
            readable=[],
            env=run.env,
        )
        if problem := run_to_end(plan, lock, program, plan.spec.file.timeout):
            raise RunFailure("build_failed", f"{' and '.join(names)} can't be imported: {problem}")
        found: dict[str, Any] = json.loads(output.read_text("utf-8"))
    return found
