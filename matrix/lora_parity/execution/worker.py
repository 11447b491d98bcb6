"""One run's engine: built and started when first asked, and started again after it dies."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable
from pathlib import Path

from lora_parity.devices import gpus_needed
from lora_parity.environments.lock import Lock
from lora_parity.errors import RunFailure
from lora_parity.events import Listener
from lora_parity.execution.gpus import allotted
from lora_parity.execution.programs import launch
from lora_parity.execution.session import Session
from lora_parity.execution.setups import prepare, readable_paths, server_variables
from lora_parity.plan import Plan, Run
from lora_parity.runtimes.base import append
from lora_parity_harness.protocol import Mailbox, Record, Request, Setup, post


class StepFailed(Exception):
    """Shows a step as failed, when its outcome is a record and not an exception."""


class Worker:
    def __init__(
        self, plan: Plan, run: Run, lock: Lock, log: Path, listener: Listener, on_built: Callable[[], None]
    ) -> None:
        self._on_built = on_built
        self._plan = plan
        self._run = run
        self._lock = lock
        self._log = log
        self._listener = listener
        self._resources = contextlib.ExitStack()
        self._session: Session | None = None
        self._setup: Setup | None = None
        self._failed_start: Record | None = None
        #: The adapters that killed or hung the engine. Trying one again would cost another start.
        self._fatal: dict[str | None, Record] = {}

    def close(self) -> None:
        self._session = None
        self._resources.close()

    def ask(self, request: Request, what: str) -> Record:
        """The request names its adapter as the spec does. Raises RunFailure if there can be no engine."""
        adapter = request.adapter
        if earlier := self._failed_start or self._fatal.get(adapter):
            return earlier
        if self._session is None:
            record = self._start()
            if not record.ok:
                self._failed_start = record
                return record
        session = self._session
        assert session is not None
        if adapter is not None:
            request = dataclasses.replace(request, adapter=str(self._run.adapters[adapter].folder()))
        append(self._log, f"--- {what}")
        total = len(request.inputs)
        record = self._step(
            f"{self._run.label}: {what}", lambda update: session.ask(request, lambda done: update(f"{done}/{total}"))
        )
        if record.outcome in ("crashed", "timeout"):
            self.close()
            if adapter is not None:
                self._fatal[adapter] = record
        return record

    def _step(self, title: str, wait: Callable[[Callable[[str], None]], Record]) -> Record:
        with contextlib.suppress(StepFailed), self._listener.step(title) as update:
            record = wait(update)
            if not record.ok:
                append(self._log, f"--- {record.outcome}: {record.reason}")
                raise StepFailed(record.outcome)
        return record

    def _prepare(self) -> Setup:
        self._log.parent.mkdir(parents=True, exist_ok=True)
        self._log.write_text("")
        self._listener.note(f"{self._run.label}: the log is {self._log}")
        return prepare(self._plan, self._run, self._lock, self._log, self._listener, self._on_built)

    def _start(self) -> Record:
        plan, run = self._plan, self._run
        try:
            # Before the build, so that a missing key is told at once.
            variables = run.env | server_variables(run)
            setup = self._setup = self._setup or self._prepare()
            gpu = run.device == "cuda" and run.weights
            count = gpus_needed(run.variant, run.dtype, run.model.parameters, plan.runtime.machine, run.device)
            gpus = self._resources.enter_context(allotted(plan.cache, count, self._listener)) if gpu else []
            mailbox = Mailbox(self._resources.enter_context(plan.cache.scratch()))
            post(mailbox.setup, setup)
            program = launch(
                plan,
                self._lock,
                "serve",
                [mailbox.folder],
                log=self._log,
                folder=mailbox.folder,
                readable=readable_paths(run, setup, variables),
                env=variables,
            )
            program = dataclasses.replace(program, gpu=gpu, gpus=gpus, network=bool(run.url))
            poll = self._resources.enter_context(plan.runtime.start(self._lock, program))
        except OSError as error:
            raise RunFailure("not_run", f"its environment could not be set up: {error}") from error
        session = Session(mailbox, poll, self._log, plan.spec.file.timeout)
        record = self._step(f"{self._run.label}: starting", lambda _: session.started())
        if record.outcome == "skipped":
            raise RunFailure("skipped", record.reason)
        if record.ok:
            self._session = session
        else:
            self.close()
        return record
