"""Fetches and builds all that a run needs, and describes it to the harness."""

from __future__ import annotations

import os
import shutil
from collections.abc import Mapping
from pathlib import Path

from lora_parity.core.cache import digest
from lora_parity.core.errors import JobError, RunFailure
from lora_parity.core.events import Listener
from lora_parity.core.resources import KERNEL_BUILDER, harness_digest
from lora_parity.core.runtimes import RUNTIMES
from lora_parity.envs.index import NoSourceArchive
from lora_parity.envs.lock import Lock
from lora_parity.envs.runtimes.base import build_failure
from lora_parity.runner.plan import Plan, Run
from lora_parity.runner.programs import launch, run_to_end
from lora_parity_harness.model_files import model_config
from lora_parity_harness.protocol import KEY_VARIABLE, Setup

MOST_SECONDS = 3600


def head_sizes(model: Path) -> list[int]:
    """Empty where the config doesn't say, and then every size is compiled."""
    config = model_config(str(model))
    sizes = {size for name, size in config.items() if name.endswith("head_dim") and isinstance(size, int)}
    if not config.get("head_dim") and config.get("hidden_size") and config.get("num_attention_heads"):
        sizes.add(config["hidden_size"] // config["num_attention_heads"])
    return sorted(sizes)


def kernels(plan: Plan, lock: Lock, model: Path, log: Path, listener: Listener) -> Path:
    """vLLM's CPU kernels, compiled once for each release, torch, base and head size."""
    version, sizes = lock.pins["vllm"], head_sizes(model)

    def compile_to(library: Path) -> None:
        if not plan.runtime.machine.compiler:
            where = RUNTIMES[plan.runtime.name].system
            raise RunFailure(
                "skipped", f"vLLM on the CPU needs g++ 12 or later for its kernels, and {where} has no g++"
            )
        with listener.step(f"compiling the CPU kernels of vllm {version}"), plan.cache.scratch() as folder:
            sdist, output = folder / "vllm.tar.gz", folder / "kernels.so"
            try:
                plan.index.download_sdist("vllm", version, sdist)
            except JobError as error:
                raise RunFailure(
                    "build_failed" if isinstance(error, NoSourceArchive) else "not_run", str(error)
                ) from error
            arguments: list[str | Path] = [sdist, output, *map(str, sizes)]
            program = launch(plan, lock, KERNEL_BUILDER, arguments, log=log, folder=folder, readable=[])
            if problem := run_to_end(plan, lock, program, MOST_SECONDS):
                raise build_failure(f"vLLM's CPU kernels: {problem}")
            shutil.move(output, library)

    key = digest(lock.pins["torch"], plan.runtime.base(lock.target.python), sizes, harness_digest(KERNEL_BUILDER))
    return plan.cache.made("kernels", f"vllm-{version}-{key}.so", compile_to)


CERTIFICATES = ("SSL_CERT_FILE", "SSL_CERT_DIR")
PROXIES = ("http_proxy", "https_proxy", "no_proxy", "HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY")


def build_environment(plan: Plan, run: Run, lock: Lock, log: Path, listener: Listener) -> None:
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
