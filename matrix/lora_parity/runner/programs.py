"""Starts the harness's programs with their own home, caches and variables, and says why they ended."""

from __future__ import annotations

import dataclasses
import re
import signal
import time
from collections.abc import Sequence
from pathlib import Path

from lora_parity.core.resources import harness_path
from lora_parity.envs.lock import Lock
from lora_parity.envs.runtimes.base import Launch
from lora_parity.envs.runtimes.ledger import environment_key, home_of
from lora_parity.runner.plan import Plan
from lora_parity_harness.cpu.vllm_kernels import FAILURE_MARK
from lora_parity_harness.protocol import OUT_OF_MEMORY_WORDS, Record, crash, out_of_memory

VARIABLES = {
    "HF_HUB_OFFLINE": "1",
    "TRANSFORMERS_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "DO_NOT_TRACK": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "TOKENIZERS_PARALLELISM": "false",
    "PYTHONUNBUFFERED": "1",
    "PYTHONUTF8": "1",
    "PYTHONFAULTHANDLER": "1",
    # torch asks for the user's name, and a container's user has no entry in /etc/passwd.
    "USER": "lora-parity",
}
LOG_TAIL_BYTES = 16_000


def launch(
    plan: Plan,
    lock: Lock,
    module: str,
    arguments: Sequence[str | Path],
    *,
    log: Path,
    folder: Path,
    readable: Sequence[Path],
    env: dict[str, str] | None = None,
) -> Launch:
    """`folder` is the program's to write in."""
    harness = harness_path(plan.cache)
    home = home_of(plan.cache, environment_key(plan.runtime, lock))
    home.mkdir(parents=True, exist_ok=True)
    # Bytecode is made on first import and kept here, which costs far less than compiling every layer whole.
    own = {"HOME": str(home), "PYTHONPYCACHEPREFIX": str(home / "bytecode"), "PYTHONPATH": str(harness)}
    return Launch(
        module,
        [str(argument) for argument in arguments],
        log,
        VARIABLES | (env or {}) | own,
        [harness, *readable],
        [home, folder],
    )


def run_to_end(plan: Plan, lock: Lock, program: Launch, seconds: float) -> str | None:
    """Why it failed, if it did."""
    deadline = time.monotonic() + seconds
    with plan.local_runtime.start(lock, program) as poll:
        while (code := poll()) is None:
            if time.monotonic() > deadline:
                return f"it did not finish in {seconds:g} seconds"
            time.sleep(0.05)
    return why_ended(code, log_tail(program.log)).reason if code else None


def log_tail(log: Path) -> str:
    with log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - LOG_TAIL_BYTES))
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
