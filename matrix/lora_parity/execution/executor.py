"""Where engines run: this machine or a Ray cluster, behind one Protocol."""

from __future__ import annotations

from collections.abc import Callable, Collection
from pathlib import Path
from typing import Protocol

from lora_parity.execution.gate import Gate, Place
from lora_parity.plan import Plan, Run
from lora_parity.runtimes.base import Description
from lora_parity_harness.protocol import Record, Request


class PlaceLost(Exception):
    """The machine that had an engine is gone, or has dropped it."""


class Process(Protocol):
    """One run's engine. Each step can raise RunFailure, and all but the first PlaceLost."""

    def prepare(self) -> None:
        """What can be done before there is room for it."""

    def move_to(self, place: Place) -> None:
        """What can be done only once it has a place."""

    def start(self) -> Record: ...

    def ask(self, request: Request, what: str, on_progress: Callable[[int], None]) -> Record:
        """The request names its adapter as the spec does. `on_progress` is told how many inputs are done."""

    def stop(self) -> None:
        """Afterwards it can go through all the steps again."""


class Executor(Protocol):
    #: It has its places once `settle` has been called.
    gate: Gate
    #: How many engines can run at once without slowing each other.
    probes: int

    def settle(self, pythons: Collection[str]) -> tuple[Description, str]:
        """The runtime and the device. `pythons` are those that the spec names."""

    def process(self, plan: Plan, run: Run, log: Path) -> Process: ...

    def make_ready(self, plan: Plan, runs: Callable[[], list[Run]], *, ahead: bool) -> None:
        """Before any run. `runs` gives those that lack records; with `ahead`, the first is one of them."""

    def close(self) -> None:
        """Ends every engine."""
