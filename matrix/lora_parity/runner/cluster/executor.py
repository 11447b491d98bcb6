"""Finds the nodes that are alike, and gives each run an actor on one of them."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from lora_parity.core import events
from lora_parity.core.cache import Cache, digest
from lora_parity.core.errors import JobError, RunFailure
from lora_parity.core.events import Listener
from lora_parity.core.threads import side_by_side
from lora_parity.envs.lock import Layer, Lock
from lora_parity.envs.runtimes.base import Halted
from lora_parity.runner.cluster import joined
from lora_parity.runner.cluster.node import Node, NodeFacts, own_release, packed
from lora_parity.runner.plan import Plan, Run
from lora_parity.runner.scheduler import Host, ResourceRequest, Scheduler
from lora_parity.runner.worker import HostLost
from lora_parity.spec.schema import SpecFile
from lora_parity_harness.protocol import MOST_THREADS, Record
from lora_parity_harness.requests import AnyRequest

STOP_SECONDS = 30


class Actor:
    """Calls a node's actor, and words Ray's errors as this tool's. `resources` are what Ray sets aside for it."""

    def __init__(self, node: str, file: SpecFile, resources: dict[str, float], **flags: bool) -> None:
        self.node = node
        there = NodeAffinitySchedulingStrategy(node, soft=False)
        remote: Any = ray.remote(Node)
        self._handle = remote.options(scheduling_strategy=there, max_concurrency=2, **resources).remote(file, **flags)

    def call(self, method: str, *arguments: Any) -> Any:
        """Raises HostLost or RunFailure."""
        try:
            return ray.get(getattr(self._handle, method).remote(*arguments))
        except RayTaskError as error:
            if isinstance(error.cause, RunFailure):
                raise error.cause from None
            raise RunFailure("not_run", f"node {self.node[:8]} failed: {error.cause}") from error
        except RayError as error:
            cause = next((line for line in reversed(str(error).splitlines()) if "Error: " in line), "")
            raise HostLost(f"its worker on node {self.node[:8]} was lost{cause and f' ({cause[:200]})'}") from error

    def end(self, *, lost: bool = False) -> None:
        with contextlib.suppress(RayError):
            if not lost:
                ray.get(self._handle.stop.remote(), timeout=STOP_SECONDS)
        ray.kill(self._handle)


NODES_AT_ONCE = 32


@dataclass(frozen=True)
class ClusterMember:
    #: It asks for no resources, and answers the planner.
    actor: Actor
    facts: NodeFacts
    #: As Ray names them.
    resources: dict[str, float]

    @property
    def gpus(self) -> int:
        return int(self.resources.get("GPU", 0)) if self.facts.device == "cuda" else 0

    @property
    def kind(self) -> str:
        facts = self.facts
        hardware = facts.machine.hardware(facts.device) | {"gpus": facts.machine.gpus[:1] * bool(self.gpus)}
        return digest(facts.runtime, facts.device, facts.base, facts.machine.platform, hardware)


def live_nodes() -> dict[str, dict[str, float]]:
    nodes: list[dict[str, Any]] = ray.nodes()  # type: ignore[no-untyped-call]
    return {node["NodeID"]: node["Resources"] for node in nodes if node["Alive"] and node["Resources"].get("CPU")}


def find_members(file: SpecFile, pythons: Collection[str], listener: Listener, **flags: bool) -> list[ClusterMember]:
    """The group of alike nodes that has the most GPUs, or else cores. Its largest node comes first."""
    nodes = live_nodes()

    def join(node: str) -> ClusterMember | str:
        actor = Actor(node, file, {"num_cpus": 0}, **flags)
        try:
            found: NodeFacts = actor.call("facts", list(pythons))
            if found.release == own_release():
                return ClusterMember(actor, found, nodes[node])
            problem = f"it has lora-parity {found.release}, not {own_release()}"
        except (HostLost, RunFailure) as error:
            problem = str(error)
        actor.end()
        return f"Node {node[:8]} is left out: {problem}."

    kinds: dict[str, list[ClusterMember]] = defaultdict(list)
    for found in side_by_side(join, list(nodes), NODES_AT_ONCE):
        if isinstance(found, str):
            listener.note(found)
        else:
            kinds[found.kind].append(found)
    if not kinds:
        raise JobError("No node of the Ray cluster can run engines. Each needs CPUs, and this release of lora-parity.")
    *others, chosen = sorted(kinds.values(), key=lambda group: (_size(group), group[0].kind))
    for member in (member for group in others for member in group):
        listener.note(f"Node {member.actor.node[:8]} is left out: its hardware or Python is not that of the others.")
        member.actor.end()
    return sorted(chosen, key=lambda member: -member.gpus)


def _size(group: list[ClusterMember]) -> tuple[int, float]:
    return sum(member.gpus for member in group), sum(member.resources["CPU"] for member in group)


class NodesRuntime:
    """Any member that is left answers for all."""

    def __init__(self, members: list[ClusterMember]) -> None:
        self._members = members
        self.name = members[0].facts.runtime
        self.machine = members[0].facts.machine
        self._base = functools.cache(lambda python: str(self._ask("base", python)))

    def _ask(self, method: str, argument: object) -> Any:
        for member in self._members:
            try:
                return member.actor.call("describe", method, argument)
            except HostLost:
                continue
        raise RunFailure("not_run", "no node is left")

    def pythons(self) -> Sequence[str]:
        return self._members[0].facts.pythons

    def base(self, python: str) -> str:
        return self._base(python)

    def missing(self, lock: Lock) -> list[Layer]:
        return list(self._ask("missing", lock))


class RayExecutor:
    def __init__(self, file: SpecFile, cache: Cache, listener: Listener, *, refresh: bool = False) -> None:
        self._file = file
        self._cache = cache
        self._refresh = refresh
        self._connection = contextlib.ExitStack()
        self._settled: tuple[NodesRuntime, str] | None = None
        self._actors: set[Actor] = set()
        self._closed = False
        self.listener = listener
        self.members: dict[str, ClusterMember] = {}
        self.scheduler = Scheduler(file.jobs)
        self.probes = 1

    def settle(self, pythons: Collection[str]) -> tuple[NodesRuntime, str]:
        if self._settled is None:
            with self.listener.step("finding the nodes of the Ray cluster"):
                self._connection.enter_context(joined())
                found = find_members(
                    self._file, pythons, self.listener, offline=self._cache.offline, refresh=self._refresh
                )
            self.members = {member.actor.node: member for member in found}
            self._actors = {member.actor for member in found}
            self.scheduler.hosts = list(map(_host, found))
            self.probes = self.scheduler.width
            self._settled = NodesRuntime(found), found[0].facts.device
            self._file = self._file.model_copy(update={"runtime": found[0].facts.runtime, "device": self._settled[1]})
            self.listener.note(f"Nodes: {len(found)}. Runs at once: {self.scheduler.width}.")
        return self._settled

    def process(self, plan: Plan, run: Run, log: Path) -> RemoteProcess:
        return RemoteProcess(self, plan, run, log)

    def make_ready(self, plan: Plan, runs: Callable[[], list[Run]], *, ahead: bool) -> None:
        """The driver fetches every model, so that nodes need neither the hub nor a token."""
        for run in runs():
            (run.model if run.weights else run.tokenizer).folder()

    def check_open(self) -> None:
        if self._closed:
            raise Halted

    def start_actor(self, host: Host, needed: ResourceRequest) -> Actor:
        self.check_open()
        cores = min(MOST_THREADS, self.members[host.name].resources["CPU"] / host.engines)
        resources = {
            "num_cpus": int(cores) or cores,
            "num_gpus": needed.gpus,
            "memory": min(needed.memory, host.memory),
        }
        actor = Actor(host.name, self._file, resources, offline=self._cache.offline)
        self._actors.add(actor)
        return actor

    def end_actor(self, actor: Actor, *, lost: bool = False) -> None:
        with contextlib.suppress(KeyError):
            self._actors.remove(actor)
            actor.end(lost=lost)

    def close(self) -> None:
        self._closed = True
        with self._connection:
            for actor in list(self._actors):
                self.end_actor(actor)


def _host(member: ClusterMember) -> Host:
    engines = member.gpus or max(1, int(member.resources["CPU"]) // MOST_THREADS)
    return Host(member.actor.node, engines, member.gpus, int(member.resources.get("memory", 0)), member.facts.torches)


class RemoteProcess:
    def __init__(self, executor: RayExecutor, plan: Plan, run: Run, log: Path) -> None:
        self._executor = executor
        self._plan = plan
        self._run = run
        self._log = log
        self._begun = False
        self._at: tuple[Host, Actor] | None = None

    def prepare(self) -> None:
        if not self._begun:
            self._log.parent.mkdir(parents=True, exist_ok=True)
            self._log.write_text("")
            events.log.info("%s: the log is %s", self._run.label, self._log)
            self._begun = True

    def move_to(self, host: Host) -> None:
        plan, executor, lock = self._plan, self._executor, self._run.lock
        assert lock
        run, transfers = packed(plan.cache, self._run, executor.members[host.name].facts.root)
        self._at = host, executor.start_actor(host, ResourceRequest.of(plan, run))
        with executor.listener.step(f"{run.label}: building the environment on node {host.name[:8]}"):
            for transfer in transfers:
                if not self._call("has", transfer.path):
                    for name, chunk in transfer.chunks():
                        self._call("receive", transfer.path, name, chunk)
                    self._call("keep", transfer.path)
            spec = dataclasses.replace(plan.spec, cases=[], task=None)
            self._logged("prepare", spec, plan.context, run, plan.runtime.base(lock.target.python), self._log.name)

    def start(self) -> Record:
        record: Record = self._logged("start")
        return record

    def ask(self, request: AnyRequest, what: str, on_progress: Callable[[int], None]) -> Record:
        record: Record = self._logged("ask", request, what)
        on_progress(len(record.items))
        return record

    def stop(self) -> None:
        if self._at:
            self._executor.end_actor(self._at[1])
        self._at = None

    def _logged(self, method: str, *arguments: Any) -> Any:
        try:
            return self._call(method, *arguments)
        finally:
            # An answer counts even if its node is lost right after it.
            with contextlib.suppress(HostLost, RunFailure), self._log.open("ab") as file:
                file.write(self._call("new_log"))

    def _call(self, method: str, *arguments: Any) -> Any:
        self._executor.check_open()
        if self._at is None:
            raise HostLost("its node was lost")
        host, actor = self._at
        try:
            return actor.call(method, *arguments)
        except HostLost:
            self._executor.check_open()
            self._at = None
            self._executor.end_actor(actor, lost=True)
            if not self._answers(host):
                self._executor.scheduler.drop(host)
            raise

    def _answers(self, host: Host) -> bool:
        """Ray can take a while to declare a node dead, so its other actor is asked too."""
        with contextlib.suppress(HostLost):
            self._executor.members[host.name].actor.call("has", "")
            return host.name in live_nodes()
        return False
