"""Starts one engine and answers requests until it is stopped: python -m lora_parity_harness.serve MAILBOX"""

from __future__ import annotations

import dataclasses
import itertools
import logging
import os
import re
import signal
import sys
import threading
import time
import traceback
import warnings
from pathlib import Path
from typing import Any

from lora_parity_harness import engines, protocol
from lora_parity_harness.cpu import shims
from lora_parity_harness.engines.base import Failure, Lacking, Refusal, Unavailable
from lora_parity_harness.measurements import measure, pieces
from lora_parity_harness.model_files import model_facts
from lora_parity_harness.protocol import Item, Mailbox, Record, Setup
from lora_parity_harness.requests import AnyRequest, BatchRequest, SwapRequest, read_request
from lora_parity_harness.shimmed import SETUP_VARIABLE, imported_packages, prepare_worker
from lora_parity_harness.signals import Waiter, wake

#: The harness ends when the orchestrator has given no sign of life for this long.
ORPHAN_SECONDS = 120
MOST_WARNINGS = 30
WARNING_CHARACTERS = 500


class WarningCollector:
    """Collects what the libraries in this process warn about, through `warnings` or `logging`."""

    def __init__(self) -> None:
        #: The keys are the messages, in the order in which each first came.
        self._messages: dict[str, None] = {}
        self._show_warning = warnings.showwarning
        warnings.showwarning = self._note_and_show
        # A record factory sees every logger, also those that don't propagate, and leaves their handlers alone.
        self._make_log_record = logging.getLogRecordFactory()
        logging.setLogRecordFactory(self._make_and_note)

    def _note(self, message: object) -> None:
        self._messages[str(message)[:WARNING_CHARACTERS]] = None

    def _note_and_show(self, message: Any, *args: Any, **kwargs: Any) -> None:
        self._note(message)
        self._show_warning(message, *args, **kwargs)

    def _make_and_note(self, *args: Any, **kwargs: Any) -> logging.LogRecord:
        log_record = self._make_log_record(*args, **kwargs)
        if log_record.levelno >= logging.WARNING:
            try:
                self._note(log_record.getMessage())
            except (TypeError, ValueError):
                self._note(log_record.msg)
        return log_record

    def take(self) -> list[str]:
        """Returns the first warnings since the last call, and forgets them all."""
        messages = list(self._messages)[:MOST_WARNINGS]
        self._messages = {}
        return messages


class Responder:
    """Starts the engine, and then makes the record for each request."""

    def __init__(self, mailbox: Mailbox, setup: Setup) -> None:
        self._mailbox = mailbox
        self._setup = setup
        self._launches = shims.interpreted.LaunchLog(mailbox.launches)
        self._warnings = WarningCollector()
        if not setup.own_process:
            shims.apply(setup.shims, setup.kernels)
        self._engine = engines.start(setup)
        self._loaded = {**self._engine.describe(), **model_facts(setup.model)}
        self._start_warnings = self._warnings.take()

    def answer(self, request: AnyRequest) -> Record:
        """Returns the record of the request's items, or of why there are none."""
        try:
            record = self._measured(request)
        except Exception as error:
            record = _failure(error, self._setup.device)
        calls = {**self._engine.calls, "asked": _to_ask_again(self._setup, request)}
        return dataclasses.replace(record, calls=calls)

    def _measured(self, request: AnyRequest) -> Record:
        self._launches.clear()
        items: list[Item] = []
        for item in measure(self._engine, self._setup, request):
            items.append(item)
            with self._mailbox.progress.open("ab") as progress:
                progress.write(b".")
            wake(self._mailbox.to_orchestrator)
        loaded = dict(self._loaded)
        if self._setup.interpreted:
            loaded["kernels"] = self._launches.kernel_names()
        return Record(
            "ok",
            items,
            loaded=loaded,
            warnings=self._start_warnings + self._warnings.take(),
            imported=imported_packages(self._mailbox.folder),
            pieces=pieces(self._engine, items),
            unused_keys=self._engine.unused_keys if request.adapter else [],
        )


def _to_ask_again(setup: Setup, request: AnyRequest) -> dict[str, Any]:
    """Returns what it takes to send the request again, beside what the record and its cell hold."""
    inputs = []
    if isinstance(request, BatchRequest):
        for batch in request.inputs:
            prompts = [prompt.ids for prompt in batch.prompts]
            inputs.append({"prompts": prompts, "long": batch.long.ids, "crowd": batch.crowd})
    if isinstance(request, SwapRequest):
        inputs = [{"prompts": [prompt.ids for prompt in swap.prompts]} for swap in request.inputs]
    return {"context": setup.context, "generation": request.generation, "inputs": inputs}


def _failure(error: Exception, device: str) -> Record:
    """Prints the exception that is being handled, and returns its record. Only a crash keeps the traceback."""
    traceback.print_exc()
    traceback_text = traceback.format_exc()
    cpu_limit = protocol.cpu_limit(traceback_text) if device == "cpu" else None
    record = cpu_limit or _record_of(error)
    if record.outcome != "crashed":
        return record
    return dataclasses.replace(record, traceback=traceback_text[-protocol.TRACEBACK_CHARACTERS :])


def _record_of(error: Exception) -> Record:
    """Returns the record that an exception's class and message call for."""
    class_name = type(error).__name__
    reason = _one_short_line(str(error))
    # Memory and disk come first: a refusal is kept, and an engine may word a lack of either as one.
    if isinstance(error, MemoryError) or re.search(protocol.OUT_OF_MEMORY_WORDS, f"{class_name} {error}"):
        return protocol.out_of_memory(reason)
    disk_is_full = re.search(protocol.FULL_DISK_WORDS, str(error))
    if isinstance(error, Refusal) and not disk_is_full:
        return Record("unsupported", reason=reason, lacking=isinstance(error, Lacking))
    if isinstance(error, Unavailable) and not disk_is_full:
        return Record("skipped", reason=reason)
    if isinstance(error, Failure):
        return protocol.crash(reason, class_name)
    return protocol.crash(f"{class_name}: {reason}", class_name)


def _one_short_line(message: str) -> str:
    """Keeps both ends of a long message, since an engine may list all that it takes before it names what it got."""
    line = " ".join(message.split())
    if len(line) <= 400:
        return line
    return f"{line[:250]} ... {line[-145:]}"


def _end_when_orphaned(heartbeat: Path) -> None:
    """Frees the GPU if the orchestrator was killed before it could stop this process and its workers."""
    last_beat = None
    silent_seconds = 0
    while silent_seconds < ORPHAN_SECONDS:
        time.sleep(1)
        beat = heartbeat.stat().st_mtime_ns if heartbeat.exists() else None
        silent_seconds = silent_seconds + 1 if beat == last_beat else 0
        last_beat = beat
    if os.getpgrp() == os.getpid():
        os.killpg(0, signal.SIGKILL)
    os._exit(1)


def _wait_for_request(file: Path, waiter: Waiter) -> AnyRequest:
    while not file.exists():
        waiter.wait()
    return read_request(file.read_text("utf-8"))


def _answer(mailbox: Mailbox, number: int, record: Record) -> None:
    protocol.post(mailbox.record(number), record)
    wake(mailbox.to_orchestrator)


def serve(mailbox: Mailbox) -> None:
    """Answers the setup in the mailbox, and then each request. It returns only if the engine can't be started."""
    threading.Thread(target=_end_when_orphaned, args=[mailbox.heartbeat], daemon=True).start()
    os.environ[SETUP_VARIABLE] = str(mailbox.setup)
    setup = Setup(**protocol.fields_in(mailbox.setup))
    if setup.device == "cpu" and hasattr(os, "sched_getaffinity"):
        # Left alone, vLLM would compute on one thread.
        threads = min(protocol.MOST_THREADS, len(os.sched_getaffinity(0)))
        os.environ.setdefault("OMP_NUM_THREADS", str(threads))
    try:
        responder = Responder(mailbox, setup)
    except Exception as error:
        _answer(mailbox, 0, _failure(error, setup.device))
        return
    waiter = Waiter(mailbox.to_harness)
    _answer(mailbox, 0, Record("ok"))
    for number in itertools.count(1):
        request = _wait_for_request(mailbox.request(number), waiter)
        _answer(mailbox, number, responder.answer(request))


if __name__ == "__main__":
    serve(Mailbox(Path(sys.argv[1])))
elif __name__ == "__mp_main__":
    # multiprocessing imports this module under that name in each worker that an engine spawns.
    prepare_worker()
