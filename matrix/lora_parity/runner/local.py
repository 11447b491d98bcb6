"""Runs engines on this machine, side by side, if its disk has room for their environments."""

import contextlib
import os
import shutil
import threading
from collections.abc import Callable, Collection, Iterable
from pathlib import Path

from packaging.version import Version

from lora_parity.core.cache import Cache
from lora_parity.core.errors import JobError, ParityError, RunFailure
from lora_parity.core.events import Listener
from lora_parity.core.runtimes import RUNTIMES
from lora_parity.core.text import gigabytes
from lora_parity.envs.lock import Layer
from lora_parity.envs.quirks import quirks
from lora_parity.envs.runtimes import choose_runtime
from lora_parity.envs.runtimes.base import Halted, Runtime
from lora_parity.envs.runtimes.ledger import environment_bytes, in_use, trim
from lora_parity.runner.devices import alike
from lora_parity.runner.plan import Plan, Run
from lora_parity.runner.process import LocalProcess
from lora_parity.runner.scheduler import Host, Scheduler
from lora_parity.runner.setups import prepare
from lora_parity.spec.schema import SpecFile
from lora_parity_harness.protocol import MOST_THREADS

#: How many times larger wheels are once unpacked, as measured for vLLM 0.31.0 with all that it needs on a GPU.
UNPACKING_FACTOR = 2.1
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
    return int(UNPACKING_FACTOR * wheel_bytes) + TOOLKIT_BYTES * toolkits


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
        return 2 * layer_bytes
    return layer_bytes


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


def usable_cores() -> int:
    """Returns how many cores this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def free_memory() -> int:
    """Returns the bytes of memory that are available, within the limit of a container that this runs in."""
    import psutil

    limits = [psutil.virtual_memory().available]
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(Path("/sys/fs/cgroup", name).read_text()))
    return min(limits)


class LocalExecutor:
    """Runs engines as processes on this machine. `worker.Executor` explains its methods."""

    def __init__(self, file: SpecFile, cache: Cache, listener: Listener, *, refresh: bool = False) -> None:
        self._file = file
        self._cache = cache
        self._listener = listener
        self._refresh = refresh
        self._settled: tuple[Runtime, str] | None = None
        self._used = False
        self._closed = False
        #: The thread that will build the next runs' environments, until it is started.
        self._builder: threading.Thread | None = None
        self.scheduler = Scheduler(file.jobs)
        self.probes = 1

    def settle(self, pythons: Collection[str]) -> tuple[Runtime, str]:
        if self._settled is None:
            runtime, device = choose_runtime(self._file, self._cache, self._listener, pythons, refresh=self._refresh)
            gpus = len(alike(runtime.machine)) if device == "cuda" else 0
            self._size_up(gpus)
            self._settled = runtime, device
        return self._settled

    def _size_up(self, gpus: int) -> None:
        """Decides how many engines this machine runs at once, and how many of them don't slow each other."""
        if gpus:
            unhindered = gpus
            engines = gpus
        else:
            cores = usable_cores()
            unhindered = max(1, cores // MOST_THREADS)
            # An engine spends its start and much of each step on one core, so even few cores get more done with three.
            engines = max(unhindered, 3) if cores > 1 else 1
        if jobs := self._file.jobs:
            engines = jobs
            unhindered = min(gpus, jobs) if gpus else jobs
        self.scheduler.hosts = [Host("this machine", engines, gpus, free_memory())]
        self.probes = unhindered

    def process(self, plan: Plan, run: Run, log: Path) -> LocalProcess:
        self._used = True
        return LocalProcess(plan, run, log, self._listener, on_prepared=self._start_builder)

    def make_ready(self, plan: Plan, runs: Callable[[], list[Run]], *, ahead: bool) -> None:
        """Checks that the disk has room, and with `ahead` arranges for the next environments to be built early.

        All other runs wait for the reference's script, so once it has its environment, the next ones get theirs.
        Compiling their kernels takes a core that the reference leaves idle.
        """
        check_fits(plan, runs)
        if ahead:
            next_runs = runs()[1 : 1 + self.scheduler.width]
            self._builder = threading.Thread(target=self._build_ahead, args=[plan, next_runs], daemon=True)

    def _start_builder(self) -> None:
        if builder := self._builder:
            self._builder = None
            builder.start()

    def _build_ahead(self, plan: Plan, runs: list[Run]) -> None:
        """Builds the runs' environments and kernels, and stops at the first failure without a word.

        A run's own build waits for this one; or if this one failed, it tries again and says why.
        """
        with contextlib.suppress(RunFailure, ParityError, OSError, Halted):
            for run in runs:
                if not run.lock or self._closed:
                    continue
                with in_use(plan.cache, plan.local_runtime, run.lock), plan.cache.scratch() as folder:
                    log = folder / "log"
                    log.touch()
                    if run.needs_kernels or plan.runtime_of(run.lock).missing(run.lock):
                        prepare(plan, run, run.lock, log, self._listener)

    def close(self) -> None:
        self._closed = True
        if self._settled:
            runtime, _ = self._settled
            runtime.running.halt()
        if self._used and self._file.cache_limit is not None:
            trim(self._cache, self._file.cache_limit)
