"""A conversation with one started engine."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from datetime import datetime, timezone
from pathlib import Path

from lora_parity.execution.programs import log_tail, why_ended
from lora_parity.runtimes.base import append
from lora_parity.runtimes.running import Poll
from lora_parity_harness.protocol import Mailbox, Record, Request, fields_in, post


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


class Session:
    """A dead or silent engine is answered for, with a `crashed` or `timeout` record."""

    def __init__(self, mailbox: Mailbox, poll: Poll, log: Path, timeout: float) -> None:
        self._mailbox = mailbox
        self._poll = poll
        self._log = log
        self._timeout = timeout
        self._asked = 0

    def started(self) -> Record:
        return self._wait(lambda _: None)

    def ask(self, request: Request, on_progress: Callable[[int], None]) -> Record:
        """`on_progress` is told how many inputs are done."""
        self._asked += 1
        self._mailbox.progress.unlink(missing_ok=True)
        post(self._mailbox.request(self._asked), request)
        return self._wait(on_progress)

    def _wait(self, on_progress: Callable[[int], None]) -> Record:
        """The log gets the engine's own time, which ends as it writes its answer."""
        began = time.time()
        record = self._answer(on_progress)
        if record.ok:
            written = self._mailbox.record(self._asked).stat().st_mtime
            at = datetime.fromtimestamp(written, timezone.utc).isoformat(timespec="milliseconds")
            append(self._log, f"--- ok after {max(0, written - began):.3f} s, at {at}")
        else:
            append(self._log, f"--- {record.outcome}: {record.reason}")
        return record

    def _answer(self, on_progress: Callable[[int], None]) -> Record:
        answer, progress = self._mailbox.record(self._asked), self._mailbox.progress
        done, since = 0, time.monotonic()
        pause = 0.001
        while True:
            # In this order, so that an answer written just before the process ended still counts.
            code = self._poll()
            if answer.exists():
                return Record(**fields_in(answer))
            if code is not None:
                return Record("crashed", reason=why_ended(code, log_tail(self._log)))
            if (count := progress.stat().st_size if progress.exists() else 0) > done:
                done, since = count, time.monotonic()
                on_progress(done)
            if time.monotonic() - since > self._timeout:
                return Record("timeout", reason=f"no progress for {self._timeout:g} seconds (the spec's `timeout`)")
            time.sleep(pause := min(1.2 * pause, 0.02))
