"""Gives each run GPUs of its own, which neither other runs of this tool nor other programs are using."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

from lora_parity.core.cache import Cache
from lora_parity.core.errors import RunFailure
from lora_parity.core.events import Listener
from lora_parity.envs.runtimes.base import Gpu
from lora_parity_harness.probe import nvidia_smi, visible_rows

#: A GPU with no more memory in use than this is idle.
IDLE_MIB = 512
#: A GPU that drives a desktop has more in use. It is still taken, if that is at most this share of its memory.
DESKTOP_SHARE = 0.3
#: How long to wait for memory that is in use, since the last run's takes a moment to come free.
PATIENCE_SECONDS = 30.0
PAUSE_SECONDS = 1.0


@dataclass(frozen=True)
class ListedGpu:
    """A GPU as nvidia-smi lists it now. A figure that it doesn't give is 0."""

    index: str
    uuid: str
    name: str
    total_mib: int
    used_mib: int

    @property
    def idle(self) -> bool:
        return self.used_mib <= IDLE_MIB

    @property
    def busy(self) -> bool:
        """Whether so much of its memory is in use that another program must be computing on it."""
        return self.used_mib > max(2 * IDLE_MIB, DESKTOP_SHARE * self.total_mib)

    @property
    def free_share(self) -> float | None:
        """The share of its memory that an engine can have, or None if there is no need to hold the engine back."""
        if self.idle or not self.total_mib:
            return None
        return 1 - self.used_mib / self.total_mib


@dataclass
class GpuAllotment:
    """What one try at taking GPUs came to."""

    taken: list[Gpu] = field(default_factory=list)
    #: How many other runs of this tool hold, in any invocation.
    held_by_other_runs: int = 0
    #: The indexes of those that other programs are using.
    busy: list[str] = field(default_factory=list)


@contextlib.contextmanager
def allotted(cache: Cache, count: int, listener: Listener) -> Iterator[list[Gpu]]:
    """Yields `count` GPUs of one kind, which no other run gets until the block ends.

    It waits as long as it takes for other runs of this tool, but raises RunFailure if other programs keep the GPUs.
    """
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    deadline = time.monotonic() + PATIENCE_SECONDS
    has_told = False
    while True:
        with contextlib.ExitStack() as file_locks:
            allotment = _take_gpus(cache, count, visible, file_locks)
            if len(allotment.taken) == count:
                yield allotment.taken
                return
        if len(allotment.taken) + allotment.held_by_other_runs >= count:
            deadline = time.monotonic() + PATIENCE_SECONDS
        if time.monotonic() >= deadline:
            raise _too_few_gpus(count, allotment)
        if not has_told:
            listener.note("Waiting for a free GPU.")
            has_told = True
        time.sleep(PAUSE_SECONDS)


def _too_few_gpus(count: int, allotment: GpuAllotment) -> RunFailure:
    noun = "GPUs" if count > 1 else "GPU"
    reason = f"it needs {count} free {noun} and finds {len(allotment.taken)}"
    if allotment.busy:
        reason += f": other programs are using GPU {', '.join(allotment.busy)}"
    return RunFailure("skipped", reason)


def _take_gpus(cache: Cache, count: int, visible: str | None, file_locks: contextlib.ExitStack) -> GpuAllotment:
    """Takes up to `count` GPUs without waiting, and adds the lock of each to `file_locks`."""
    allotment = GpuAllotment()
    for gpu in _candidate_gpus(visible):
        if len(allotment.taken) == count:
            break
        with contextlib.ExitStack() as file_lock:
            was_free = file_lock.enter_context(cache.if_free(gpu.uuid.replace("/", "-")))
            if not was_free:
                allotment.held_by_other_runs += 1
            elif gpu.busy:
                allotment.busy.append(gpu.index)
            else:
                allotment.taken.append(Gpu(gpu.index, gpu.uuid, gpu.free_share))
                file_locks.push(file_lock.pop_all())
    return allotment


def _candidate_gpus(visible: str | None) -> list[ListedGpu]:
    """Returns the visible GPUs of the first one's kind. Idle ones come first, in their own order."""
    gpus = []
    for index, uuid, name, total, used in visible_rows(nvidia_smi("memory.used"), visible):
        total_mib = int(total) if total.isdigit() else 0
        used_mib = int(used) if used.isdigit() else 0
        gpus.append(ListedGpu(index, uuid, name, total_mib, used_mib))
    of_first_kind = [gpu for gpu in gpus if gpu.name == gpus[0].name]
    return sorted(of_first_kind, key=lambda gpu: not gpu.idle)
