"""Lets engines start as far as GPUs, cores and memory allow."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field

from lora_parity.devices import gpus_needed, memory_needed
from lora_parity.errors import RunFailure
from lora_parity.plan import Plan, Run
from lora_parity.runtimes.ledger import torch_layer


@dataclass(eq=False)
class Need:
    gpus: int = 0
    #: Bytes, beside the GPUs' own.
    memory: int = 0
    torch: str = ""
    #: Whether it must have its place to itself.
    alone: bool = False
    #: Set once it has run beside another.
    crowded: bool = False

    @classmethod
    def of(cls, plan: Plan, run: Run) -> Need:
        """Two runs at once would share the batches of a running server, so each of those goes alone."""
        assert run.lock
        size, machine = run.model.parameters, plan.runtime.machine
        on_gpu = run.device == "cuda" and run.weights
        gpus = gpus_needed(run.variant, run.dtype, size, machine, run.device) if on_gpu else 0
        memory = memory_needed(run.variant, size if run.weights else 0, run.device)
        return cls(gpus, memory, torch_layer(run.lock), alone=bool(run.url))


@dataclass(eq=False)
class Place:
    """A machine."""

    name: str
    engines: int
    gpus: int
    memory: int
    #: The torch layers that it has.
    torches: set[str] = field(default_factory=set)
    running: list[Need] = field(default_factory=list)

    def has_room(self, need: Need) -> bool:
        """Memory is only estimated, so an empty place takes any run that it has the GPUs for."""
        every = [need, *self.running]
        return sum(n.gpus for n in every) <= self.gpus and (
            not self.running
            or (
                len(every) <= self.engines
                and sum(n.memory for n in every) <= self.memory
                and not any(n.alone for n in every)
            )
        )


class Gate:
    """First come, first served, so that a run that needs much is not passed over for ever."""

    def __init__(self, jobs: int | None = None) -> None:
        self._jobs = jobs
        self._changed = threading.Condition()
        self._waiting: list[Need] = []
        self.places: list[Place] = []

    @property
    def width(self) -> int:
        """The most engines at once."""
        room = sum(place.engines for place in self.places)
        return min(room, self._jobs or room)

    def drop(self, place: Place) -> None:
        with self._changed:
            self.places = [other for other in self.places if other is not place]
            self._changed.notify_all()

    def _place_for(self, need: Need) -> Place | None:
        if not any(need.gpus <= place.gpus for place in self.places):
            raise RunFailure("not_run", "no node that could run it is left")
        if need is not self._waiting[0] or sum(len(place.running) for place in self.places) >= self.width:
            return None
        free = [place for place in self.places if place.has_room(need)]
        return min(free, key=lambda place: (need.torch not in place.torches, len(place.running)), default=None)

    @contextlib.contextmanager
    def admitted(self, need: Need) -> Iterator[Place]:
        with self._changed:
            self._waiting.append(need)
            try:
                while (place := self._place_for(need)) is None:
                    self._changed.wait()
            finally:
                self._waiting.remove(need)
                self._changed.notify_all()
            place.running.append(need)
            place.torches.add(need.torch)
            for other in place.running:
                other.crowded |= len(place.running) > 1
        try:
            yield place
        finally:
            with self._changed:
                place.running.remove(need)
                self._changed.notify_all()
