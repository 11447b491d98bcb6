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
from lora_parity_harness.engines.base import Failure, Lacking, LoadedEngine, Refusal, Unavailable
from lora_parity_harness.measurements import measure, pieces
from lora_parity_harness.model_files import model_facts
from lora_parity_harness.requests import AnyRequest, BatchRequest, read_request
from lora_parity_harness.shimmed import SETUP_VARIABLE, imported_packages, prepare_worker

ORPHAN_SECONDS = 120
MOST_WARNINGS = 30


class Warnings:
    """Collects what the libraries warn about, through `warnings` or `logging`."""

    def __init__(self) -> None:
        self.seen: dict[str, None] = {}
        show = warnings.showwarning

        def note_and_show(message: Any, *args: Any, **kwargs: Any) -> None:
            self.seen[str(message)[:500]] = None
            show(message, *args, **kwargs)

        warnings.showwarning = note_and_show
        # A record factory sees every logger, also those that don't propagate, and leaves their handlers alone.
        make = logging.getLogRecordFactory()

        def make_and_note(*args: Any, **kwargs: Any) -> logging.LogRecord:
            record = make(*args, **kwargs)
            if record.levelno >= logging.WARNING:
                self._note(record)
            return record

        logging.setLogRecordFactory(make_and_note)

    def _note(self, record: logging.LogRecord) -> None:
        try:
            self.seen[record.getMessage()[:500]] = None
        except (TypeError, ValueError):
            self.seen[str(record.msg)[:500]] = None

    def take(self) -> list[str]:
        taken, self.seen = list(self.seen)[:MOST_WARNINGS], {}
        return taken


def failure(error: Exception, device: str = "") -> protocol.Record:
    traceback.print_exc()
    limit = protocol.cpu_limit(traceback.format_exc()) if device == "cpu" else None
    record = limit or _judged(error)
    return dataclasses.replace(
        record, traceback=traceback.format_exc()[-protocol.TRACEBACK_CHARACTERS :] * (record.outcome == "crashed")
    )


def _judged(error: Exception) -> protocol.Record:
    text = " ".join(str(error).split())
    # An engine may list all that it takes before it names what it was given.
    text = text if len(text) <= 400 else f"{text[:250]} ... {text[-145:]}"
    # These come first: a refusal is kept, and an engine may word a lack of memory or disk as one.
    if isinstance(error, MemoryError) or re.search(protocol.OUT_OF_MEMORY_WORDS, f"{type(error).__name__} {error}"):
        return protocol.out_of_memory(text)
    if isinstance(error, (Refusal, Unavailable)) and not re.search(protocol.FULL_DISK_WORDS, str(error)):
        outcome: protocol.Outcome = "unsupported" if isinstance(error, Refusal) else "skipped"
        return protocol.Record(outcome, reason=text, lacking=isinstance(error, Lacking))
    return protocol.crash(
        text if isinstance(error, Failure) else f"{type(error).__name__}: {text}", type(error).__name__
    )


def answer(engine: LoadedEngine, setup: protocol.Setup, request: AnyRequest, progress: Path) -> list[protocol.Item]:
    items = []
    for item in measure(engine, setup, request):
        items.append(item)
        with progress.open("ab") as file:
            file.write(b".")
    return items


def asked(setup: protocol.Setup, request: AnyRequest) -> dict[str, Any]:
    """What it takes to send the request again, beside what the record and its cell hold."""
    inputs = []
    if isinstance(request, BatchRequest):
        for batch in request.inputs:
            prompts = [prompt.ids for prompt in batch.prompts]
            inputs.append({"prompts": prompts, "long": batch.long.ids, "crowd": batch.crowd})
    return {"context": setup.context, "generation": request.generation, "inputs": inputs}


def end_when_orphaned(heartbeat: Path) -> None:
    """Frees the GPU if the orchestrator was killed before it could stop this process and its workers."""
    last, missed = None, 0
    while missed < ORPHAN_SECONDS:
        time.sleep(1)
        now = heartbeat.stat().st_mtime_ns if heartbeat.exists() else None
        last, missed = now, missed + 1 if now == last else 0
    if os.getpgrp() == os.getpid():
        os.killpg(0, signal.SIGKILL)
    os._exit(1)


def serve(mailbox: protocol.Mailbox) -> None:
    threading.Thread(target=end_when_orphaned, args=[mailbox.heartbeat], daemon=True).start()
    os.environ[SETUP_VARIABLE] = str(mailbox.setup)
    os.environ[shims.interpreted.LAUNCHES_VARIABLE] = str(mailbox.launches)
    setup = protocol.Setup(**protocol.fields_in(mailbox.setup))
    if setup.device == "cpu" and hasattr(os, "sched_getaffinity"):
        # Left alone, vLLM would compute on one thread.
        os.environ.setdefault("OMP_NUM_THREADS", str(min(protocol.MOST_THREADS, len(os.sched_getaffinity(0)))))
    noted = Warnings()
    try:
        if not setup.own_process:
            shims.apply(setup.shims, setup.kernels)
        engine = engines.start(setup)
        loaded = {**engine.describe(), **model_facts(setup.model)}
    except Exception as error:
        protocol.post(mailbox.record(0), failure(error, setup.device))
        return
    at_start = noted.take()
    protocol.post(mailbox.record(0), protocol.Record("ok"))
    for number in itertools.count(1):
        while not mailbox.request(number).exists():
            time.sleep(0.005)
        request = read_request(mailbox.request(number).read_text("utf-8"))
        try:
            mailbox.launches.write_text("")
            items = answer(engine, setup, request, mailbox.progress)
            launched = {"kernels": sorted(set(mailbox.launches.read_text().split()))} if setup.interpreted else {}
            record = protocol.Record(
                "ok",
                items,
                loaded={**loaded, **launched},
                warnings=at_start + noted.take(),
                imported=imported_packages(mailbox.folder),
                pieces=pieces(engine, items),
                unused_keys=getattr(engine, "unused_keys", []) if request.adapter else [],
            )
        except Exception as error:
            record = failure(error, setup.device)
        calls = {**getattr(engine, "calls", {}), "asked": asked(setup, request)}
        protocol.post(mailbox.record(number), dataclasses.replace(record, calls=calls))


if __name__ == "__main__":
    serve(protocol.Mailbox(Path(sys.argv[1])))
elif __name__ == "__mp_main__":
    prepare_worker()
