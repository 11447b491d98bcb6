"""Gives each run GPUs of its own, among those that are visible and that nobody else is using."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Iterator

from lora_parity.cache import Cache
from lora_parity.errors import RunFailure
from lora_parity.events import Listener
from lora_parity.runtimes.base import Gpu
from lora_parity_harness.probe import nvidia_smi, visible_rows

#: A desktop takes about this much of a GPU.
IDLE_MIB = 1024
#: How long memory may stay in use: the last run's takes a moment to come free.
PATIENCE_SECONDS = 30.0
PAUSE_SECONDS = 1.0


@contextlib.contextmanager
def allotted(cache: Cache, count: int, listener: Listener) -> Iterator[list[Gpu]]:
    """Waits for other invocations of this tool, but not for other programs. Empty for a MIG slice, which is ours."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible and visible.startswith("MIG-"):
        yield []
        return
    deadline, told = time.monotonic() + PATIENCE_SECONDS, False
    while True:
        with contextlib.ExitStack() as held:
            free, ours, busy = _take(cache, count, visible, held)
            if len(free) == count:
                yield free
                return
        if len(free) + ours >= count:
            deadline = time.monotonic() + PATIENCE_SECONDS
        if time.monotonic() >= deadline:
            used = f": other programs are using GPU {', '.join(busy)}" if busy else ""
            raise RunFailure("skipped", f"it needs {count} free GPU{'s' * (count > 1)} and finds {len(free)}{used}")
        if not told:
            listener.note("Waiting for a free GPU.")
        told = True
        time.sleep(PAUSE_SECONDS)


def _take(
    cache: Cache, count: int, visible: str | None, held: contextlib.ExitStack
) -> tuple[list[Gpu], int, list[str]]:
    """Those that are now held; how many this tool holds elsewhere; and the indexes of those in other use."""
    rows = visible_rows(nvidia_smi("memory.used"), visible)
    free: list[Gpu] = []
    ours, busy = 0, []
    for index, uuid, name, _, used in rows:
        if len(free) == count or name != rows[0][2]:
            continue
        with contextlib.ExitStack() as trying:
            if not trying.enter_context(cache.if_free(uuid)):
                ours += 1
            elif used.isdigit() and int(used) > IDLE_MIB:
                busy.append(index)
            else:
                free.append(Gpu(index, uuid))
                held.push(trying.pop_all())
    return free, ours, busy
