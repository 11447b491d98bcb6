"""Finds out what this machine can run, and prepares it."""

import os
import shutil
from typing import Any

from lora_parity import __version__
from lora_parity.core.cache import Cache
from lora_parity.core.engines import ENGINES, families
from lora_parity.core.errors import InputError, JobError, RunFailure
from lora_parity.core.events import Listener, LogListener
from lora_parity.core.runtimes import RUNTIMES
from lora_parity.envs.index import Index
from lora_parity.envs.quirks import quirks
from lora_parity.envs.runtimes.base import Machine, Runtime, RuntimeOptions, host_machine
from lora_parity_harness.probe import nvidia_smi, visible_rows


def doctor(*, listener: Listener | None = None) -> dict[str, Any]:
    """What this machine can run. Each entry of `can` is `{"ok": bool, "detail": text}`."""
    cache = Cache.default()
    host = host_machine()
    try:
        found = bool(Index(cache).releases("peft", current=True))
        can = {"index": (found, "it answers" if found else "it answers, but has no peft")}
    except JobError as error:
        can = {"index": (False, str(error))}
    usable: list[Runtime] = []
    for name, row in RUNTIMES.items():
        try:
            usable.append(
                row.load()(cache, host, listener or LogListener(), RuntimeOptions(bool(host.gpus), refresh=True))
            )
            can[name] = True, usable[-1].summary()
        except RunFailure as failure:
            can[name] = False, failure.reason
    gpus = ", ".join(f"{gpu['name']} ({gpu['memory_mib']} MiB, driver {gpu['driver']})" for gpu in host.gpus)
    can["cuda"] = bool(gpus), gpus or "nvidia-smi lists no GPU"
    can |= {name: _engine(name, usable[0].machine) for name in families() if not ENGINES[name].remote}
    return {
        "tool": __version__,
        "machine": vars(host),
        "device": "cuda" if host.gpus else "cpu",
        "runtime": usable[0].name,
        "cache": {"path": str(cache.root), "free_bytes": shutil.disk_usage(cache.root).free},
        "can": {name: {"ok": ok, "detail": detail} for name, (ok, detail) in can.items()},
    }


def _engine(name: str, machine: Machine) -> tuple[bool, str]:
    if ENGINES[name].serving and machine.system != "Linux":
        return False, "it has wheels for Linux only"
    if machine.gpus:
        return True, "on the GPU"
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
