"""Finds out what this machine can run, and prepares it."""

import dataclasses
import os
import shutil
from typing import Any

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
from lora_parity.runner.gpu_needs import BUILDS, old_driver
from lora_parity.runner.plan import Run
from lora_parity.runner.planner import make_plan
from lora_parity.spec.load import Spec
from lora_parity_harness.probe import nvidia_smi, visible_rows


def doctor(spec: Spec | None = None, *, pull: bool = False, listener: Listener | None = None) -> dict[str, Any]:
    """What this machine can run. Each entry of `can`, and of a spec's `runs`, is `{"ok": bool, "detail": text}`."""
    cache = dataclasses.replace(Cache.default(), pulls=pull)
    host = host_machine()
    try:
        found = bool(Index(cache).releases("peft", current=True))
        can = {"index": (found, "it answers" if found else "it answers, but has no peft")}
    except JobError as error:
        can = {"index": (False, str(error))}
    usable: list[Runtime] = []
    for name, load in RUNTIME_CLASSES.items():
        try:
            usable.append(load()(cache, host, listener or LogListener(), RuntimeOptions(bool(host.gpus), refresh=True)))
            can[name] = True, usable[-1].summary()
        except RunFailure as failure:
            can[name] = False, failure.reason
    gpus = ", ".join(f"{gpu['name']} ({gpu['memory_mib']} MiB, driver {gpu['driver']})" for gpu in host.gpus)
    old = old_driver(BUILDS[0], host)
    warning = f". {old}: the newest releases take an older build if they have one, and else the CPU" * bool(old)
    can["cuda"] = bool(gpus) and not old, gpus + warning or "nvidia-smi lists no GPU"
    can |= {name: _engine(name, usable[0].machine) for name in families() if not ENGINES[name].remote}
    return {
        "tool": __version__,
        "machine": vars(host),
        "device": "cuda" if host.gpus else "cpu",
        "runtime": usable[0].name,
        "cache": {"path": str(cache.root), "free_bytes": shutil.disk_usage(cache.root).free},
        "can": {name: {"ok": ok, "detail": detail} for name, (ok, detail) in can.items()},
        **({"runs": _runs(spec, cache, listener or LogListener())} if spec else {}),
    }


def _runs(spec: Spec, cache: Cache, listener: Listener) -> dict[str, dict[str, Any]]:
    def detail(run: Run) -> str:
        kernels = f", with {run.kernels.description}" if run.kernels.description else ""
        return f"{run.failure.status}: {run.failure}" if run.failure else f"in {run.dtype} on {run.device}{kernels}"

    with open_executor(spec.file, cache, listener) as executor:
        runs = make_plan(spec, cache, executor, listener, lenient=True).runs
    return {run.label: {"ok": not run.failure, "detail": detail(run)} for run in runs}


def _engine(name: str, machine: Machine) -> tuple[bool, str]:
    if ENGINES[name].serving and machine.system != "Linux":
        return False, "it has wheels for Linux only"
    if machine.gpus:
        return True, "on the GPU" + ", in the releases that the driver allows" * bool(old_driver(BUILDS[0], machine))
    if any(rule.kernels for rule in quirks().applying({families()[name].package: None}, "cpu")):
        if "avx2" not in machine.cpu_features:
            return False, "on the CPU it needs x86-64 with AVX2"
        if not machine.compiler:
            return False, "on the CPU it needs g++ 12 or later"
    return True, "on the CPU"


def use_gpus(gpus: str) -> None:
    """Narrows this process's CUDA_VISIBLE_DEVICES, which all jobs go by, to GPUs such as `0,2`."""
    listing = nvidia_smi()
    allowed = visible_rows(listing, os.environ.get("CUDA_VISIBLE_DEVICES"))
    for name in gpus.split(","):
        if not any(row in allowed for row in visible_rows(listing, name)):
            numbers = ", ".join(row[0] for row in allowed) or "none"
            raise InputError(f"--gpus: there is no visible GPU `{name}`. Visible: {numbers}.")
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(row[0] for row in visible_rows(listing, gpus))


def base_image(*, again: bool = False, listener: Listener | None = None) -> str:
    """Makes a Docker base image without a registry, and returns its name. One that exists is kept, unless `again`."""
    # Docker's SDK takes a while to import.
    from lora_parity.envs.runtimes.images import make_base_image

    return make_base_image(Cache.default(), listener or LogListener(), again=again)
