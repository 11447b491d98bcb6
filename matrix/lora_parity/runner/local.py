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

#: The size of unpacked wheels over their own, as measured for vLLM 0.31.0 with all that it needs on a GPU.
UNPACKED = 2.1
#: A guess at NVIDIA's image and at the toolkit that is copied out of it, for each CUDA.
TOOLKIT_BYTES = 14 * 10**9
#: More bytes than any layer of that name has been seen to take.
AT_MOST = {"torch": 8e9, "engine": 6e9, "rest": 2e9}


def _missing(plan: Plan, runs: Iterable[Run]) -> list[tuple[str, Layer]]:
    """Each layer that is not here yet, once, with its Python."""
    locks = {run.lock.digest: run.lock for run in runs if run.lock}.values()
    found = ((lock.target.python, layer) for lock in locks for layer in plan.runtime_of(lock).missing(lock))
    return list({(python, *sorted(layer.pins.items())): (python, layer) for python, layer in found}.values())


def disk_needed(plan: Plan, runs: Iterable[Run]) -> int:
    """Each wheel is unpacked once; a runtime may also hold a copy of each layer."""
    runs = list(runs)
    wheels = [(python, *pin) for python, layer in _missing(plan, runs) for pin in layer.pins.items()]
    plan.index.prefetch(name for _, name, _ in wheels)

    def size(python: str, name: str, version: str) -> int:
        release = plan.index.release(name, Version(version).public)
        return (release.wheel_size(python) or 0) if release else 0

    copies = wheels if RUNTIMES[plan.runtime.name].copies_layers else []
    toolkits = {
        run.lock.cuda
        for run in runs
        if copies and run.lock and run.lock.pins.keys() & set(quirks().needs_nvcc) and _missing(plan, [run])
    }
    return int(UNPACKED * sum(size(*wheel) for wheel in (*set(wheels), *copies))) + TOOLKIT_BYTES * len(toolkits)


def check_fits(plan: Plan, pending: Callable[[], list[Run]]) -> None:
    """The estimate asks the index about every package, so it is made only where the disk could be short."""
    free = shutil.disk_usage(plan.cache.root).free
    try:
        layers = _missing(plan, (run for run in plan.runs if not run.failure))
        if sum(AT_MOST[layer.name] for _, layer in layers) * (1 + RUNTIMES[plan.runtime.name].copies_layers) <= free:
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


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def free_memory() -> int:
    """Within the limit of a container that this runs in."""
    import psutil

    limits = [psutil.virtual_memory().available]
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(Path("/sys/fs/cgroup", name).read_text()))
    return min(limits)


class LocalExecutor:
    def __init__(self, file: SpecFile, cache: Cache, listener: Listener, *, refresh: bool = False) -> None:
        self._file = file
        self._cache = cache
        self._listener = listener
        self._refresh = refresh
        self._settled: tuple[Runtime, str] | None = None
        self._used = False
        self._closed = False
        self._builder: threading.Thread | None = None
        self.scheduler = Scheduler(file.jobs)
        self.probes = 1

    def settle(self, pythons: Collection[str]) -> tuple[Runtime, str]:
        if self._settled is None:
            runtime, device = choose_runtime(self._file, self._cache, self._listener, pythons, refresh=self._refresh)
            cores, gpus = usable_cores(), len(alike(runtime.machine)) if device == "cuda" else 0
            unhindered = gpus or max(1, cores // MOST_THREADS)
            # An engine spends its start and much of each step on one core, so even few cores get more done with three.
            engines = self._file.jobs or gpus or max(unhindered, 3 if cores > 1 else 1)
            self.scheduler.hosts = [Host("this machine", engines, gpus, free_memory())]
            self.probes = min(gpus or engines, self._file.jobs or unhindered)
            self._settled = runtime, device
        return self._settled

    def process(self, plan: Plan, run: Run, log: Path) -> LocalProcess:
        self._used = True
        return LocalProcess(plan, run, log, self._listener, self._build_ahead)

    def _build_ahead(self) -> None:
        if builder := self._builder:
            self._builder = None
            builder.start()

    def make_ready(self, plan: Plan, runs: Callable[[], list[Run]], *, ahead: bool) -> None:
        """All others wait for the reference's script, so once it has its environment, the next ones get theirs.

        Compiling their kernels takes a core that the reference leaves idle.
        """
        check_fits(plan, runs)

        def build(coming: list[Run]) -> None:
            # A run's own build waits for this one; or if it failed, tries again and says why.
            with contextlib.suppress(RunFailure, ParityError, OSError, Halted):
                for run in coming:
                    if run.lock and not self._closed:
                        with in_use(plan.cache, plan.local_runtime, run.lock), plan.cache.scratch() as folder:
                            (log := folder / "log").touch()
                            if run.needs_kernels or plan.runtime_of(run.lock).missing(run.lock):
                                prepare(plan, run, run.lock, log, self._listener)

        if ahead:
            self._builder = threading.Thread(target=build, args=[runs()[1 : 1 + self.scheduler.width]], daemon=True)

    def close(self) -> None:
        self._closed = True
        if self._settled:
            self._settled[0].running.halt()
        if self._used and self._file.cache_limit is not None:
            trim(self._cache, self._file.cache_limit)
