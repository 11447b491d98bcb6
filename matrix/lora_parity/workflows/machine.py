"""Finds out what this machine can run, and prepares it."""

import dataclasses
import os
import shutil
from typing import Any

from typing_extensions import NotRequired, TypedDict

from lora_parity import __version__
from lora_parity.core.cache import Cache
from lora_parity.core.engines import ENGINES, families
from lora_parity.core.errors import InputError, JobError, RunFailure
from lora_parity.core.events import Listener, LogListener
from lora_parity.envs.index import Index
from lora_parity.envs.quirks import quirks
from lora_parity.envs.runtimes.base import Machine, Runtime, RuntimeOptions, host_machine
from lora_parity.envs.runtimes.table import RUNTIME_CLASSES
from lora_parity.runner import open_executor
from lora_parity.runner.gpu_needs import BUILDS, why_driver_is_too_old
from lora_parity.runner.plan import Run
from lora_parity.runner.planner import make_plan
from lora_parity.spec.load import Spec
from lora_parity_harness.probe import nvidia_smi, visible_rows


class Ability(TypedDict):
    """Whether this machine can use or run one thing, with a few words on how, or on why not."""

    ok: bool
    detail: str


class CachePlace(TypedDict):
    """Where the cache is, and how much is free on its disk."""

    path: str
    free_bytes: int


class DoctorDocument(TypedDict):
    """What `doctor` returns, and prints with --json."""

    tool: str
    #: These are the fields of the host's `Machine`.
    machine: dict[str, Any]
    #: The device and the runtime are those that a spec gets unless it chooses. The runtime is `none` if none works.
    device: str
    runtime: str
    cache: CachePlace
    #: It has an entry for the package index, each runtime, CUDA and each engine.
    can: dict[str, Ability]
    #: If a spec was given and a runtime works, it has an entry for each of its runs, by the run's label.
    runs: NotRequired[dict[str, Ability]]


def doctor(spec: Spec | None = None, *, pull: bool = False, listener: Listener | None = None) -> DoctorDocument:
    """Returns what this machine can run, and which runs of the spec it can make if one is given."""
    listener = listener or LogListener()
    cache = dataclasses.replace(Cache.default(), pulls=pull)
    host = host_machine()
    abilities = {"index": _index_ability(cache)}

    usable_runtimes: list[Runtime] = []
    for name, load_class in RUNTIME_CLASSES.items():
        try:
            runtime_class = load_class()
            runtime = runtime_class(cache, host, listener, RuntimeOptions(bool(host.gpus), refresh=True))
            usable_runtimes.append(runtime)
            abilities[name] = Ability(ok=True, detail=runtime.summary())
        except RunFailure as failure:
            abilities[name] = Ability(ok=False, detail=failure.reason)
    default_runtime = usable_runtimes[0] if usable_runtimes else None

    abilities["cuda"] = _cuda_ability(host)
    for name in families():
        if ENGINES[name].remote:
            continue
        if default_runtime:
            abilities[name] = _engine_ability(name, default_runtime.machine)
        else:
            abilities[name] = Ability(ok=False, detail="no runtime works here")

    cache.root.mkdir(parents=True, exist_ok=True)
    document = DoctorDocument(
        tool=__version__,
        machine=vars(host),
        device="cuda" if host.gpus else "cpu",
        runtime=default_runtime.name if default_runtime else "none",
        cache=CachePlace(path=str(cache.root), free_bytes=shutil.disk_usage(cache.root).free),
        can=abilities,
    )
    if spec and default_runtime:
        with open_executor(spec.file, cache, listener) as executor:
            plan = make_plan(spec, cache, executor, listener, lenient=True)
        document["runs"] = {run.label: _run_ability(run) for run in plan.runs}
    return document


def _index_ability(cache: Cache) -> Ability:
    try:
        releases = Index(cache, refresh=True).releases("peft")
    except JobError as error:
        return Ability(ok=False, detail=str(error))
    if not releases:
        return Ability(ok=False, detail="it answers, but has no peft")
    return Ability(ok=True, detail="it answers")


def _cuda_ability(host: Machine) -> Ability:
    if not host.gpus:
        return Ability(ok=False, detail="nvidia-smi lists no GPU")
    gpus = ", ".join(f"{gpu['name']} ({gpu['memory_mib']} MiB, driver {gpu['driver']})" for gpu in host.gpus)
    driver_problem = why_driver_is_too_old(BUILDS[0], host)
    if driver_problem:
        consequence = "the newest releases take an older build if they have one, and else the CPU"
        return Ability(ok=False, detail=f"{gpus}. {driver_problem}: {consequence}")
    return Ability(ok=True, detail=gpus)


def _engine_ability(engine: str, machine: Machine) -> Ability:
    if ENGINES[engine].serving and machine.system != "Linux":
        return Ability(ok=False, detail="it has wheels for Linux only")
    if machine.gpus:
        if why_driver_is_too_old(BUILDS[0], machine):
            return Ability(ok=True, detail="on the GPU, in the releases that the driver allows")
        return Ability(ok=True, detail="on the GPU")
    cpu_rules = quirks().applying({families()[engine].package: None}, "cpu")
    if any(rule.kernels for rule in cpu_rules):
        # Its kernels for the CPU have to be compiled here.
        if "avx2" not in machine.cpu_features:
            return Ability(ok=False, detail="on the CPU it needs x86-64 with AVX2")
        if not machine.compiler:
            return Ability(ok=False, detail="on the CPU it needs g++ 12 or later")
    return Ability(ok=True, detail="on the CPU")


def _run_ability(run: Run) -> Ability:
    if run.failure:
        return Ability(ok=False, detail=f"{run.failure.status}: {run.failure}")
    detail = f"in {run.dtype} on {run.device}"
    if run.kernels.description:
        detail += f", with {run.kernels.description}"
    return Ability(ok=True, detail=detail)


def use_gpus(gpus: str) -> None:
    """Narrows this process's CUDA_VISIBLE_DEVICES, which all jobs go by, to GPUs such as `0,2`."""
    listing = nvidia_smi()
    allowed_rows = visible_rows(listing, os.environ.get("CUDA_VISIBLE_DEVICES"))
    # Each row of nvidia-smi's listing starts with the GPU's number.
    for name in gpus.split(","):
        if not any(row in allowed_rows for row in visible_rows(listing, name)):
            numbers = ", ".join(row[0] for row in allowed_rows) or "none"
            raise InputError(f"--gpus: there is no visible GPU `{name}`. Visible: {numbers}.")
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(row[0] for row in visible_rows(listing, gpus))


def base_image(*, again: bool = False, listener: Listener | None = None) -> str:
    """Makes a Docker base image without a registry, and returns its name. One that exists is kept, unless `again`."""
    # Docker's SDK takes a while to import.
    from lora_parity.envs.runtimes.images import make_base_image

    return make_base_image(Cache.default(), listener or LogListener(), again=again)
