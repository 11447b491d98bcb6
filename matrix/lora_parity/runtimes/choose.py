"""Settles `device: auto` and `runtime: auto` for this machine."""

from __future__ import annotations

from collections.abc import Collection

from lora_parity.cache import Cache
from lora_parity.errors import JobError, RunFailure
from lora_parity.events import Listener
from lora_parity.runtimes.base import Runtime
from lora_parity.runtimes.leftovers import sweep
from lora_parity.runtimes.machine import host_machine
from lora_parity.runtimes.venv import VenvRuntime
from lora_parity.spec.schema import SpecFile


def choose_runtime(
    file: SpecFile, cache: Cache, listener: Listener, pythons: Collection[str] = (), *, refresh: bool = False
) -> tuple[Runtime, str]:
    """With the device. `pythons` are those that the spec names: Docker is chosen only if it can serve them all."""
    sweep(cache)
    host = host_machine(cache)
    device = file.device if file.device != "auto" else "cuda" if host.gpus else "cpu"
    if file.runtime != "venv":
        # The SDK takes a while to import.
        from lora_parity.runtimes.docker import DockerRuntime

        gpu = device == "cuda" and bool(host.gpus)
        try:
            runtime = DockerRuntime(
                cache, host, listener, base_image=file.base_image, cuda_image=file.cuda_image, gpu=gpu, refresh=refresh
            )
            for python in pythons if file.runtime == "auto" else ():
                runtime.base(python)
            return runtime, device
        except RunFailure as failure:
            if file.runtime == "docker":
                raise JobError(f"The runtime is docker, but {failure}. `--runtime venv` needs no Docker.") from failure
            listener.note(f"Using venvs, not Docker: {failure}.")
    return VenvRuntime(cache, host, listener), device
