"""Compiles vLLM's CPU kernels, which its wheels lack."""

import shutil
from pathlib import Path

from packaging.version import Version

from lora_parity.core.cache import digest
from lora_parity.core.errors import JobError, RunFailure
from lora_parity.core.events import Listener
from lora_parity.core.resources import KERNEL_BUILDER, harness_digest
from lora_parity.core.runtimes import RUNTIMES
from lora_parity.envs.index import NoSourceArchive
from lora_parity.envs.lock import Lock
from lora_parity.envs.runtimes.base import build_failure
from lora_parity.runner.plan import Plan
from lora_parity.runner.programs import launch, run_to_end
from lora_parity_harness.model_files import model_config
from lora_parity_harness.shrinking import HEADS, HIDDEN, size_of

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
