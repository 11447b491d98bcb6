"""Gives each run an actor on one of the cluster's nodes, and drives its engine from here."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

from lora_parity.core.cache import Cache
from lora_parity.core.errors import RunFailure
from lora_parity.core.events import Listener
from lora_parity.envs.runtimes.base import Halted
from lora_parity.runner.cluster import joined
from lora_parity.runner.cluster.actor import Actor, Answer, Arguments, NodeMethod
from lora_parity.runner.cluster.members import ClusterMember, NodesRuntime, find_members, live_nodes
from lora_parity.runner.cluster.node import Node
from lora_parity.runner.cluster.transfers import FolderTransfer, run_for_node
from lora_parity.runner.plan import Plan, Run
from lora_parity.runner.process import begin_log
from lora_parity.runner.scheduler import Host, ResourceRequest, Scheduler
from lora_parity.runner.worker import HostLost
from lora_parity.spec.schema import SpecFile
from lora_parity_harness.protocol import MOST_THREADS, Record
from lora_parity_harness.requests import AnyRequest


class RayExecutor:
    """Runs engines on the nodes of a Ray cluster. `worker.Executor` explains its methods."""

    def __init__(self, file: SpecFile, cache: Cache, listener: Listener, *, refresh: bool = False) -> None:
        self._file = file
        self._cache = cache
        self._refresh = refresh
        self._connection = contextlib.ExitStack()
        self._settled: tuple[NodesRuntime, str] | None = None
        self._actors: set[Actor] = set()
        self._closed = False
        self.listener = listener
        #: The nodes in use, by their ids, which are also the names of the scheduler's hosts.
        self.members: dict[str, ClusterMember] = {}
        self.scheduler = Scheduler(file.jobs)
        self.unhindered_engines = 1
        # An actor keeps its cores for as long as it lives.
        self.keeps_idle_engines = False

    def settle(self, pythons: Collection[str]) -> tuple[NodesRuntime, str]:
        if self._settled is not None:
            return self._settled
        with self.listener.step("finding the nodes of the Ray cluster"):
            self._connection.enter_context(joined())
            offline = self._cache.offline
            members = find_members(self._file, pythons, self.listener, offline=offline, refresh=self._refresh)
        self.members = {member.actor.node_id: member for member in members}
        self._actors = {member.actor for member in members}
        self.scheduler.hosts = [member.as_host() for member in members]
        self.unhindered_engines = self.scheduler.width

        facts = members[0].facts
        self._settled = NodesRuntime(members), facts.device
        # The actors of the runs must not choose anew.
        self._file = self._file.model_copy(update={"runtime": facts.runtime, "device": facts.device})
        self.listener.note(f"Nodes: {len(members)}. Runs at once: {self.scheduler.width}.")
        return self._settled

    def process(self, plan: Plan, run: Run, log: Path) -> RemoteProcess:
        return RemoteProcess(self, plan, run, log)

    def make_ready(self, plan: Plan, runs: Callable[[], list[Run]], *, ahead: bool) -> None:
        """Fetches every model on the driver, so that nodes need neither the hub nor a token."""
        for run in runs():
            source = run.model if run.loads_weights else run.tokenizer
            source.folder()

    def check_open(self) -> None:
        """Raises Halted once the executor is closed, which ends the threads of the runs."""
        if self._closed:
            raise Halted

    def start_actor(self, host: Host, needed: ResourceRequest) -> Actor:
        """Returns a new actor on that host, for which Ray sets aside what one run needs."""
        self.check_open()
        cores = min(MOST_THREADS, self.members[host.name].resources["CPU"] / host.engines)
        resources = {
            # Ray takes a fraction only if it is below 1.
            "num_cpus": int(cores) if cores >= 1 else cores,
            "num_gpus": needed.gpus,
            "memory": min(needed.memory, host.memory),
        }
        actor = Actor(host.name, self._file, resources, offline=self._cache.offline)
        self._actors.add(actor)
        return actor

    def end_actor(self, actor: Actor, *, lost: bool = False) -> None:
        """Ends an actor, unless another thread has done so."""
        with contextlib.suppress(KeyError):
            self._actors.remove(actor)
            actor.end(lost=lost)

    def is_alive(self, host: Host) -> bool:
        """Returns whether a node is alive. Ray can take a while to declare one dead, so the node is asked too."""
        with contextlib.suppress(HostLost):
            self.members[host.name].actor.call(Node.has, "")
            return host.name in live_nodes()
        return False

    def close(self) -> None:
        self._closed = True
        with self._connection:
            for actor in list(self._actors):
                self.end_actor(actor)


class RemoteProcess:
    """One run's engine on a node, with a copy of its log on the driver. `worker.Process` explains its steps."""

    def __init__(self, executor: RayExecutor, plan: Plan, run: Run, log: Path) -> None:
        self._executor = executor
        self._plan = plan
        self._run = run
        self._log = log
        self._log_begun = False
        #: Where the engine is, while it has a node.
        self._placement: tuple[Host, Actor] | None = None

    def prepare(self) -> None:
        if not self._log_begun:
            begin_log(self._run, self._log)
            self._log_begun = True

    def move_to(self, host: Host) -> None:
        """Starts an actor on the node, sends it the files that it lacks, and has it build the environment."""
        plan = self._plan
        executor = self._executor
        lock = self._run.lock
        assert lock
        run, transfers = run_for_node(plan.cache, self._run, executor.members[host.name].facts.cache_root)
        actor = executor.start_actor(host, ResourceRequest.of(plan, run))
        self._placement = host, actor
        with executor.listener.step(f"{run.label}: building the environment on node {host.name[:8]}"):
            for transfer in transfers:
                self._send(transfer)
            spec_without_cases = dataclasses.replace(plan.spec, cases=[], task=None)
            base = plan.runtime.base(lock.target.python)
            with self._copying_log():
                self._call(Node.prepare, spec_without_cases, plan.context, run, base, self._log.name)

    def start(self) -> Record:
        with self._copying_log():
            return self._call(Node.start)

    def ask(self, request: AnyRequest, title: str, on_progress: Callable[[int], None]) -> Record:
        with self._copying_log():
            record = self._call(Node.ask, request, title)
        on_progress(len(record.items))
        return record

    def stop(self) -> None:
        if self._placement:
            _, actor = self._placement
            self._executor.end_actor(actor)
        self._placement = None

    def _send(self, transfer: FolderTransfer) -> None:
        """Sends a folder to the node, unless it has that already."""
        if self._call(Node.has, transfer.path):
            return
        for name, chunk in transfer.chunks():
            self._call(Node.receive, transfer.path, name, chunk)
        self._call(Node.keep, transfer.path)

    @contextlib.contextmanager
    def _copying_log(self) -> Iterator[None]:
        """Adds to the driver's log what the node has logged during the block, however that ends."""
        try:
            yield
        finally:
            # An answer counts even if its node is lost right after it.
            with contextlib.suppress(HostLost, RunFailure), self._log.open("ab") as file:
                file.write(self._call(Node.new_log))

    def _call(self, method: NodeMethod[Arguments, Answer], *args: Arguments.args, **kwargs: Arguments.kwargs) -> Answer:
        """Calls the run's actor. If that is lost together with its node, no other run is sent there."""
        self._executor.check_open()
        if self._placement is None:
            raise HostLost("its node was lost")
        host, actor = self._placement
        try:
            return actor.call(method, *args, **kwargs)
        except HostLost:
            self._executor.check_open()
            self._placement = None
            self._executor.end_actor(actor, lost=True)
            if not self._executor.is_alive(host):
                self._executor.scheduler.drop(host)
            raise
