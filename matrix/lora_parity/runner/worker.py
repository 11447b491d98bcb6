"""One run's engine, on any executor: started when first asked, and again after it dies or its machine is lost."""

import contextlib
import dataclasses
import functools
import math
import time
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Protocol

from lora_parity.core.errors import RunFailure
from lora_parity.core.events import Listener, Update
from lora_parity.envs.runtimes.base import RuntimeFacts
from lora_parity.runner.plan import Plan, Run
from lora_parity.runner.scheduler import Host, ResourceRequest, Scheduler
from lora_parity_harness.protocol import Record
from lora_parity_harness.requests import AnyRequest


class HostLost(Exception):
    """The machine that had an engine is gone, or has dropped it."""


class Process(Protocol):
    """One run's engine. Each step can raise RunFailure, and all but the first HostLost."""

    def prepare(self) -> None:
        """What can be done before there is room for it."""

    def move_to(self, host: Host) -> None:
        """What can be done only once it has a host."""

    def start(self) -> Record: ...

    def ask(self, request: AnyRequest, what: str, on_progress: Callable[[int], None]) -> Record:
        """The request names its adapter as the spec does. `on_progress` is told how many inputs are done."""

    def stop(self) -> None:
        """Afterwards it can go through all the steps again."""


class Executor(Protocol):
    #: It has its hosts once `settle` has been called.
    scheduler: Scheduler
    #: How many engines can run at once without slowing each other.
    probes: int

    def settle(self, pythons: Collection[str]) -> tuple[RuntimeFacts, str]:
        """The runtime and the device. `pythons` are those that the spec names."""

    def process(self, plan: Plan, run: Run, log: Path) -> Process: ...

    def make_ready(self, plan: Plan, runs: Callable[[], list[Run]], *, ahead: bool) -> None:
        """Before any run. `runs` gives those that lack records; with `ahead`, the first is one of them."""

    def close(self) -> None:
        """Ends every engine."""


MOST_LOSSES = 3
SECONDS_BETWEEN_NOTES = 60


class StepFailed(Exception):
    """Shows a step as failed, when its outcome is a record and not an exception."""


class Worker:
    def __init__(
        self,
        label: str,
        process: Process,
        scheduler: Scheduler,
        needed: ResourceRequest,
        listener: Listener,
        slow: bool = False,
    ) -> None:
        """A `slow` run says how far it is now and then, also where no terminal shows the steps."""
        self._told = time.monotonic() if slow else math.inf
        self._label = label
        self._process = process
        self._scheduler = scheduler
        self._resources_needed = needed
        self._listener = listener
        self._resources = contextlib.ExitStack()
        self._started = False
        self._losses = 0
        self._failed_start: Record | None = None
        #: The adapters that killed or hung the engine. Trying one again would cost another start.
        self._fatal: dict[str | None, Record] = {}

    def close(self) -> None:
        self._started = False
        try:
            self._process.stop()
        finally:
            self._resources.close()

    def ask(self, request: AnyRequest, what: str) -> Record:
        """Raises RunFailure if there can be no engine."""
        if earlier := self._failed_start or self._fatal.get(request.adapter):
            return earlier
        record = self._anywhere(request, what)
        if record.code == "full_disk":
            raise RunFailure("not_run", f"the disk is full: {record.reason}")
        if self._resources_needed.crowded and (
            record.outcome == "timeout" or record.code in ("out_of_memory", "killed")
        ):
            self._listener.note(f"{self._label}: other runs may have been in its way, so it is tried alone")
            self.close()
            self._resources_needed = dataclasses.replace(self._resources_needed, alone=True, crowded=False)
            record = self._anywhere(request, what)
        ended = record.outcome in ("crashed", "timeout", "skipped")
        if not self._started:
            self._failed_start = record
        elif ended and request.adapter is not None:
            self._fatal[request.adapter] = record
        if not self._started or ended:
            self.close()
        return record

    def _anywhere(self, request: AnyRequest, what: str) -> Record:
        while True:
            try:
                return self._attempt(request, what)
            except HostLost as lost:
                self.close()
                self._losses += 1
                if self._losses >= MOST_LOSSES:
                    raise RunFailure("not_run", f"{lost}, and that was try {self._losses}") from lost
                self._listener.note(f"{self._label}: {lost}, so it starts again")
            except OSError as error:
                raise RunFailure("not_run", f"its environment could not be set up or reached: {error}") from error

    def _attempt(self, request: AnyRequest, what: str) -> Record:
        if not self._started:
            self._process.prepare()
            self._process.move_to(self._resources.enter_context(self._scheduler.admitted(self._resources_needed)))
            record = self._step("starting", lambda _: self._process.start())
            if record.outcome == "skipped":
                raise RunFailure("skipped", record.reason)
            if not record.ok:
                return record
            self._started = True

        def progress(update: Update, done: int) -> None:
            update(share := f"{done}/{len(request.inputs)}")
            if time.monotonic() - self._told > SECONDS_BETWEEN_NOTES:
                self._told = time.monotonic()
                self._listener.note(f"{self._label}: {what}, {share}")

        return self._step(what, lambda update: self._process.ask(request, what, functools.partial(progress, update)))

    def _step(self, title: str, wait: Callable[[Update], Record]) -> Record:
        with contextlib.suppress(StepFailed), self._listener.step(f"{self._label}: {title}") as update:
            record = wait(update)
            if not record.ok:
                raise StepFailed(record.outcome)
        return record


class WorkerForEachAdapter:
    """For an engine in which one adapter can fail the others. Only one of its engines is alive at a time."""

    def __init__(self, run: Run, make: Callable[[Run], Worker]) -> None:
        self._run, self._make = run, make
        self._workers: dict[str | None, Worker] = {}

    def close(self, but: Worker | None = None) -> None:
        for worker in self._workers.values():
            if worker is not but:
                worker.close()

    def ask(self, request: AnyRequest, what: str) -> Record:
        if (name := request.adapter) not in self._workers:
            adapters = {name: self._run.adapters[name]} if name else {}
            subject = dataclasses.replace(self._run.subject, adapters=adapters)
            self._workers[name] = self._make(dataclasses.replace(self._run, subject=subject))
        self.close(but=self._workers[name])
        return self._workers[name].ask(request, what)
