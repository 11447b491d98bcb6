"""One run's engine as a process on this machine, and the conversation with it."""

import contextlib
import dataclasses
import re
import threading
import time
from collections.abc import Callable, Iterator
from datetime import datetime, timezone
from pathlib import Path

from lora_parity.core import events
from lora_parity.core.events import Listener
from lora_parity.core.resources import SERVER
from lora_parity.envs.runtimes.base import Poll, append
from lora_parity.envs.runtimes.ledger import in_use, trim
from lora_parity.runner.crashes import log_tail, why_ended, with_root_cause
from lora_parity.runner.plan import Plan, Run
from lora_parity.runner.programs import launch
from lora_parity.runner.scheduler import Host, ResourceRequest, allotted
from lora_parity.runner.setups import prepare, readable_paths, server_variables
from lora_parity_harness.protocol import (
    TRACEBACK_CHARACTERS,
    Mailbox,
    Record,
    Setup,
    cpu_limit,
    fields_in,
    post,
)
from lora_parity_harness.requests import AnyRequest


@contextlib.contextmanager
def beating(mailbox: Mailbox) -> Iterator[None]:
    """Shows the harness that its orchestrator is alive, also while it is asked nothing."""
    ended = threading.Event()

    def beat() -> None:
        while not ended.wait(5):
            with contextlib.suppress(OSError):
                mailbox.heartbeat.touch()

    threading.Thread(target=beat, daemon=True).start()
    try:
        yield
    finally:
        ended.set()


def _size(file: Path) -> int:
    return file.stat().st_size if file.exists() else 0


#: Bytes of a log that hold all of one start, or of one request.
LONG_TAIL = 1 << 20


class EngineSession:
    """A conversation with one started engine. If that dies or falls silent, the record says so."""

    def __init__(self, mailbox: Mailbox, poll: Poll, log: Path, timeout: float, on_cpu: bool = False) -> None:
        self._on_cpu = on_cpu
        self._mailbox = mailbox
        self._poll = poll
        self._log = log
        self._timeout = timeout
        self._asked = 0

    def started(self) -> Record:
        return self._wait(lambda _: None)

    def ask(self, request: AnyRequest, on_progress: Callable[[int], None]) -> Record:
        """`on_progress` is told how many inputs are done."""
        self._asked += 1
        self._mailbox.progress.unlink(missing_ok=True)
        post(self._mailbox.request(self._asked), request)
        return self._wait(on_progress)

    def _wait(self, on_progress: Callable[[int], None]) -> Record:
        """The log gets the engine's own time, which ends as it writes its answer."""
        began = time.time()
        record = self._answer(on_progress)
        if record.outcome == "crashed" and record.code != "out_of_memory":
            # The true error can be in the output of another of the engine's processes.
            limit = self._on_cpu and cpu_limit(log_tail(self._log).rpartition("\n--- ")[2])
            record = limit or with_root_cause(record, log_tail(self._log, LONG_TAIL).rpartition("\n--- ")[2])
        if record.ok:
            written = self._mailbox.record(self._asked).stat().st_mtime
            at = datetime.fromtimestamp(written, timezone.utc).isoformat(timespec="milliseconds")
            append(self._log, f"--- ok after {max(0, written - began):.3f} s, at {at}")
        else:
            append(self._log, f"--- {record.outcome}: {record.reason}")
        return record

    def _answer(self, on_progress: Callable[[int], None]) -> Record:
        answer, progress = self._mailbox.record(self._asked), self._mailbox.progress
        done, launched, since = 0, 0, time.monotonic()
        pause = 0.001
        while True:
            # In this order, so that an answer written just before the process ended still counts.
            code = self._poll()
            if answer.exists():
                return Record(**fields_in(answer))
            if code is not None:
                output = log_tail(self._log)
                trace = output[output.rfind("Traceback (most recent call last)") :] * ("Traceback (most" in output)
                return dataclasses.replace(why_ended(code, output), traceback=trace[:TRACEBACK_CHARACTERS])
            if (count := _size(progress)) > done:
                done, since = count, time.monotonic()
                on_progress(done)
            if (size := _size(self._mailbox.launches)) != launched:
                launched, since = size, time.monotonic()
            if time.monotonic() - since > self._timeout:
                reason = f"no progress for {self._timeout:g} seconds (the spec's `timeout`)"
                return Record("timeout", reason=reason, error="timeout")
            time.sleep(pause := min(1.2 * pause, 0.02))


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
        self._session: EngineSession | None = None
        #: What only its log says of the engine.
        self._loaded: dict[str, str] = {}

    def prepare(self) -> None:
        plan, run = self._plan, self._run
        # Before the build, so that a missing key is told at once.
        self._variables = run.env | server_variables(run)
        if self._setup is None:
            self._log.parent.mkdir(parents=True, exist_ok=True)
            self._log.write_text("")
            events.log.info("%s: the log is %s", run.label, self._log)
        self._resources.enter_context(in_use(plan.cache, plan.local_runtime, self._lock))
        self._setup = prepare(plan, run, self._lock, self._log, self._listener)
        if (limit := plan.spec.file.cache_limit) is not None:
            trim(plan.cache, limit)
        self._on_prepared()

    def move_to(self, host: Host) -> None:
        if self._run.device == "cpu" and host.engines > 1 and not any(needed.alone for needed in host.running):
            self._variables = SHARING_CORES | self._variables

    def start(self) -> Record:
        plan, run, setup = self._plan, self._run, self._setup
        assert setup
        count = ResourceRequest.of(plan, run).gpus
        gpus = self._resources.enter_context(allotted(plan.cache, count, self._listener)) if count else []
        mailbox = Mailbox(self._resources.enter_context(plan.cache.scratch()))
        shares = [gpu.free_share for gpu in gpus if gpu.free_share]
        post(mailbox.setup, dataclasses.replace(setup, free_share=min(shares, default=None)))
        program = launch(
            plan,
            self._lock,
            SERVER,
            [mailbox.folder],
            log=self._log,
            folder=mailbox.folder,
            readable=readable_paths(run, setup, self._variables),
            env=self._variables,
        )
        program = dataclasses.replace(program, gpu=bool(count), gpus=gpus, network=bool(run.url))
        self._resources.enter_context(beating(mailbox))
        poll = self._resources.enter_context(plan.start(self._lock, program))
        self._session = EngineSession(mailbox, poll, self._log, plan.spec.file.timeout, run.device == "cpu")
        record = self._session.started()
        if run.device == "cuda" and (pattern := run.variant.kind.attention_line):
            names = re.findall(pattern, log_tail(self._log, LONG_TAIL))
            self._loaded = {"attention": names[-1]} if names else {}
        how = run.kernels.caveat or run.subject.caveat
        if how and record.outcome == "crashed" and record.code in ("", "killed"):
            # No adapter and no case has reached it yet, and it has never started like this for a user.
            reason = f"it doesn't start {how}, which may be this tool's doing: {record.reason}"
            return Record("skipped", reason=reason, code="cpu_limit")
        return record

    def ask(self, request: AnyRequest, what: str, on_progress: Callable[[int], None]) -> Record:
        assert self._session
        if request.adapter is not None:
            request = dataclasses.replace(request, adapter=str(self._run.adapters[request.adapter].folder()))
        append(self._log, f"--- {what}")
        record = self._session.ask(request, on_progress)
        return dataclasses.replace(record, loaded=record.loaded | self._loaded) if record.ok else record

    def stop(self) -> None:
        self._session = None
        self._resources.close()
