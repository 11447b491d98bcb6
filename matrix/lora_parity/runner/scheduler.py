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
    #: Bytes of the host's memory, beside the GPUs' own.
    memory: int = 0
    #: The torch layer of its environment. A host that has that already is preferred.
    torch: str = ""
    #: Whether it must have its host to itself.
    alone: bool = False
    #: Whether it has run beside another. The scheduler sets this.
    crowded: bool = False

    @classmethod
    def of(cls, plan: Plan, run: Run) -> ResourceRequest:
        """Returns what that run needs. Two runs would share the batches of a running server, so those go alone."""
        assert run.lock
        parameters = run.model.parameters
        gpus = 0
        if run.device == "cuda" and run.weights:
            gpus = gpus_needed(run.variant, run.dtype, parameters, plan.runtime.machine, run.device)
        memory = memory_needed(run.variant, parameters if run.weights else 0, run.device)
        return cls(gpus, memory, torch_layer(run.lock), alone=bool(run.url))


@dataclass(eq=False)
class Host:
    """A machine, with the runs that it has now."""

    name: str
    #: How many engines it can run at once.
    engines: int
    gpus: int
    memory: int
    #: The torch layers that it has.
    torches: set[str] = field(default_factory=set)
    running: list[ResourceRequest] = field(default_factory=list)

    def has_room(self, needed: ResourceRequest) -> bool:
        """Returns whether one more run can start here now.

        Memory is only estimated, so an empty host takes any run that it has the GPUs for.
        """
        requests = [needed, *self.running]
        if sum(request.gpus for request in requests) > self.gpus:
            return False
        if not self.running:
            return True
        if any(request.alone for request in requests):
            return False
        return len(requests) <= self.engines and sum(request.memory for request in requests) <= self.memory


class Scheduler:
    """Gives runs their hosts in the order that they ask, so that one that needs much is not passed over for ever."""

    def __init__(self, jobs: int | None = None) -> None:
        self._jobs = jobs
        self._changed = threading.Condition()
        self._waiting: list[ResourceRequest] = []
        self.hosts: list[Host] = []

    @property
    def width(self) -> int:
        """The most engines that may run at once, on all hosts together."""
        room = sum(host.engines for host in self.hosts)
        return min(room, self._jobs or room)

    def drop(self, host: Host) -> None:
        """Takes a lost host out of use."""
        with self._changed:
            self.hosts = [other for other in self.hosts if other is not host]
            self._changed.notify_all()

    def _host_for(self, needed: ResourceRequest) -> Host | None:
        """Returns the best host for a waiting run, or None for now. Raises RunFailure if no host would do."""
        if not any(needed.gpus <= host.gpus for host in self.hosts):
            raise RunFailure("not_run", "no node that could run it is left")
        is_next = needed is self._waiting[0]
        engines_running = sum(len(host.running) for host in self.hosts)
        if not is_next or engines_running >= self.width:
            return None

        def cost(host: Host) -> tuple[bool, int]:
            lacks_torch = needed.torch not in host.torches
            return lacks_torch, len(host.running)

        hosts_with_room = [host for host in self.hosts if host.has_room(needed)]
        return min(hosts_with_room, key=cost, default=None)

    @contextlib.contextmanager
    def admitted(self, needed: ResourceRequest) -> Iterator[Host]:
        """Waits until a host has room for a run, and yields that host. The run has its place until the block ends."""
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
            if len(host.running) > 1:
                for request in host.running:
                    request.crowded = True
        try:
            yield host
        finally:
            with self._changed:
                host.running.remove(needed)
                self._changed.notify_all()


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
