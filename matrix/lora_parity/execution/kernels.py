"""vLLM's CPU kernels, compiled once for each release, torch, base and head size."""

from __future__ import annotations

import json
import shutil
import time
from pathlib import Path

from lora_parity.cache import digest
from lora_parity.environments.lock import Lock
from lora_parity.errors import JobError, RunFailure
from lora_parity.events import Listener
from lora_parity.execution.programs import launch, log_tail, why_ended
from lora_parity.plan import Plan
from lora_parity.resources import harness_digest

MOST_SECONDS = 3600


def head_sizes(model: Path) -> list[int]:
    """Empty where the config doesn't say, and then every size is compiled."""
    config = json.loads((model / "config.json").read_text("utf-8-sig"))
    config = {**config, **(config.get("text_config") or {})}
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
                raise RunFailure("build_failed", str(error)) from error
            arguments: list[str | Path] = [sdist, output, *map(str, sizes)]
            program = launch(plan, lock, "cpu.vllm_kernels", arguments, log=log, folder=folder, readable=[])
            deadline = time.monotonic() + MOST_SECONDS
            with plan.runtime.start(lock, program) as poll:
                while (code := poll()) is None:
                    if time.monotonic() > deadline:
                        raise RunFailure(
                            "build_failed", f"vLLM's CPU kernels did not compile in {MOST_SECONDS} seconds"
                        )
                    time.sleep(0.2)
            if code:
                raise RunFailure("build_failed", f"vLLM's CPU kernels: {why_ended(code, log_tail(log))}")
            shutil.move(output, library)

    key = digest(lock.pins["torch"], plan.runtime.base(lock.target.python), sizes, harness_digest("vllm_kernels.py"))
    return plan.cache.made("kernels", f"vllm-{version}-{key}.so", compile_to)
