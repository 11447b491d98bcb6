"""What this machine can run."""

from __future__ import annotations

import shutil
from typing import Any

from lora_parity import __version__
from lora_parity.cache import Cache
from lora_parity.environments.index import Index
from lora_parity.environments.uv import Uv
from lora_parity.errors import JobError, RunFailure
from lora_parity.events import Listener, Silent
from lora_parity.runtimes.docker import DockerRuntime
from lora_parity.runtimes.machine import Machine, host_machine


def examine(listener: Listener | None = None) -> dict[str, Any]:
    """Each entry of `can` is `{"ok": bool, "detail": text}`."""
    cache = Cache.default()
    host = inside = host_machine(cache)
    try:
        docker = DockerRuntime(cache, host, listener or Silent(), base_image=None, gpu=bool(host.gpus), refresh=True)
        inside = docker.machine
        containers = (True, f"the base image has Python {inside.python} and glibc {inside.glibc}")
    except RunFailure as failure:
        containers = (False, failure.reason)
    try:
        found = bool(Index(cache).releases("peft", current=True))
        index = (found, "it answers" if found else "it answers, but has no peft")
    except JobError as error:
        index = (False, str(error))
    gpus = ", ".join(f"{gpu['name']} ({gpu['memory_mib']} MiB, driver {gpu['driver']})" for gpu in host.gpus)
    can = {
        "index": index,
        "venv": (True, f"{Uv(cache).call('--version').strip()} on Python {host.python}"),
        "docker": containers,
        "cuda": (bool(gpus), gpus or "nvidia-smi lists no GPU"),
        **_engines(inside),
    }
    return {
        "tool": __version__,
        "machine": vars(host),
        "device": "cuda" if host.gpus else "cpu",
        "runtime": "docker" if containers[0] else "venv",
        "cache": {"path": str(cache.root), "free_bytes": shutil.disk_usage(cache.root).free},
        "can": {name: {"ok": ok, "detail": detail} for name, (ok, detail) in can.items()},
    }


def _engines(machine: Machine) -> dict[str, tuple[bool, str]]:
    on = "on the GPU" if machine.gpus else "on the CPU"
    engines = dict.fromkeys(("hf", "vllm", "sglang"), (True, on))
    if machine.system != "Linux":
        return engines | dict.fromkeys(("vllm", "sglang"), (False, "it has wheels for Linux only"))
    if not machine.gpus:
        if "avx2" not in machine.cpu_features:
            engines["vllm"] = (False, "on the CPU it needs x86-64 with AVX2")
        elif not machine.compiler:
            engines["vllm"] = (False, "on the CPU it needs g++ 12 or later")
    return engines
