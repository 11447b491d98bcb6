"""Lets engines start as far as GPUs, cores and memory allow, and gives each run GPUs of its own."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

from lora_parity.core.cache import Cache
from lora_parity.core.errors import RunFailure
from lora_parity.core.events import Listener
from lora_parity.envs.runtimes.base import Gpu
from lora_parity.envs.runtimes.ledger import torch_layer
from lora_parity.runner.devices import gpus_needed, memory_needed
from lora_parity.runner.plan import Plan, Run
from lora_parity_harness.probe import nvidia_smi, visible_rows


@dataclass(eq=False)
class ResourceRequest:
    """What one run needs of a host."""

    gpus: int = 0
    #: Bytes, beside the GPUs' own.
    memory: int = 0
    torch: str = ""
    #: Whether it must have its host to itself.
    alone: bool = False
    #: Set once it has run beside another.
    crowded: bool = False

    @classmethod
    def of(cls, plan: Plan, run: Run) -> ResourceRequest:
        """Two runs at once would share the batches of a running server, so each of those goes alone."""
        assert run.lock
        size, machine = run.model.parameters, plan.runtime.machine
        on_gpu = run.device == "cuda" and run.weights
        gpus = gpus_needed(run.variant, run.dtype, size, machine, run.device) if on_gpu else 0
        memory = memory_needed(run.variant, size if run.weights else 0, run.device)
        return cls(gpus, memory, torch_layer(run.lock), alone=bool(run.url))


@dataclass(eq=False)
class Host:
    """A machine, with the runs that it has now."""

    name: str
    engines: int
    gpus: int
    memory: int
    #: The torch layers that it has.
    torches: set[str] = field(default_factory=set)
    running: list[ResourceRequest] = field(default_factory=list)

    def has_room(self, needed: ResourceRequest) -> bool:
        """Memory is only estimated, so an empty host takes any run that it has the GPUs for."""
        every = [needed, *self.running]
        return sum(n.gpus for n in every) <= self.gpus and (
            not self.running
            or (
                len(every) <= self.engines
                and sum(n.memory for n in every) <= self.memory
                and not any(n.alone for n in every)
            )
        )


class Scheduler:
    """First come, first served, so that a run that needs much is not passed over for ever."""

    def __init__(self, jobs: int | None = None) -> None:
        self._jobs = jobs
        self._changed = threading.Condition()
        self._waiting: list[ResourceRequest] = []
        self.hosts: list[Host] = []

    @property
    def width(self) -> int:
        """The most engines at once."""
        room = sum(host.engines for host in self.hosts)
        return min(room, self._jobs or room)

    def drop(self, host: Host) -> None:
        with self._changed:
            self.hosts = [other for other in self.hosts if other is not host]
            self._changed.notify_all()

    def _host_for(self, needed: ResourceRequest) -> Host | None:
        if not any(needed.gpus <= host.gpus for host in self.hosts):
            raise RunFailure("not_run", "no node that could run it is left")
        if needed is not self._waiting[0] or sum(len(host.running) for host in self.hosts) >= self.width:
            return None
        free = [host for host in self.hosts if host.has_room(needed)]
        return min(free, key=lambda host: (needed.torch not in host.torches, len(host.running)), default=None)

    @contextlib.contextmanager
    def admitted(self, needed: ResourceRequest) -> Iterator[Host]:
        with self._changed:
            self._waiting.append(needed)
            try:
                while (host := self._host_for(needed)) is None:
                    self._changed.wait()
            finally:
                self._waiting.remove(needed)
                self._changed.notify_all()
            host.running.append(needed)
            host.torches.add(needed.torch)
            for other in host.running:
                other.crowded |= len(host.running) > 1
        try:
            yield host
        finally:
            with self._changed:
                host.running.remove(needed)
                self._changed.notify_all()


#: A GPU with less in use is idle. One that drives a desktop has more, and is taken up to this share of its memory.
IDLE_MIB, DESKTOP_SHARE = 512, 0.3
#: How long memory may stay in use: the last run's takes a moment to come free.
PATIENCE_SECONDS = 30.0
PAUSE_SECONDS = 1.0


@contextlib.contextmanager
def allotted(cache: Cache, count: int, listener: Listener) -> Iterator[list[Gpu]]:
    """Waits for other invocations of this tool, but not for other programs."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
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
    # Idle ones come first, in their own order.
    for index, uuid, name, *memory in sorted(rows, key=lambda row: row[4].isdigit() and int(row[4]) > IDLE_MIB):
        total, used = (int(mib) if mib.isdigit() else 0 for mib in memory)
        if len(free) == count or name != rows[0][2]:
            continue
        with contextlib.ExitStack() as trying:
            if not trying.enter_context(cache.if_free(uuid.replace("/", "-"))):
                ours += 1
            elif used > max(2 * IDLE_MIB, DESKTOP_SHARE * total):
                busy.append(index)
            else:
                free.append(Gpu(index, uuid, 1 - used / total if total and used > IDLE_MIB else None))
                held.push(trying.pop_all())
    return free, ours, busy
