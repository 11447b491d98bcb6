"""The disk that a plan's environments will take on this machine."""

from __future__ import annotations

import shutil
from collections.abc import Callable, Iterable

from packaging.version import Version

from lora_parity.environments.lock import Layer
from lora_parity.errors import JobError, RunFailure
from lora_parity.plan import Plan, Run
from lora_parity.runtimes.eviction import environment_bytes
from lora_parity.sizes import gigabytes

#: An unpacked wheel's size over the wheel's, for torch and its CUDA libraries.
UNPACKED = 1.9
#: More bytes than any layer of that name has been seen to take.
AT_MOST = {"torch": 8e9, "engine": 6e9, "rest": 2e9}


def _missing(plan: Plan, runs: Iterable[Run]) -> list[tuple[str, Layer]]:
    """Each layer that is not here yet, once, with its Python."""
    locks = {run.lock.digest: run.lock for run in runs if run.lock}.values()
    found = ((lock.target.python, layer) for lock in locks for layer in plan.runtime.missing(lock))
    return list({(python, *sorted(layer.pins.items())): (python, layer) for python, layer in found}.values())


def disk_needed(plan: Plan, runs: Iterable[Run]) -> int:
    """Each wheel is unpacked once; Docker also holds a copy of each layer."""
    wheels = [(python, *pin) for python, layer in _missing(plan, runs) for pin in layer.pins.items()]
    plan.index.prefetch(name for _, name, _ in wheels)

    def size(python: str, name: str, version: str) -> int:
        release = plan.index.release(name, Version(version).public)
        return (release.wheel_size(python) or 0) if release else 0

    copies = wheels if plan.runtime.name == "docker" else []
    return int(UNPACKED * sum(size(*wheel) for wheel in (*set(wheels), *copies)))


def check_fits(plan: Plan, pending: Callable[[], list[Run]]) -> None:
    """The estimate asks the index about every package, so it is made only where the disk could be short."""
    free = shutil.disk_usage(plan.cache.root).free
    try:
        layers = _missing(plan, (run for run in plan.runs if not run.failure))
        if sum(AT_MOST[layer.name] for _, layer in layers) * (1 + (plan.runtime.name == "docker")) <= free:
            return
        runs = pending()
        needed = disk_needed(plan, runs)
        if (limit := plan.spec.file.cache_limit) is not None and needed > free:
            largest = max(disk_needed(plan, [run]) for run in runs)
            needed = min(needed, largest + max(0, limit - environment_bytes(plan.cache)))
    except (JobError, RunFailure):
        return  # Without the index or Docker there is no estimate, and the runs say what they lack.
    if needed > free:
        raise JobError(
            f"The environments need about {gigabytes(needed)} more, and {plan.cache.root} has {gigabytes(free)} free. "
            "Free some with `lora-parity cache prune`, set a lower --cache-limit, or move LORA_PARITY_CACHE."
        )
