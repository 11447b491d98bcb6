"""One run's engine on this machine."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable
from pathlib import Path

from lora_parity.events import Listener
from lora_parity.execution.gate import Need, Place
from lora_parity.execution.gpus import allotted
from lora_parity.execution.programs import launch
from lora_parity.execution.session import Session, beating
from lora_parity.execution.setups import prepare, readable_paths, server_variables
from lora_parity.plan import Plan, Run
from lora_parity.runtimes.base import append
from lora_parity.runtimes.eviction import trim
from lora_parity.runtimes.ledger import in_use
from lora_parity_harness.protocol import Mailbox, Record, Request, Setup, post

#: Threads that spin while they wait would starve another engine's. Their number, and so the rounding, stays the same.
SHARING_CORES = {"OMP_WAIT_POLICY": "PASSIVE"}


class LocalProcess:
    def __init__(
        self, plan: Plan, run: Run, log: Path, listener: Listener, on_prepared: Callable[[], None] = lambda: None
    ) -> None:
        assert run.lock
        self._on_prepared = on_prepared
        self._plan = plan
        self._run = run
        self._lock = run.lock
        self._log = log
        self._listener = listener
        self._resources = contextlib.ExitStack()
        self._variables: dict[str, str] = {}
        self._setup: Setup | None = None
        self._session: Session | None = None

    def prepare(self) -> None:
        plan, run = self._plan, self._run
        # Before the build, so that a missing key is told at once.
        self._variables = run.env | server_variables(run)
        if self._setup is None:
            self._log.parent.mkdir(parents=True, exist_ok=True)
            self._log.write_text("")
            self._listener.note(f"{run.label}: the log is {self._log}")
        self._resources.enter_context(in_use(plan.cache, plan.local_runtime, self._lock))
        self._setup = prepare(plan, run, self._lock, self._log, self._listener)
        if (limit := plan.spec.file.cache_limit) is not None:
            trim(plan.cache, limit)
        self._on_prepared()

    def move_to(self, place: Place) -> None:
        if self._run.device == "cpu" and place.engines > 1 and not any(need.alone for need in place.running):
            self._variables = SHARING_CORES | self._variables

    def start(self) -> Record:
        plan, run, setup = self._plan, self._run, self._setup
        assert setup
        count = Need.of(plan, run).gpus
        gpus = self._resources.enter_context(allotted(plan.cache, count, self._listener)) if count else []
        mailbox = Mailbox(self._resources.enter_context(plan.cache.scratch()))
        post(mailbox.setup, setup)
        program = launch(
            plan,
            self._lock,
            "serve",
            [mailbox.folder],
            log=self._log,
            folder=mailbox.folder,
            readable=readable_paths(run, setup, self._variables),
            env=self._variables,
        )
        program = dataclasses.replace(program, gpu=bool(count), gpus=gpus, network=bool(run.url))
        self._resources.enter_context(beating(mailbox))
        poll = self._resources.enter_context(plan.local_runtime.start(self._lock, program))
        self._session = Session(mailbox, poll, self._log, plan.spec.file.timeout)
        return self._session.started()

    def ask(self, request: Request, what: str, on_progress: Callable[[int], None]) -> Record:
        assert self._session
        if request.adapter is not None:
            request = dataclasses.replace(request, adapter=str(self._run.adapters[request.adapter].folder()))
        append(self._log, f"--- {what}")
        return self._session.ask(request, on_progress)

    def stop(self) -> None:
        self._session = None
        self._resources.close()
