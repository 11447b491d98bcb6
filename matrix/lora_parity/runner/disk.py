"""Estimates the disk space that a plan's environments need, and checks that this machine has it."""

import shutil
from collections.abc import Callable, Iterable

from packaging.version import Version

from lora_parity.core.errors import JobError, RunFailure
from lora_parity.core.runtimes import RUNTIMES
from lora_parity.core.text import gigabytes
from lora_parity.envs.lock import Layer
from lora_parity.envs.programs.installing import unfetched_builds
from lora_parity.envs.quirks import quirks
from lora_parity.envs.runtimes.ledger import environment_bytes
from lora_parity.runner.plan import Plan, Run

#: How many times larger wheels are once unpacked, as measured for vLLM 0.31.0 with all that it needs on a GPU.
UNPACKING_FACTOR = 2.1
#: The same for conda's packages, as measured for llama.cpp 9222 with MKL.
CONDA_UNPACKING_FACTOR = 4.6
#: A guess at NVIDIA's image and at the toolkit that is copied out of it, for each CUDA.
TOOLKIT_BYTES = 14 * 10**9
#: More bytes than any layer of that name has been seen to take.
MOST_LAYER_BYTES = {"torch": 8e9, "engine": 6e9, "rest": 2e9}


def _missing_layers(plan: Plan, runs: Iterable[Run]) -> list[tuple[str, Layer]]:
    """Returns each of the runs' layers that is not built yet, once, after the version of its Python."""
    locks = {run.lock.digest: run.lock for run in runs if run.lock}
    missing = {}
    for lock in locks.values():
        python = lock.target.python
        for layer in plan.runtime_of(lock).missing(lock):
            missing[python, frozenset(layer.pins.items())] = (python, layer)
    return list(missing.values())


def disk_needed(plan: Plan, runs: Iterable[Run]) -> int:
    """Returns an estimate of the bytes that the runs' environments will add to the disk.

    Each wheel is unpacked once, and some runtimes also hold a copy of each layer.
    """
    runs = list(runs)
    wheels = []
    for python, layer in _missing_layers(plan, runs):
        wheels += [(python, package, version) for package, version in layer.pins.items()]
    plan.index.prefetch(package for _, package, _ in wheels)

    wheel_bytes = sum(_wheel_bytes(plan, *wheel) for wheel in set(wheels))
    toolkits = 0
    if wheels and RUNTIMES[plan.runtime.name].copies_layers:
        wheel_bytes += sum(_wheel_bytes(plan, *wheel) for wheel in wheels)
        toolkits = _count_toolkits(plan, runs)
    return int(UNPACKING_FACTOR * wheel_bytes) + TOOLKIT_BYTES * toolkits + _program_bytes(plan, runs)


def _program_bytes(plan: Plan, runs: Iterable[Run]) -> int:
    """Returns the bytes that the runs' programs will add. Each conda package is unpacked once, in any runtime."""
    builds = set()
    for lock in filter(None, (run.lock for run in runs)):
        for programs in lock.programs.values():
            builds.update(unfetched_builds(plan.cache, programs))
    return int(CONDA_UNPACKING_FACTOR * sum(build.size for build in builds))


def _wheel_bytes(plan: Plan, python: str, package: str, version: str) -> int:
    """Returns the size of a wheel, or 0 if the index doesn't say."""
    release = plan.index.release(package, Version(version).public)
    if not release:
        return 0
    return release.wheel_size(python) or 0


def _count_toolkits(plan: Plan, runs: Iterable[Run]) -> int:
    """Returns how many CUDA toolkits are needed by the runs' environments that are still to be built."""
    cuda_versions = set()
    for run in runs:
        if not run.lock:
            continue
        needs_nvcc = any(package in run.lock.pins for package in quirks().needs_nvcc)
        if needs_nvcc and _missing_layers(plan, [run]):
            cuda_versions.add(run.lock.cuda)
    return len(cuda_versions)


def _most_disk_needed(plan: Plan) -> float:
    """Returns a generous bound on the bytes that the plan's environments will add, without asking the index."""
    possible_runs = [run for run in plan.runs if not run.failure]
    layer_bytes = sum(MOST_LAYER_BYTES[layer.name] for _, layer in _missing_layers(plan, possible_runs))
    if RUNTIMES[plan.runtime.name].copies_layers:
        layer_bytes *= 2
    return layer_bytes + _program_bytes(plan, possible_runs)


def check_fits(plan: Plan, pending: Callable[[], list[Run]]) -> None:
    """Raises JobError if the disk has no room for the environments of the runs that `pending` returns.

    The estimate asks the index about every package, so it is made only where the disk could be short.
    """
    free = shutil.disk_usage(plan.cache.root).free
    cache_limit = plan.spec.file.cache_limit
    try:
        if _most_disk_needed(plan) <= free:
            return
        runs = pending()
        needed = disk_needed(plan, runs)
        if cache_limit is not None and needed > free:
            # Older environments are removed to keep to the limit, so the cache passes it by at most one.
            largest = max(disk_needed(plan, [run]) for run in runs)
            room_under_limit = max(0, cache_limit - environment_bytes(plan.cache))
            needed = min(needed, largest + room_under_limit)
    except (JobError, RunFailure):
        # Without the index or Docker there is no estimate, and the runs say what they lack.
        return
    if needed > free:
        raise JobError(
            f"The environments need about {gigabytes(needed)} more, and {plan.cache.root} has {gigabytes(free)} free. "
            "Free some with `lora-parity cache prune`, set a lower --cache-limit, or move LORA_PARITY_CACHE."
        )
