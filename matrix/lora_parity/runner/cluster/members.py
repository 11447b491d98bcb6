"""Chooses the nodes of a cluster that a job uses. They must be alike, so that their records are comparable."""

import functools
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import TypedDict

import ray

from lora_parity.core.cache import digest
from lora_parity.core.errors import JobError, RunFailure
from lora_parity.core.events import Listener
from lora_parity.core.threads import side_by_side
from lora_parity.envs.lock import Layer, Lock
from lora_parity.runner.cluster.actor import Actor, Answer, Arguments, NodeMethod
from lora_parity.runner.cluster.node import Node, NodeFacts, installed_release
from lora_parity.runner.scheduler import Host
from lora_parity.runner.worker import HostLost
from lora_parity.spec.schema import SpecFile
from lora_parity_harness.protocol import MOST_THREADS

#: How many nodes are asked for their facts at the same time.
NODES_AT_ONCE = 32


class RayNodeRow(TypedDict):
    """The keys that this tool reads of a row of `ray.nodes()`."""

    NodeID: str
    Alive: bool
    Resources: dict[str, float]


@dataclass(frozen=True)
class ClusterMember:
    """A node that can run engines."""

    #: It asks for no resources, and answers the planner.
    actor: Actor
    facts: NodeFacts
    #: The node's resources, as Ray names them.
    resources: dict[str, float]

    @property
    def gpus(self) -> int:
        return int(self.resources.get("GPU", 0)) if self.facts.device == "cuda" else 0

    @property
    def kind(self) -> str:
        """A digest that is the same for nodes that are alike. The model of their GPUs counts, but not the number."""
        facts = self.facts
        first_gpu = facts.machine.gpus[:1] if self.gpus else []
        hardware = facts.machine.hardware(facts.device) | {"gpus": first_gpu}
        return digest(facts.runtime, facts.device, facts.base, facts.machine.platform, hardware)

    def as_host(self) -> Host:
        """Returns the node as the scheduler sees it."""
        engines = self.gpus or max(1, int(self.resources["CPU"]) // MOST_THREADS)
        memory = int(self.resources.get("memory", 0))
        return Host(self.actor.node_id, engines, self.gpus, memory, self.facts.torches)


def live_nodes() -> dict[str, dict[str, float]]:
    """Returns the resources of each node that is alive and has CPUs, by its id."""
    rows: list[RayNodeRow] = ray.nodes()  # type: ignore[no-untyped-call]
    return {row["NodeID"]: row["Resources"] for row in rows if row["Alive"] and row["Resources"].get("CPU")}


def find_members(
    file: SpecFile, pythons: Collection[str], listener: Listener, *, offline: bool, refresh: bool
) -> list[ClusterMember]:
    """Returns the group of alike nodes that has the most GPUs, or else cores. Its largest node comes first."""
    nodes = live_nodes()

    def examine(node_id: str) -> ClusterMember | str:
        """Returns the node as a member, or a note that says why it can't be one."""
        actor = Actor(node_id, file, {"num_cpus": 0}, offline=offline, refresh=refresh)
        try:
            facts = actor.call(Node.facts, list(pythons))
            if facts.release == installed_release():
                return ClusterMember(actor, facts, nodes[node_id])
            problem = f"it has lora-parity {facts.release}, not {installed_release()}"
        except (HostLost, RunFailure) as error:
            problem = str(error)
        actor.end()
        return f"Node {node_id[:8]} is left out: {problem}."

    groups: dict[str, list[ClusterMember]] = defaultdict(list)
    for member_or_note in side_by_side(examine, list(nodes), NODES_AT_ONCE):
        if isinstance(member_or_note, str):
            listener.note(member_or_note)
        else:
            groups[member_or_note.kind].append(member_or_note)
    if not groups:
        raise JobError("No node of the Ray cluster can run engines. Each needs CPUs, and this release of lora-parity.")

    *smaller_groups, largest_group = sorted(groups.values(), key=_group_rank)
    for group in smaller_groups:
        for member in group:
            short_id = member.actor.node_id[:8]
            listener.note(f"Node {short_id} is left out: its hardware or Python is not that of the others.")
            member.actor.end()
    return sorted(largest_group, key=lambda member: -member.gpus)


def _group_rank(group: list[ClusterMember]) -> tuple[int, float, str]:
    """Ranks groups by GPUs and then by cores. Their kind breaks a tie, so that every job makes the same choice."""
    gpus = sum(member.gpus for member in group)
    cores = sum(member.resources["CPU"] for member in group)
    return gpus, cores, group[0].kind


class NodesRuntime:
    """The `RuntimeFacts` of the members. Since they are alike, any one that is left answers for all."""

    def __init__(self, members: list[ClusterMember]) -> None:
        self._members = members
        self.name = members[0].facts.runtime
        self.machine = members[0].facts.machine
        self._cached_base = functools.cache(lambda python: self._ask_any(Node.base, python))

    def pythons(self) -> Sequence[str]:
        return self._members[0].facts.pythons

    def base(self, python: str) -> str:
        return self._cached_base(python)

    def missing(self, lock: Lock) -> list[Layer]:
        return self._ask_any(Node.missing, lock)

    def _ask_any(
        self, method: NodeMethod[Arguments, Answer], *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Answer:
        for member in self._members:
            try:
                return member.actor.call(method, *args, **kwargs)
            except HostLost:
                continue
        raise RunFailure("not_run", "no node is left")
