"""Runtimes build a lock into an environment, and start the harness in it. `table` lists them."""

import itertools
from collections.abc import Collection

from lora_parity.core.cache import Cache
from lora_parity.core.errors import JobError, RunFailure
from lora_parity.core.events import Listener
from lora_parity.core.runtimes import HOST_RUNTIME, RUNTIMES
from lora_parity.envs.runtimes.base import Runtime, RuntimeOptions, host_machine
from lora_parity.envs.runtimes.ledger import sweep
from lora_parity.envs.runtimes.table import RUNTIME_CLASSES
from lora_parity.spec.schema import SpecFile


def _names_own_programs(file: SpecFile) -> bool:
    entries = filter(None, (file.reference, *file.matrix))
    return any(environment.programs for entry in entries for environment in entry.environment)


def choose_runtime(
    file: SpecFile, cache: Cache, listener: Listener, pythons: Collection[str] = (), *, refresh: bool = False
) -> tuple[Runtime, str]:
    """Returns the runtime and the device for a spec, after clearing away what killed invocations left behind.

    `runtime: auto` takes the first runtime that works here and has all of `pythons`, which are those that the spec
    names. The last runtime is taken even if it lacks one. The user's own programs can run only on the host.
    """
    sweep(cache)
    host = host_machine()
    device = file.device
    if device == "auto":
        device = "cuda" if host.gpus else "cpu"
    options = RuntimeOptions(
        gpu=device == "cuda" and bool(host.gpus),
        refresh=refresh,
        base_image=file.base_image,
        cuda_image=file.cuda_image,
    )
    candidates = list(RUNTIMES) if file.runtime == "auto" else [file.runtime]
    if file.runtime == "auto" and _names_own_programs(file):
        candidates = [HOST_RUNTIME]

    def open_runtime(name: str) -> Runtime:
        runtime_class = RUNTIME_CLASSES[name]()
        return runtime_class(cache, host, listener, options)

    for candidate, fallback in itertools.pairwise(candidates):
        try:
            runtime = open_runtime(candidate)
            for python in pythons:
                runtime.base(python)
            return runtime, device
        except RunFailure as failure:
            listener.note(f"Using {RUNTIMES[fallback].title}, not {RUNTIMES[candidate].title}: {failure}.")
    try:
        return open_runtime(candidates[-1]), device
    except RunFailure as failure:
        raise JobError(
            f"The runtime is {file.runtime}, but {failure}. `--runtime venv` needs only Python."
        ) from failure
