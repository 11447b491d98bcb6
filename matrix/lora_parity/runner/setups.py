"""Fetches and builds all that a run needs, and starts the harness's programs with it."""

import dataclasses
import itertools
import os
import re
import shutil
import signal
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from packaging.version import Version

from lora_parity.core.cache import digest
from lora_parity.core.errors import JobError, RunFailure
from lora_parity.core.events import Listener
from lora_parity.core.resources import KERNEL_BUILDER, harness_digest, harness_path
from lora_parity.core.runtimes import RUNTIMES
from lora_parity.envs.index import NoSourceArchive
from lora_parity.envs.lock import Lock
from lora_parity.envs.runtimes.base import Launch, build_failure
from lora_parity.envs.runtimes.ledger import environment_key, home_of
from lora_parity.runner.plan import Plan, Run
from lora_parity_harness.cpu.vllm_kernels import FAILURE_MARK
from lora_parity_harness.model_files import model_config
from lora_parity_harness.protocol import (
    KEY_VARIABLE,
    OUT_OF_MEMORY_WORDS,
    TRACEBACK_CHARACTERS,
    Record,
    Setup,
    crash,
    out_of_memory,
)
from lora_parity_harness.shrinking import HEADS, HIDDEN, size_of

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
    with plan.start(lock, program) as poll:
        while (code := poll()) is None:
            if time.monotonic() > deadline:
                return f"it did not finish in {seconds:g} seconds"
            time.sleep(0.05)
    return why_ended(code, log_tail(program.log)).reason if code else None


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


MOST_SECONDS = 3600


def head_sizes(model: Path) -> list[int]:
    """Empty where the config doesn't say, and then every size is compiled."""
    config = model_config(str(model))
    if config.get("qk_rope_head_dim"):
        return [config["qk_rope_head_dim"] + config.get("qk_nope_head_dim", 0)]
    named = (size for name, size in config.items() if name.endswith("head_dim") and not name.startswith("linear_"))
    sizes = {size for size in named if isinstance(size, int)}
    if not config.get("head_dim") and size_of(config, HIDDEN) and size_of(config, HEADS):
        sizes.add(size_of(config, HIDDEN) // size_of(config, HEADS))
    return sorted(sizes)


def kernels(plan: Plan, lock: Lock, model: Path, log: Path, listener: Listener) -> Path:
    """vLLM's CPU kernels, compiled once for each release, torch, base and head size."""
    version, sizes, runtime = lock.pins["vllm"], head_sizes(model), plan.runtime_of(lock)
    version = Version(version).public if lock.existing else version

    def compile_to(library: Path) -> None:
        if not runtime.machine.compiler:
            where = "its environment" if lock.existing else RUNTIMES[runtime.name].system
            raise RunFailure(
                "skipped", f"vLLM on the CPU needs g++ 12 or later for its kernels, and {where} has no g++"
            )
        with listener.step(f"compiling the CPU kernels of vllm {version}"), plan.cache.scratch() as folder:
            sdist, output = folder / "vllm.tar.gz", folder / "kernels.so"
            try:
                plan.index.download_sdist("vllm", version, sdist)
            except JobError as error:
                if lock.existing and isinstance(error, NoSourceArchive):
                    raise RunFailure("skipped", f"without a GPU, it needs kernels from its source: {error}") from error
                raise RunFailure(
                    "build_failed" if isinstance(error, NoSourceArchive) else "not_run", str(error)
                ) from error
            arguments: list[str | Path] = [sdist, output, *map(str, sizes)]
            program = launch(plan, lock, KERNEL_BUILDER, arguments, log=log, folder=folder, readable=[])
            if problem := run_to_end(plan, lock, program, MOST_SECONDS):
                raise build_failure(f"vLLM's CPU kernels: {problem}")
            shutil.move(output, library)

    key = digest(lock.pins["torch"], runtime.base(lock.target.python), sizes, harness_digest(KERNEL_BUILDER))
    return plan.cache.made("kernels", f"vllm-{version}-{key}.so", compile_to)


CERTIFICATES = ("SSL_CERT_FILE", "SSL_CERT_DIR")
PROXIES = ("http_proxy", "https_proxy", "no_proxy", "HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY")


def build_environment(plan: Plan, run: Run, lock: Lock, log: Path, listener: Listener) -> None:
    if not lock.existing:
        with listener.step(f"{run.label}: building the environment") as update:
            plan.local_runtime.build(lock, log, update)


def prepare(plan: Plan, run: Run, lock: Lock, log: Path, listener: Listener) -> Setup:
    tokenizer = run.tokenizer.folder()
    model = run.model.folder() if run.weights else tokenizer
    folders = {name: str(source.folder()) for name, source in run.adapters.items() if run.weights or run.url}
    build_environment(plan, run, lock, log, listener)
    served_as = run.variant.side.entry.served_as
    return Setup(
        engine=run.variant.engine,
        module=run.variant.kind.module,
        own_process=run.variant.kind.own_process,
        model=str(model),
        tokenizer=str(tokenizer),
        device=run.device,
        dtype=run.dtype,
        context=plan.context,
        weights=run.weights,
        adapters=list(dict.fromkeys(folders.values())),
        options=run.options | {name: str(path) for name, path in run.files.items()},
        settings=run.settings,
        trust_remote_code=plan.spec.file.trust_remote_code,
        shims=run.shims,
        kernels=str(kernels(plan, lock, model, log, listener)) if run.needs_kernels else None,
        interpreted=run.interpreted,
        cuda=run.variant.axes.get("cuda"),
        script=str(run.script) if run.script else None,
        url=run.url,
        served_names={folder: served_as.get(name, name) for name, folder in folders.items() if run.url},
    )


def server_variables(run: Run) -> dict[str, str]:
    """What it takes to reach a running server. They are no part of any key, and are written to no file."""
    if not run.url:
        return {}
    variables = {name: os.environ[name] for name in (*PROXIES, *CERTIFICATES) if name in os.environ}
    if name := run.variant.side.entry.api_key_variable:
        key = os.environ.get(name, "").strip()
        if not (key and key.isascii() and key.isprintable()):
            raise RunFailure("skipped", f"the variable {name} is not set to the server's key")
        variables[KEY_VARIABLE] = key
    return variables


def readable_paths(run: Run, setup: Setup, variables: Mapping[str, str]) -> list[Path]:
    paths = [Path(path) for path in (setup.model, setup.tokenizer, *setup.adapters, setup.kernels) if path]
    paths += [*run.files.values(), *([run.script.parent] if run.script else [])]
    return paths + [Path(variables[name]) for name in CERTIFICATES if os.path.exists(variables.get(name, ""))]
