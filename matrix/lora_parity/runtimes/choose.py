"""Settles `runtime: auto`."""

from __future__ import annotations

from collections.abc import Iterable

from lora_parity.cache import Cache
from lora_parity.errors import JobError, RunFailure
from lora_parity.events import Listener
from lora_parity.runtimes.base import Runtime
from lora_parity.runtimes.machine import Machine
from lora_parity.runtimes.venv import VenvRuntime


def choose_runtime(
    asked: str,
    cache: Cache,
    host: Machine,
    listener: Listener,
    *,
    gpu: bool,
    base_image: str | None = None,
    cuda_image: str | None = None,
    pythons: Iterable[str] = (),
    refresh: bool = False,
) -> Runtime:
    """`pythons` are those that the spec names: Docker is chosen only if it can serve them all."""
    if asked != "venv":
        # The SDK takes a while to import.
        from lora_parity.runtimes.docker import DockerRuntime

        try:
            runtime = DockerRuntime(
                cache, host, listener, base_image=base_image, cuda_image=cuda_image, gpu=gpu, refresh=refresh
            )
            for python in pythons if asked == "auto" else ():
                runtime.base(python)
            return runtime
        except RunFailure as failure:
            if asked == "docker":
                raise JobError(f"The runtime is docker, but {failure}. `--runtime venv` needs no Docker.") from failure
            listener.note(f"Using venvs, not Docker: {failure}.")
    return VenvRuntime(cache, host, listener)
