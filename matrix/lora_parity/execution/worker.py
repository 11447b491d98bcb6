"""One run's engine: started when first asked, and again after it dies or its machine is lost."""

from __future__ import annotations

import contextlib
import dataclasses
import re
from collections.abc import Callable

from lora_parity.errors import RunFailure
from lora_parity.events import Listener, Update
from lora_parity.execution.executor import PlaceLost, Process
from lora_parity.execution.gate import Gate, Need
from lora_parity_harness.protocol import FULL_DISK_WORDS, OUT_OF_MEMORY, Record, Request

MOST_LOSSES = 3


class StepFailed(Exception):
    """Shows a step as failed, when its outcome is a record and not an exception."""


class Worker:
    def __init__(self, label: str, process: Process, gate: Gate, need: Need, listener: Listener) -> None:
        self._label = label
        self._process = process
        self._gate = gate
        self._need = need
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

    def ask(self, request: Request, what: str) -> Record:
        """Raises RunFailure if there can be no engine."""
        if earlier := self._failed_start or self._fatal.get(request.adapter):
            return earlier
        record = self._anywhere(request, what)
        if not record.ok and re.search(FULL_DISK_WORDS, record.reason):
            raise RunFailure("not_run", f"the disk is full: {record.reason}")
        if self._need.crowded and _may_be_crowding(record):
            self._listener.note(f"{self._label}: other runs may have been in its way, so it is tried alone")
            self.close()
            self._need = dataclasses.replace(self._need, alone=True, crowded=False)
            record = self._anywhere(request, what)
        if not self._started:
            self._failed_start = record
        elif record.outcome in ("crashed", "timeout") and request.adapter is not None:
            self._fatal[request.adapter] = record
        if not self._started or record.outcome in ("crashed", "timeout"):
            self.close()
        return record

    def _anywhere(self, request: Request, what: str) -> Record:
        while True:
            try:
                return self._attempt(request, what)
            except PlaceLost as lost:
                self.close()
                self._losses += 1
                if self._losses >= MOST_LOSSES:
                    raise RunFailure("not_run", f"{lost}, and that was try {self._losses}") from lost
                self._listener.note(f"{self._label}: {lost}, so it starts again")
            except OSError as error:
                raise RunFailure("not_run", f"its environment could not be set up or reached: {error}") from error

    def _attempt(self, request: Request, what: str) -> Record:
        if not self._started:
            self._process.prepare()
            self._process.move_to(self._resources.enter_context(self._gate.admitted(self._need)))
            record = self._step("starting", lambda _: self._process.start())
            if record.outcome == "skipped":
                raise RunFailure("skipped", record.reason)
            if not record.ok:
                return record
            self._started = True
        total = len(request.inputs)
        return self._step(what, lambda update: self._process.ask(request, what, lambda done: update(f"{done}/{total}")))

    def _step(self, title: str, wait: Callable[[Update], Record]) -> Record:
        with contextlib.suppress(StepFailed), self._listener.step(f"{self._label}: {title}") as update:
            record = wait(update)
            if not record.ok:
                raise StepFailed(record.outcome)
        return record


def _may_be_crowding(record: Record) -> bool:
    short_of_memory = record.reason.startswith(OUT_OF_MEMORY) or "SIGKILL" in record.reason
    return record.outcome == "timeout" or (record.outcome == "crashed" and short_of_memory)
