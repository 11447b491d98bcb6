"""Talks with a started engine through the files of its mailbox, and notices when it dies or falls silent."""

import contextlib
import dataclasses
import threading
import time
from collections.abc import Callable, Iterator
from datetime import datetime, timezone
from pathlib import Path

from lora_parity.envs.runtimes.base import Poll, append_to_log
from lora_parity.runner.crashes import LONG_TAIL_BYTES, last_traceback, log_tail, why_ended, with_root_cause
from lora_parity_harness.protocol import Mailbox, Record, cpu_limit, fields_in, post
from lora_parity_harness.requests import AnyRequest
from lora_parity_harness.signals import Waiter, wake

HEARTBEAT_SECONDS = 5
CLEAN_UP_SECONDS = 45
CLEAN_UP_PAUSE_SECONDS = 0.02
#: This starts the lines of a log that divide the engine's output into steps.
STEP_MARK = "--- "


@contextlib.contextmanager
def heartbeat(mailbox: Mailbox) -> Iterator[None]:
    """Shows the harness that its orchestrator is alive, also while it is asked nothing."""
    ended = threading.Event()

    def beat() -> None:
        while not ended.wait(HEARTBEAT_SECONDS):
            with contextlib.suppress(OSError):
                mailbox.heartbeat.touch()

    threading.Thread(target=beat, daemon=True).start()
    try:
        yield
    finally:
        ended.set()


def let_clean_up(mailbox: Mailbox) -> None:
    """Asks the harness to stop, and waits while it unloads what it has loaded into a server that will outlive it."""
    mailbox.stop.touch()
    deadline = time.monotonic() + CLEAN_UP_SECONDS
    while mailbox.must_clean_up.exists() and time.monotonic() < deadline:
        time.sleep(CLEAN_UP_PAUSE_SECONDS)


class Conversation:
    """The requests to one started engine, and its answers. If the engine dies or falls silent, the record says so."""

    def __init__(self, mailbox: Mailbox, poll: Poll, log: Path, timeout: float, *, on_cpu: bool) -> None:
        self._mailbox = mailbox
        self._poll = poll
        self._log = log
        self._timeout = timeout
        self._on_cpu = on_cpu
        #: The number of the last request. The answer with the number 0 says whether the engine started.
        self._request_number = 0
        self._waiter = Waiter(mailbox.to_orchestrator)

    def close(self) -> None:
        self._waiter.close()

    def wait_for_start(self) -> Record:
        """Returns the record that says whether the engine started."""
        return self._receive(lambda _: None)

    def ask(self, request: AnyRequest, title: str, on_progress: Callable[[int], None]) -> Record:
        """Returns the engine's answer. `title` is logged, and `on_progress` is told how many inputs are done."""
        append_to_log(self._log, f"{STEP_MARK}{title}")
        self._request_number += 1
        self._mailbox.progress.unlink(missing_ok=True)
        post(self._mailbox.request(self._request_number), request)
        wake(self._mailbox.to_harness)
        return self._receive(on_progress)

    def _receive(self, on_progress: Callable[[int], None]) -> Record:
        """Waits for the answer to the last request, and logs how that ended."""
        began = time.time()
        record = self._wait_for_answer(on_progress)
        if record.outcome == "crashed" and record.code != "out_of_memory":
            record = self._explained_by_log(record)
        if record.ok:
            # The log gets the engine's own time, which ends as it writes its answer.
            written = self._mailbox.record(self._request_number).stat().st_mtime
            seconds = max(0, written - began)
            timestamp = datetime.fromtimestamp(written, timezone.utc).isoformat(timespec="milliseconds")
            append_to_log(self._log, f"{STEP_MARK}ok after {seconds:.3f} s, at {timestamp}")
        else:
            append_to_log(self._log, f"{STEP_MARK}{record.outcome}: {record.reason}")
        return record

    def _explained_by_log(self, crashed: Record) -> Record:
        """Returns a truer record of a crash, if the error is in the output of another of the engine's processes."""
        if self._on_cpu:
            skipped = cpu_limit(_last_step(log_tail(self._log)))
            if skipped:
                return skipped
        return with_root_cause(crashed, _last_step(log_tail(self._log, LONG_TAIL_BYTES)))

    def _wait_for_answer(self, on_progress: Callable[[int], None]) -> Record:
        """Returns the engine's answer, or else a record of how it ended or that it made no progress in time."""
        answer_file = self._mailbox.record(self._request_number)
        inputs_done = 0
        kernel_launches = 0
        last_progress = time.monotonic()
        while True:
            # The process is polled first, so that an answer written just before it ended still counts.
            exit_code = self._poll()
            if answer_file.exists():
                return Record(**fields_in(answer_file))
            if exit_code is not None:
                output = log_tail(self._log)
                return dataclasses.replace(why_ended(exit_code, output), traceback=last_traceback(output))

            # The harness counts by making these two files longer.
            inputs_done_now = _file_size(self._mailbox.progress)
            if inputs_done_now > inputs_done:
                inputs_done = inputs_done_now
                last_progress = time.monotonic()
                on_progress(inputs_done)
            kernel_launches_now = _file_size(self._mailbox.launches)
            if kernel_launches_now != kernel_launches:
                kernel_launches = kernel_launches_now
                last_progress = time.monotonic()

            if time.monotonic() - last_progress > self._timeout:
                reason = f"no progress for {self._timeout:g} seconds (the spec's `timeout`)"
                return Record("timeout", reason=reason, error="timeout")
            self._waiter.wait()


def _last_step(output: str) -> str:
    """Returns the part of a log that belongs to its last step."""
    return output.rpartition(f"\n{STEP_MARK}")[2]


def _file_size(file: Path) -> int:
    return file.stat().st_size if file.exists() else 0
