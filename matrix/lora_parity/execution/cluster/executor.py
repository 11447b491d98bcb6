"""Gives each run an actor on one of the nodes."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from lora_parity.cache import Cache
from lora_parity.errors import RunFailure
from lora_parity.events import Listener
from lora_parity.execution.cluster.actors import Actor
from lora_parity.execution.cluster.joining import joined
from lora_parity.execution.cluster.nodes import Member, NodesRuntime, find_members, live_nodes
from lora_parity.execution.cluster.parcels import packed
from lora_parity.execution.executor import PlaceLost
from lora_parity.execution.gate import Gate, Need, Place
from lora_parity.plan import Plan, Run
from lora_parity.runtimes.running import Halted
from lora_parity.spec.schema import SpecFile
from lora_parity_harness.protocol import MOST_THREADS, Record, Request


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
        self.members: dict[str, Member] = {}
        self.gate = Gate(file.jobs)
        self.probes = 1

    def settle(self, pythons: Collection[str]) -> tuple[NodesRuntime, str]:
        if self._settled is None:
            with self.listener.step("surveying the Ray cluster"):
                self._connection.enter_context(joined())
                found = find_members(
                    self._file, pythons, self.listener, offline=self._cache.offline, refresh=self._refresh
                )
            self.members = {member.actor.node: member for member in found}
            self._actors = {member.actor for member in found}
            self.gate.places = list(map(_place, found))
            self.probes = self.gate.width
            self._settled = NodesRuntime(found), found[0].survey.device
            self._file = self._file.model_copy(update={"runtime": found[0].survey.runtime, "device": self._settled[1]})
            self.listener.note(f"Nodes: {len(found)}. Runs at once: {self.gate.width}.")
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

    def hire(self, place: Place, need: Need) -> Actor:
        self.check_open()
        cores = min(MOST_THREADS, self.members[place.name].resources["CPU"] / place.engines)
        resources = {"num_cpus": int(cores) or cores, "num_gpus": need.gpus, "memory": min(need.memory, place.memory)}
        actor = Actor(place.name, self._file, resources, offline=self._cache.offline)
        self._actors.add(actor)
        return actor

    def dismiss(self, actor: Actor, *, lost: bool = False) -> None:
        with contextlib.suppress(KeyError):
            self._actors.remove(actor)
            actor.end(lost=lost)

    def close(self) -> None:
        self._closed = True
        with self._connection:
            for actor in list(self._actors):
                self.dismiss(actor)


def _place(member: Member) -> Place:
    engines = member.gpus or max(1, int(member.resources["CPU"]) // MOST_THREADS)
    return Place(member.actor.node, engines, member.gpus, int(member.resources.get("memory", 0)), member.survey.torches)


class RemoteProcess:
    def __init__(self, executor: RayExecutor, plan: Plan, run: Run, log: Path) -> None:
        self._executor = executor
        self._plan = plan
        self._run = run
        self._log = log
        self._begun = False
        self._at: tuple[Place, Actor] | None = None

    def prepare(self) -> None:
        if not self._begun:
            self._log.parent.mkdir(parents=True, exist_ok=True)
            self._log.write_text("")
            self._executor.listener.note(f"{self._run.label}: the log is {self._log}")
            self._begun = True

    def move_to(self, place: Place) -> None:
        plan, executor, lock = self._plan, self._executor, self._run.lock
        assert lock
        run, parcels = packed(plan.cache, self._run, executor.members[place.name].survey.root)
        self._at = place, executor.hire(place, Need.of(plan, run))
        with executor.listener.step(f"{run.label}: building the environment on node {place.name[:8]}"):
            for parcel in parcels:
                if not self._call("has", parcel.path):
                    for name, chunk in parcel.chunks():
                        self._call("receive", parcel.path, name, chunk)
                    self._call("keep", parcel.path)
            spec = dataclasses.replace(plan.spec, cases=[], task=None)
            self._logged("prepare", spec, plan.context, run, plan.runtime.base(lock.target.python), self._log.name)

    def start(self) -> Record:
        record: Record = self._logged("start")
        return record

    def ask(self, request: Request, what: str, on_progress: Callable[[int], None]) -> Record:
        record: Record = self._logged("ask", request, what)
        on_progress(len(record.items))
        return record

    def stop(self) -> None:
        if self._at:
            self._executor.dismiss(self._at[1])
        self._at = None

    def _logged(self, method: str, *arguments: Any) -> Any:
        try:
            return self._call(method, *arguments)
        finally:
            # An answer counts even if its node is lost right after it.
            with contextlib.suppress(PlaceLost, RunFailure), self._log.open("ab") as file:
                file.write(self._call("new_log"))

    def _call(self, method: str, *arguments: Any) -> Any:
        self._executor.check_open()
        if self._at is None:
            raise PlaceLost("its node was lost")
        place, actor = self._at
        try:
            return actor.call(method, *arguments)
        except PlaceLost:
            self._executor.check_open()
            self._at = None
            self._executor.dismiss(actor, lost=True)
            if not self._answers(place):
                self._executor.gate.drop(place)
            raise

    def _answers(self, place: Place) -> bool:
        """Ray can take a while to declare a node dead, so its other actor is asked too."""
        with contextlib.suppress(PlaceLost):
            self._executor.members[place.name].actor.call("has", "")
            return place.name in live_nodes()
        return False
