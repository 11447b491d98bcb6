"""Reads from a program's exit code and its log why it ended."""

import dataclasses
import re
import signal
from pathlib import Path

from lora_parity_harness.cpu.vllm_kernels import FAILURE_MARK
from lora_parity_harness.protocol import OUT_OF_MEMORY_WORDS, TRACEBACK_CHARACTERS, Record, crash, out_of_memory

#: This much of the end of a log holds the last error.
LOG_TAIL_BYTES = 16_000
#: This much of the end of a log holds all of one start, or of one request.
LONG_TAIL_BYTES = 1 << 20

#: How an engine says that one of its other processes has died, without saying why.
RELAYED_DEATH = re.compile(
    r"Engine core initialization failed|EngineDeadError|EngineCore encountered an issue"
    r"|WorkerProc (initialization )?failed"
    r"|Engine process failed to start|Background loop has errored|scheduler died|Initialization failed|EOFError"
)
#: An exception's line, after whatever a process puts before each line of its output.
ERROR_LINE = re.compile(
    r"(?:^|[\])] +)(?P<error>(?:\w+\.)*(?P<class_name>\w*(?:Error|Exception))(?:: .*)?)$", re.MULTILINE
)


def log_tail(log: Path, size: int = LOG_TAIL_BYTES) -> str:
    """Returns the last `size` bytes of a log, as text."""
    with log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - size))
        return file.read().decode("utf-8", "replace")


def last_traceback(output: str) -> str:
    """Returns the start of the last Python traceback in a program's output, or nothing if it has none."""
    start = output.rfind("Traceback (most recent call last)")
    if start < 0:
        return ""
    return output[start : start + TRACEBACK_CHARACTERS]


def why_ended(code: int, output: str) -> Record:
    """Returns the record of a program that ended with this exit code, after this last output."""
    lines = [line.strip() for line in output.splitlines()]
    stated_reasons = [line.removeprefix(FAILURE_MARK) for line in lines if line.startswith(FAILURE_MARK)]
    if stated_reasons:
        return crash(stated_reasons[-1], str(code))
    memory_errors = [line for line in lines if "Error" in line and re.search(OUT_OF_MEMORY_WORDS, line)]
    if memory_errors:
        return out_of_memory(memory_errors[-1][-300:])

    killer = _signal_of(code)
    if killer:
        reason = f"the process was killed by {killer.name}"
        error = killer.name
    else:
        reason = f"the process ended with exit code {code}"
        error = str(code)
    exception_lines = [line[:300] for line in lines if _before_colon(line).endswith(("Error", "Exception"))]
    if exception_lines:
        reason += f" after {exception_lines[-1]}"
        error += f" {_before_colon(exception_lines[-1])}"
    elif killer == signal.SIGKILL:
        reason += ", as happens when memory runs out"

    record = crash(reason, error)
    if killer == signal.SIGKILL and not record.code:
        return dataclasses.replace(record, code="killed")
    return record


def _signal_of(exit_code: int) -> signal.Signals | None:
    """Returns the signal that ended a program, if any. A process reports N as -N, a container's shell as 128 + N."""
    number = -exit_code if exit_code < 0 else exit_code - 128
    try:
        return signal.Signals(number)
    except ValueError:
        return None


def _before_colon(line: str) -> str:
    return line.partition(": ")[0]


def with_root_cause(record: Record, output: str) -> Record:
    """Returns the record of the true error, where the given one only relays the death of another process.

    The true error is the last one that was printed before that death was noticed.
    """
    if not RELAYED_DEATH.search(record.reason):
        return record
    root_cause = None
    for match in ERROR_LINE.finditer(output):
        if RELAYED_DEATH.search(match["error"]):
            break
        root_cause = match
    if root_cause is None:
        return record

    message = root_cause["error"][:400]
    traceback = output[: root_cause.end()][-TRACEBACK_CHARACTERS:]
    if re.search(OUT_OF_MEMORY_WORDS, message):
        return dataclasses.replace(out_of_memory(message), traceback=traceback)
    return dataclasses.replace(crash(message, root_cause["class_name"]), traceback=traceback)
