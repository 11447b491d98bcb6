"""Starts the harness's programs in an environment."""

import os
import time
from collections.abc import Sequence
from pathlib import Path

from lora_parity.core.events import Listener
from lora_parity.core.resources import harness_path
from lora_parity.envs.lock import Lock
from lora_parity.envs.programs.installing import install_programs, needed_folders, program_variables
from lora_parity.envs.runtimes.base import Launch
from lora_parity.envs.runtimes.ledger import environment_key, home_of
from lora_parity.envs.runtimes.overlay import build_overlay, overlay_folder
from lora_parity.runner.crashes import log_tail, why_ended
from lora_parity.runner.plan import Plan, Run

POLL_SECONDS = 0.05

#: Every program gets these. They keep it off the network, and its output readable.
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
    """Returns how to start one of the harness's modules in the lock's environment. It may write in `folder`."""
    harness = harness_path(plan.cache)
    home = home_of(plan.cache, environment_key(plan.runtime, lock))
    home.mkdir(parents=True, exist_ok=True)
    # Bytecode is made on first import and kept here, which costs far less than compiling every layer whole.
    locations = {"HOME": str(home), "PYTHONPYCACHEPREFIX": str(home / "bytecode")}
    code_folders = [harness]
    if lock.overlay:
        code_folders.append(overlay_folder(plan.cache, lock))
    locations["PYTHONPATH"] = os.pathsep.join(map(str, code_folders))
    return Launch(
        module,
        [str(argument) for argument in arguments],
        log,
        VARIABLES | (env or {}) | locations | program_variables(plan.cache, lock),
        [*code_folders, *needed_folders(plan.cache, lock), *readable],
        [home, folder],
    )


def run_to_end(plan: Plan, lock: Lock, program: Launch, seconds: float) -> str | None:
    """Runs a program for at most that many seconds. Returns why it failed, or None if it succeeded."""
    deadline = time.monotonic() + seconds
    with plan.start(lock, program) as poll:
        while (exit_code := poll()) is None:
            if time.monotonic() > deadline:
                return f"it did not finish in {seconds:g} seconds"
            time.sleep(POLL_SECONDS)
    if exit_code == 0:
        return None
    return why_ended(exit_code, log_tail(program.log)).reason


def build_environment(plan: Plan, run: Run, lock: Lock, log: Path, listener: Listener) -> None:
    """Builds the lock's environment. One that the user already has gets only its overlay, if it has one."""
    if lock.overlay:
        with listener.step(f"{run.label}: fetching {len(lock.overlay)} packages to lay over your environment"):
            build_overlay(plan.cache, lock, log)
    elif not lock.existing:
        with listener.step(f"{run.label}: building the environment") as update:
            plan.local_runtime.build(lock, log, update)
            install_programs(plan.cache, plan.index, lock, update)
