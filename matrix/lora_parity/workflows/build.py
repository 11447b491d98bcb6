"""Fetches and makes all that a spec's runs need, so that they can be made with no network."""

import json
from pathlib import Path

from typing_extensions import NotRequired, TypedDict

from lora_parity.core.cache import Cache
from lora_parity.core.engines import families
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


class _TrialImport(TypedDict):
    """What the harness's program `trial_import` finds in an environment."""

    #: These are the versions of the packages that were imported.
    imported: dict[str, str]
    #: It is the CUDA that torch is built for, if any.
    cuda: str | None


class BuiltRun(TypedDict):
    """How building went for one run."""

    label: str
    device: str
    lock: str | None
    #: It is `built`, or the status of a failure, for which `reason` then says what is wrong.
    status: str
    reason: str
    #: A run that was built has the two keys of `_TrialImport`.
    imported: NotRequired[dict[str, str]]
    cuda: NotRequired[str | None]


class BuildDocument(TypedDict):
    """What `build` returns, and prints with --json."""

    format: int
    runtime: str
    runs: list[BuiltRun]


def build(spec: Spec, *, refresh: bool = False, listener: Listener | None = None) -> BuildDocument:
    """Builds what each run needs, and returns how that went. It includes runs that this machine lacks the GPUs for."""
    listener = listener or LogListener()
    cache = Cache.default()
    executor = LocalExecutor(spec.file, cache, listener, refresh=refresh)
    plan = make_plan(spec, cache, executor, listener, refresh=refresh)
    warn_of_problems(plan, listener)

    trials: dict[str, _TrialImport] = {}
    built_runs = []
    for run in plan.runs:
        lock_digest = run.lock.digest if run.lock else None
        built_run = BuiltRun(label=run.label, device=run.device, lock=lock_digest, status="built", reason="")
        try:
            trial = _build_run(plan, run, trials, listener)
        except RunFailure as failure:
            built_run["status"] = failure.status
            built_run["reason"] = failure.reason
        else:
            built_run["imported"] = trial["imported"]
            built_run["cuda"] = trial["cuda"]
        built_runs.append(built_run)
    return BuildDocument(format=FORMAT, runtime=plan.runtime.name, runs=built_runs)


def _build_run(plan: Plan, run: Run, trials: dict[str, _TrialImport], listener: Listener) -> _TrialImport:
    """Builds a run's environment, gets its files, and returns what its packages show when imported. Raises RunFailure.

    `trials` keeps that answer by the lock's digest, so that the packages of each lock are imported once.
    """
    if run.failure and not run.failure.elsewhere:
        raise run.failure
    lock = run.lock
    assert lock
    log = plan.cache.root / "logs" / f"build-{lock.digest}.log"
    log.parent.mkdir(parents=True, exist_ok=True)
    with in_use(plan.cache, plan.local_runtime, lock):
        prepare(plan, run, lock, log, listener)
        for adapter in run.subject.substitutes:
            prepare(plan, run.on_substitute(adapter), lock, log, listener)
        if lock.digest not in trials:
            with listener.step(f"{run.label}: importing its packages"):
                trials[lock.digest] = _try_imports(plan, run, lock, log)
                _try_programs(plan, run, lock, log)

    trial = trials[lock.digest]
    wanted_cuda = run.variant.axes.get("cuda")
    if wanted_cuda and "torch" in trial["imported"] and trial["cuda"] != wanted_cuda:
        raise RunFailure("build_failed", f"CUDA {wanted_cuda} was asked for, but its torch has CUDA {trial['cuda']}")
    return trial


def _try_imports(plan: Plan, run: Run, lock: Lock, log: Path) -> _TrialImport:
    """Imports torch and the engine's package inside the environment. Raises RunFailure if that fails."""
    engine_package = families()[run.variant.family].python_package
    packages = [package for package in ("torch", engine_package) if package in lock.pins]
    with plan.cache.scratch() as folder:
        output = folder / "imported.json"
        program = launch(
            plan,
            lock,
            "lora_parity_harness.trial_import",
            [output, *packages],
            log=log,
            folder=folder,
            readable=[],
            env=run.env,
        )
        problem = run_to_end(plan, lock, program, plan.spec.file.timeout)
        if problem:
            raise RunFailure("build_failed", f"{' and '.join(packages)} can't be imported: {problem}")
        trial: _TrialImport = json.loads(output.read_text("utf-8"))
    return trial


def _try_programs(plan: Plan, run: Run, lock: Lock, log: Path) -> None:
    """Starts the lock's servers and converters inside the environment, if it has any. Raises RunFailure."""
    servers = [programs.names[0] for programs in lock.programs.values()]
    if not servers:
        return
    with plan.cache.scratch() as folder:
        module = "lora_parity_harness.trial_programs"
        program = launch(plan, lock, module, servers, log=log, folder=folder, readable=[], env=run.env)
        problem = run_to_end(plan, lock, program, plan.spec.file.timeout)
    if problem:
        raise RunFailure("build_failed", f"its programs can't be started: {problem}")
