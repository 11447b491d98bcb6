"""Keeps one run's engine going on any executor.

The engine is started when it is first asked, and again after it dies or its machine is lost.
"""

import contextlib
import dataclasses
import functools
import time
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Protocol

from lora_parity.core.errors import ParityError, RunFailure
from lora_parity.core.events import Listener, Update
from lora_parity.envs.runtimes.base import RuntimeFacts
from lora_parity.runner.plan import Plan, Run
from lora_parity.runner.scheduler import Host, ResourceRequest, Scheduler
from lora_parity_harness.protocol import Record
from lora_parity_harness.requests import AnyRequest

#: A run is given up once it has lost its machine this many times.
MOST_LOSSES = 3
#: How often a slow run says how far it is.
SECONDS_BETWEEN_NOTES = 60


class HostLost(Exception):
    """The machine that had an engine is gone, or has dropped it."""


class StepFailed(Exception):
    """Makes the progress display show a step as failed, when its outcome is a record and not an exception."""


class Process(Protocol):
    """The steps of one run's engine, in their order. Each can raise RunFailure, and all but the first HostLost."""

    def prepare(self) -> None:
        """Does what can be done before there is room for the engine."""

    def move_to(self, host: Host) -> None:
        """Does what can be done only once the engine has a host."""

    def start(self) -> Record:
        """Starts the engine, and returns the record that says whether it came up."""

    def ask(self, request: AnyRequest, title: str, on_progress: Callable[[int], None]) -> Record:
        """Returns the engine's answer to a request, which names its adapter as the spec does.

        `title` goes into the log, and `on_progress` is told how many inputs are done.
        """

    def stop(self) -> None:
        """Ends the engine. Afterwards it can go through all the steps again."""


class Executor(Protocol):
    """The place where engines run: this machine, or a cluster."""

    #: It has its hosts once `settle` has been called.
    scheduler: Scheduler
    #: How many engines can run at once without slowing each other.
    unhindered_engines: int
    #: Whether an engine may stay alive while others run, in case it is asked again.
    keeps_idle_engines: bool

    def settle(self, pythons: Collection[str]) -> tuple[RuntimeFacts, str]:
        """Chooses the runtime and the device, once, and returns them. `pythons` are those that the spec names."""

    def process(self, plan: Plan, run: Run, log: Path) -> Process:
        """Returns the run's engine, with nothing prepared or started yet."""

    def make_ready(self, plan: Plan, runs: Callable[[], list[Run]], *, ahead: bool) -> None:
        """Does what must come before any run.

        `runs` returns those that lack records. With `ahead`, the reference is the first of them.
        """

    def close(self) -> None:
        """Ends every engine."""


class Worker:
    """Asks one run's engine, and starts it whenever that is needed.

    A `slow` run says how far it is now and then, also where no terminal shows the steps.
    """

    def __init__(
        self,
        label: str,
        process: Process,
        scheduler: Scheduler,
        needed: ResourceRequest,
        listener: Listener,
        slow: bool = False,
    ) -> None:
        self._label = label
        self._process = process
        self._scheduler = scheduler
        self._needed = needed
        self._listener = listener
        self._slow = slow
        self._last_note = time.monotonic()
        #: It holds the engine's place on a host.
        self._admission = contextlib.ExitStack()
        self._host: Host | None = None
        self._started = False
        self._idle = False
        self._losses = 0
        self._failed_start: Record | None = None
        #: The record of an early start that failed, until the first request takes it for that of its own start.
        self._failed_early_start: Record | None = None
        #: The record of each adapter that killed or hung the engine. Trying one again would cost another start.
        self._fatal_adapters: dict[str | None, Record] = {}

    def close(self) -> None:
        """Ends the engine, and gives its place to another. The next request starts it again."""
        self._stop_idling()
        try:
            self._end_engine()
        finally:
            self._admission.close()

    def _end_engine(self) -> None:
        self._started = False
        self._process.stop()

    def start_early(self) -> None:
        """Starts the engine before anything is asked of it, and leaves it idle.

        Whatever keeps it from being started is met again by the first request, and is told then.
        """
        try:
            with contextlib.suppress(RunFailure, ParityError, OSError):
                record = self._start()
                self._failed_early_start = None if record.ok else record
        finally:
            if not self.go_idle():
                self.close()

    def go_idle(self) -> bool:
        """Gives the engine's place to another run but leaves it alive, and returns True; or else does nothing.

        An engine on a GPU would keep that from other runs. After a failure, a new worker should try again.
        """
        if self._idle:
            return True
        if not (self._started and self._host) or self._needed.gpus or self._fatal_adapters:
            return False
        self._admission.close()
        self._admission.enter_context(self._scheduler.idling(self._host, self._needed, self._end_engine))
        self._idle = True
        return True

    def _stop_idling(self) -> None:
        """From here on, the scheduler no longer ends the engine from another thread. It may have done so already."""
        if self._idle:
            self._idle = False
            self._admission.close()

    def ask(self, request: AnyRequest, title: str) -> Record:
        """Returns the engine's answer, or a record of its failure. Raises RunFailure if there can be no engine."""
        earlier_failure = self._failed_start or self._fatal_adapters.get(request.adapter)
        if earlier_failure:
            return earlier_failure

        record = self._ask_on_any_host(request, title)
        if record.code == "full_disk":
            raise RunFailure("not_run", f"the disk is full: {record.reason}")
        lacked_resources = record.outcome == "timeout" or record.code in ("out_of_memory", "killed")
        lacked_memory = lacked_resources and record.outcome != "timeout"
        gained_memory = lacked_memory and self._scheduler.end_idle_engines()
        if gained_memory or (lacked_resources and self._needed.crowded):
            record = self._ask_alone(request, title)

        if not self._started:
            self._failed_start = record
            self.close()
        elif record.outcome in ("crashed", "timeout", "skipped"):
            if request.adapter is not None:
                self._fatal_adapters[request.adapter] = record
            self.close()
        return record

    def _ask_alone(self, request: AnyRequest, title: str) -> Record:
        """Asks again, of a new engine that has its host to itself from now on."""
        self._listener.note(f"{self._label}: other runs may have been in its way, so it is tried alone")
        self.close()
        self._needed = dataclasses.replace(self._needed, alone=True, crowded=False)
        return self._ask_on_any_host(request, title)

    def _ask_on_any_host(self, request: AnyRequest, title: str) -> Record:
        """Asks the engine, and starts it again elsewhere if its host is lost."""
        while True:
            try:
                return self._ask_once(request, title)
            except HostLost as lost:
                self.close()
                self._losses += 1
                if self._losses >= MOST_LOSSES:
                    raise RunFailure("not_run", f"{lost}, and that was try {self._losses}") from lost
                self._listener.note(f"{self._label}: {lost}, so it starts again")
            except OSError as error:
                raise RunFailure("not_run", f"its environment could not be set up or reached: {error}") from error

    def _ask_once(self, request: AnyRequest, title: str) -> Record:
        """Returns the engine's answer, or the record of its failed start."""
        if self._idle:
            self._stop_idling()
            if self._started:
                self._host = self._admission.enter_context(self._scheduler.admitted(self._needed))
        if not self._started:
            start_record = self._failed_early_start or self._start()
            self._failed_early_start = None
            if not start_record.ok:
                return start_record

        def show_progress(update: Update, done: int) -> None:
            progress = f"{done}/{len(request.inputs)}"
            update(progress)
            if self._slow and time.monotonic() - self._last_note > SECONDS_BETWEEN_NOTES:
                self._last_note = time.monotonic()
                self._listener.note(f"{self._label}: {title}, {progress}")

        def wait_for_answer(update: Update) -> Record:
            return self._process.ask(request, title, functools.partial(show_progress, update))

        return self._show_as_step(title, wait_for_answer)

    def _start(self) -> Record:
        """Prepares the engine, waits for room on a host, and returns the record that says whether it started."""
        self._process.prepare()
        self._host = self._admission.enter_context(self._scheduler.admitted(self._needed))
        self._process.move_to(self._host)
        record = self._show_as_step("starting", lambda _: self._process.start())
        if record.outcome == "skipped":
            raise RunFailure("skipped", record.reason)
        self._started = record.ok
        return record

    def _show_as_step(self, title: str, wait_for_record: Callable[[Update], Record]) -> Record:
        """Returns the record, and shows the wait for it as a step that fails unless the record is `ok`."""
        with contextlib.suppress(StepFailed), self._listener.step(f"{self._label}: {title}") as update:
            record = wait_for_record(update)
            if not record.ok:
                raise StepFailed(record.outcome)
        return record


class WorkerForEachGroup:
    """Gives each group of adapters an engine of its own, where one adapter can fail the others.

    Only one of those engines is alive at a time. A group that has None is the one to answer for the base model.
    Without such a group, the engine that was asked last does.
    """

    def __init__(self, run: Run, groups: Sequence[Sequence[str | None]], make_worker: Callable[[Run], Worker]) -> None:
        self._run = run
        self._groups = groups
        self._make_worker = make_worker
        #: The workers, by the number of their group.
        self._workers: dict[int, Worker] = {}
        self._last_asked = 0

    def close(self) -> None:
        """Ends the engine that is alive."""
        for worker in self._workers.values():
            worker.close()

    def ask(self, request: AnyRequest, title: str) -> Record:
        """Returns the answer of the engine that has the request's adapter."""
        numbers = [number for number, group in enumerate(self._groups) if request.adapter in group]
        asked = self._last_asked = numbers[0] if numbers else self._last_asked
        if asked not in self._workers:
            self._workers[asked] = self._make_worker(self._run.with_only(self._groups[asked]))
        for number, worker in self._workers.items():
            if number != asked:
                worker.close()
        return self._workers[asked].ask(request, title)
