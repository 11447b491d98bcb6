"""One run's engine: built and started when first asked, and started again after it dies."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable
from pathlib import Path

from lora_parity.environments.lock import Lock
from lora_parity.errors import RunFailure
from lora_parity.events import Listener
from lora_parity.execution.kernels import kernels
from lora_parity.execution.programs import launch
from lora_parity.execution.session import Session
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
        plan, run = self._plan, self._run
        self._log.parent.mkdir(parents=True, exist_ok=True)
        self._log.write_text("")
        self._listener.note(f"{run.label}: the log is {self._log}")
        tokenizer = run.tokenizer.folder()
        model = run.model.folder() if run.weights else tokenizer
        adapters = list(dict.fromkeys(str(source.folder()) for source in run.adapters.values())) if run.weights else []
        with self._listener.step(f"{run.label}: building the environment") as update:
            plan.runtime.build(self._lock, self._log, update)
        self._on_built()
        return Setup(
            engine=run.variant.engine,
            model=str(model),
            tokenizer=str(tokenizer),
            device=plan.device,
            dtype=run.dtype,
            context=plan.context,
            weights=run.weights,
            adapters=adapters,
            options=run.options,
            trust_remote_code=plan.spec.file.trust_remote_code,
            shims=run.shims,
            kernels=str(kernels(plan, self._lock, model, self._log, self._listener)) if run.needs_kernels else None,
        )

    def _start(self) -> Record:
        plan = self._plan
        try:
            setup = self._setup = self._setup or self._prepare()
            mailbox = Mailbox(self._resources.enter_context(plan.cache.scratch()))
            post(mailbox.setup, setup)
            paths = [Path(path) for path in (setup.model, setup.tokenizer, *setup.adapters, setup.kernels) if path]
            program = launch(
                plan,
                self._lock,
                "serve",
                [mailbox.folder],
                log=self._log,
                folder=mailbox.folder,
                readable=paths,
                env=self._run.env,
            )
            poll = self._resources.enter_context(plan.runtime.start(self._lock, program))
        except OSError as error:
            raise RunFailure("not_run", f"its environment could not be set up: {error}") from error
        session = Session(mailbox, poll, self._log, plan.spec.file.timeout)
        record = self._step(f"{self._run.label}: starting", lambda _: session.started())
        if record.outcome == "skipped":
            raise RunFailure("skipped", record.reason)
        if record.ok:
            self._session = session
        return record
