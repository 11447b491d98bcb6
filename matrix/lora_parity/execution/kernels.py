"""vLLM's CPU kernels, compiled once for each release, torch, base and head size."""

from __future__ import annotations

import shutil
from pathlib import Path

from lora_parity.cache import digest
from lora_parity.environments.lock import Lock
from lora_parity.errors import JobError, RunFailure
from lora_parity.events import Listener
from lora_parity.execution.programs import launch, run_to_end
from lora_parity.plan import Plan
from lora_parity.resources import harness_digest
from lora_parity.runtimes.base import build_failure
from lora_parity_harness.model_files import model_config

MOST_SECONDS = 3600


def head_sizes(model: Path) -> list[int]:
    """Empty where the config doesn't say, and then every size is compiled."""
    config = model_config(str(model))
    sizes = {size for name, size in config.items() if name.endswith("head_dim") and isinstance(size, int)}
    if not config.get("head_dim") and config.get("hidden_size") and config.get("num_attention_heads"):
        sizes.add(config["hidden_size"] // config["num_attention_heads"])
    return sorted(sizes)


def kernels(plan: Plan, lock: Lock, model: Path, log: Path, listener: Listener) -> Path:
    version, sizes = lock.pins["vllm"], head_sizes(model)

    def compile_to(library: Path) -> None:
        if not plan.runtime.machine.compiler:
            where = "the base image" if plan.runtime.name == "docker" else "this machine"
            raise RunFailure(
                "skipped", f"vLLM on the CPU needs g++ 12 or later for its kernels, and {where} has no g++"
            )
        with listener.step(f"compiling the CPU kernels of vllm {version}"), plan.cache.scratch() as folder:
            sdist, output = folder / "vllm.tar.gz", folder / "kernels.so"
            try:
                plan.index.download_sdist("vllm", version, sdist)
            except JobError as error:
                raise RunFailure(
                    "build_failed" if "no source archive" in str(error) else "not_run", str(error)
                ) from error
            arguments: list[str | Path] = [sdist, output, *map(str, sizes)]
            program = launch(plan, lock, "cpu.vllm_kernels", arguments, log=log, folder=folder, readable=[])
            if problem := run_to_end(plan, lock, program, MOST_SECONDS):
                raise build_failure(f"vLLM's CPU kernels: {problem}")
            shutil.move(output, library)

    key = digest(lock.pins["torch"], plan.runtime.base(lock.target.python), sizes, harness_digest("vllm_kernels.py"))
    return plan.cache.made("kernels", f"vllm-{version}-{key}.so", compile_to)
