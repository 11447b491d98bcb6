"""Turns a plan into records: finds each in the store, or has the harness make it, here or on Ray."""

import contextlib
from contextlib import AbstractContextManager

from lora_parity.core.cache import Cache
from lora_parity.core.events import Listener
from lora_parity.runner.local import LocalExecutor
from lora_parity.runner.worker import Executor
from lora_parity.spec.schema import SpecFile


def open_executor(
    file: SpecFile, cache: Cache, listener: Listener, *, refresh: bool = False
) -> AbstractContextManager[Executor]:
    """Returns the executor that the spec names, for a `with` block whose end stops all its engines."""
    if file.executor == "local":
        return contextlib.closing(LocalExecutor(file, cache, listener, refresh=refresh))

    # Ray is optional, and its variables must be set before it is imported.
    from lora_parity.runner.cluster import set_up_ray

    set_up_ray()
    from lora_parity.runner.cluster.executor import RayExecutor

    return contextlib.closing(RayExecutor(file, cache, listener, refresh=refresh))
