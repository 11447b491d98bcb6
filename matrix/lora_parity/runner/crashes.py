"""Reads from a program's exit code and its log why it ended."""

import dataclasses
import itertools
import re
import signal
from pathlib import Path

from lora_parity_harness.cpu.vllm_kernels import FAILURE_MARK
from lora_parity_harness.protocol import (
    OUT_OF_MEMORY_WORDS,
    TRACEBACK_CHARACTERS,
    Record,
    crash,
    out_of_memory,
)

LOG_TAIL_BYTES = 16_000


def log_tail(log: Path, size: int = LOG_TAIL_BYTES) -> str:
    with log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - size))
        return file.read().decode("utf-8", "replace")


def why_ended(code: int, output: str) -> Record:
    """From an exit code and the program's last output."""
    lines = [line.strip() for line in output.splitlines()]
    if marked := [line.removeprefix(FAILURE_MARK) for line in lines if line.startswith(FAILURE_MARK)]:
        return crash(marked[-1], str(code))
    if memory := [line for line in lines if "Error" in line and re.search(OUT_OF_MEMORY_WORDS, line)]:
        return out_of_memory(memory[-1][-300:])
    # A process reports a signal as -N, and a container's shell as 128 + N.
    number = -code if code < 0 else code - 128
    name = signal.Signals(number).name if number in set(signal.Signals) else None
    how = f"was killed by {name}" if name else f"ended with exit code {code}"
    errors = [line[:300] for line in lines if line.partition(": ")[0].endswith(("Error", "Exception"))]
    hint = ", as happens when memory runs out" if number == signal.SIGKILL else ""
    error = " ".join([name or str(code), *(line.partition(": ")[0] for line in errors[-1:])])
    record = crash(f"the process {how}" + (f" after {errors[-1]}" if errors else hint), error)
    return dataclasses.replace(record, code=record.code or "killed") if number == signal.SIGKILL else record


#: How an engine says that one of its other processes has died, without saying why.
RELAYED = re.compile(
    r"Engine core initialization failed|EngineDeadError|EngineCore encountered an issue"
    r"|WorkerProc (initialization )?failed"
    r"|Engine process failed to start|Background loop has errored|scheduler died|Initialization failed|EOFError"
)
#: An exception's line, after whatever a process puts before each line of its output.
ERROR_LINE = re.compile(r"(?:^|[\])] +)((?:\w+\.)*(\w*(?:Error|Exception))(?:: .*)?)$", re.MULTILINE)


def with_root_cause(record: Record, output: str) -> Record:
    """Where the record only relays another process's death: the last error that was printed before that was noticed."""
    errors = list(itertools.takewhile(lambda line: not RELAYED.search(line[1]), ERROR_LINE.finditer(output)))
    if not (errors and RELAYED.search(record.reason)):
        return record
    found = errors[-1]
    said = found[1][:400]
    better = out_of_memory(said) if re.search(OUT_OF_MEMORY_WORDS, said) else crash(said, found[2])
    return dataclasses.replace(better, traceback=output[: found.end()][-TRACEBACK_CHARACTERS:])
