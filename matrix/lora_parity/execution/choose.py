"""Opens the executor that a spec asks for."""

from __future__ import annotations

import contextlib
from contextlib import AbstractContextManager

from lora_parity.cache import Cache
from lora_parity.events import Listener
from lora_parity.execution.executor import Executor
from lora_parity.execution.local import LocalExecutor
from lora_parity.spec.schema import SpecFile


def open_executor(
    file: SpecFile, cache: Cache, listener: Listener, *, refresh: bool = False
) -> AbstractContextManager[Executor]:
    if file.executor == "local":
        return contextlib.closing(LocalExecutor(file, cache, listener, refresh=refresh))
    from lora_parity.execution.cluster.joining import set_up_ray

    set_up_ray()
    from lora_parity.execution.cluster.executor import RayExecutor

    return contextlib.closing(RayExecutor(file, cache, listener, refresh=refresh))
