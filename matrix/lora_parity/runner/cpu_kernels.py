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

#: How long the compiler may take.
MOST_SECONDS = 3600


def head_sizes(model: Path) -> list[int]:
    """Returns the sizes of a model's attention heads. If its config names none, every size has to be compiled."""
    config = model_config(str(model))
    if config.get("qk_rope_head_dim"):
        return [config["qk_rope_head_dim"] + config.get("qk_nope_head_dim", 0)]
    sizes = set()
    for name, size in config.items():
        if name.endswith("head_dim") and not name.startswith("linear_") and isinstance(size, int):
            sizes.add(size)
    if not config.get("head_dim") and size_of(config, HIDDEN) and size_of(config, HEADS):
        sizes.add(size_of(config, HIDDEN) // size_of(config, HEADS))
    return sorted(sizes)


def compiled_kernels(plan: Plan, lock: Lock, model: Path, log: Path, listener: Listener) -> Path:
    """Returns the library of vLLM's CPU kernels. It is compiled once for each release, torch, base and head size."""
    version = lock.pins["vllm"]
    if lock.existing:
        version = Version(version).public
    sizes = head_sizes(model)
    runtime = plan.runtime_of(lock)

    def compile_to(library: Path) -> None:
        if not runtime.machine.compiler:
            where = "its environment" if lock.existing else RUNTIMES[runtime.name].system
            reason = f"vLLM on the CPU needs g++ 12 or later for its kernels, and {where} has no g++"
            raise RunFailure("skipped", reason)
        with listener.step(f"compiling the CPU kernels of vllm {version}"), plan.cache.scratch() as folder:
            sdist = folder / "vllm.tar.gz"
            output = folder / "kernels.so"
            _download_source(plan, lock, version, sdist)
            arguments: list[str | Path] = [sdist, output, *map(str, sizes)]
            program = launch(plan, lock, KERNEL_BUILDER, arguments, log=log, folder=folder, readable=[])
            if problem := run_to_end(plan, lock, program, MOST_SECONDS):
                raise build_failure(f"vLLM's CPU kernels: {problem}")
            shutil.move(output, library)

    key = digest(lock.pins["torch"], runtime.base(lock.target.python), sizes, harness_digest(KERNEL_BUILDER))
    return plan.cache.made("kernels", f"vllm-{version}-{key}.so", compile_to)


def _download_source(plan: Plan, lock: Lock, version: str, sdist: Path) -> None:
    """Downloads the source archive of a vLLM release to `sdist`, or raises RunFailure."""
    try:
        plan.index.download_sdist("vllm", version, sdist)
    except NoSourceArchive as error:
        if lock.existing:
            raise RunFailure("skipped", f"without a GPU, it needs kernels from its source: {error}") from error
        raise RunFailure("build_failed", str(error)) from error
    except JobError as error:
        raise RunFailure("not_run", str(error)) from error
