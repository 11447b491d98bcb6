"""Finds the nodes whose records can stand in for each other's, and describes their runtime to the planner."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import ray

from lora_parity.cache import digest
from lora_parity.environments.lock import Layer, Lock
from lora_parity.errors import JobError, RunFailure
from lora_parity.events import Listener
from lora_parity.execution.cluster.actors import Actor
from lora_parity.execution.cluster.node import Survey, own_release
from lora_parity.execution.executor import PlaceLost
from lora_parity.spec.schema import SpecFile
from lora_parity.threads import side_by_side

SURVEYS_AT_ONCE = 32


@dataclass(frozen=True)
class Member:
    #: It asks for no resources, and answers the planner.
    actor: Actor
    survey: Survey
    #: As Ray names them.
    resources: dict[str, float]

    @property
    def gpus(self) -> int:
        return int(self.resources.get("GPU", 0)) if self.survey.device == "cuda" else 0

    @property
    def kind(self) -> str:
        survey = self.survey
        hardware = survey.machine.hardware(survey.device) | {"gpus": survey.machine.gpus[:1] * bool(self.gpus)}
        return digest(survey.runtime, survey.device, survey.base, survey.machine.platform, hardware)


def live_nodes() -> dict[str, dict[str, float]]:
    nodes: list[dict[str, Any]] = ray.nodes()  # type: ignore[no-untyped-call]
    return {node["NodeID"]: node["Resources"] for node in nodes if node["Alive"] and node["Resources"].get("CPU")}


def find_members(file: SpecFile, pythons: Collection[str], listener: Listener, **flags: bool) -> list[Member]:
    """The group of alike nodes that has the most GPUs, or else cores. Its largest node comes first."""
    nodes = live_nodes()

    def survey(node: str) -> Member | str:
        actor = Actor(node, file, {"num_cpus": 0}, **flags)
        try:
            found: Survey = actor.call("survey", list(pythons))
            if found.release == own_release():
                return Member(actor, found, nodes[node])
            problem = f"it has lora-parity {found.release}, not {own_release()}"
        except (PlaceLost, RunFailure) as error:
            problem = str(error)
        actor.end()
        return f"Node {node[:8]} is left out: {problem}."

    kinds: dict[str, list[Member]] = defaultdict(list)
    for found in side_by_side(survey, list(nodes), SURVEYS_AT_ONCE):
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


def _size(group: list[Member]) -> tuple[int, float]:
    return sum(member.gpus for member in group), sum(member.resources["CPU"] for member in group)


class NodesRuntime:
    """Any member that is left answers for all."""

    def __init__(self, members: list[Member]) -> None:
        self._members = members
        self.name = members[0].survey.runtime
        self.machine = members[0].survey.machine
        self._base = functools.cache(lambda python: str(self._ask("base", python)))

    def _ask(self, method: str, argument: object) -> Any:
        for member in self._members:
            try:
                return member.actor.call("describe", method, argument)
            except PlaceLost:
                continue
        raise RunFailure("not_run", "no node is left")

    def pythons(self) -> Sequence[str]:
        return self._members[0].survey.pythons

    def base(self, python: str) -> str:
        return self._base(python)

    def missing(self, lock: Lock) -> list[Layer]:
        return list(self._ask("missing", lock))
