"""Lets engines start as far as GPUs, cores and memory allow."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

from lora_parity.core.errors import RunFailure
from lora_parity.envs.runtimes.ledger import torch_layer_key
from lora_parity.runner.devices import gpus_needed, memory_needed
from lora_parity.runner.plan import Plan, Run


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
        if run.device == "cuda" and run.loads_weights:
            gpus = gpus_needed(run.variant, run.dtype, parameters, plan.runtime.machine, run.device)
        memory = memory_needed(run.variant, parameters if run.loads_weights else 0, run.device)
        needs_all_cores = not gpus and parameters > run.variant.engine_row.most_parameters_beside_others
        return cls(gpus, memory, torch_layer_key(run.lock), alone=bool(run.url or needs_all_cores))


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
    #: The engines that are alive with nothing to do, each with the function that ends it. They take only memory.
    idle: dict[ResourceRequest, Callable[[], None]] = field(default_factory=dict)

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

    def end_idle_engines(self) -> bool:
        """Ends the idle engines, and returns whether there were any."""
        endings = list(self.idle.values())
        self.idle.clear()
        for end in endings:
            end()
        return bool(endings)

    def is_short_of_memory(self) -> bool:
        return sum(request.memory for request in (*self.running, *self.idle)) > self.memory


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

    def fit_together(self, requests: list[ResourceRequest]) -> bool:
        """Returns whether some host, if it were empty, could take all of these runs at once."""
        last, *others = requests
        return any(replace(host, running=others).has_room(last) for host in self.hosts)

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
            if host.is_short_of_memory():
                host.end_idle_engines()
            if len(host.running) > 1:
                for request in host.running:
                    request.crowded = True
        try:
            yield host
        finally:
            with self._changed:
                host.running.remove(needed)
                self._changed.notify_all()

    @contextlib.contextmanager
    def idling(self, host: Host, held: ResourceRequest, end: Callable[[], None]) -> Iterator[None]:
        """Notes an idle engine until the block ends. If a run needs its memory meanwhile, `end` is called."""
        with self._changed:
            host.idle[held] = end
        try:
            yield
        finally:
            with self._changed:
                host.idle.pop(held, None)

    def end_idle_engines(self) -> bool:
        """Ends the idle engines of all hosts, and returns whether there were any."""
        with self._changed:
            ended = [host.end_idle_engines() for host in self.hosts]
        return any(ended)
