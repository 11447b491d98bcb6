"""Runtimes build a lock into an environment, and start the harness in it. `core.runtimes` lists them."""

import itertools
from collections.abc import Collection

from lora_parity.core.cache import Cache
from lora_parity.core.errors import JobError, RunFailure
from lora_parity.core.events import Listener
from lora_parity.core.runtimes import RUNTIMES
from lora_parity.envs.runtimes.base import Runtime, RuntimeOptions, host_machine
from lora_parity.envs.runtimes.ledger import sweep
from lora_parity.spec.schema import SpecFile


def choose_runtime(
    file: SpecFile, cache: Cache, listener: Listener, pythons: Collection[str] = (), *, refresh: bool = False
) -> tuple[Runtime, str]:
    """With the device. `pythons` are those that the spec names: `auto` passes over a runtime that lacks one."""
    sweep(cache)
    host = host_machine()
    device = file.device if file.device != "auto" else "cuda" if host.gpus else "cpu"
    options = RuntimeOptions(device == "cuda" and bool(host.gpus), refresh, file.base_image, file.cuda_image)
    rows = list(RUNTIMES.values()) if file.runtime == "auto" else [RUNTIMES[file.runtime]]
    for row, next_row in itertools.pairwise(rows):
        try:
            runtime: Runtime = row.load()(cache, host, listener, options)
            for python in pythons:
                runtime.base(python)
            return runtime, device
        except RunFailure as failure:
            listener.note(f"Using {next_row.title}, not {row.title}: {failure}.")
    try:
        return rows[-1].load()(cache, host, listener, options), device
    except RunFailure as failure:
        raise JobError(
            f"The runtime is {file.runtime}, but {failure}. `--runtime venv` needs only Python."
        ) from failure
