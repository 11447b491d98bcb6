"""Runs engines on this machine, side by side, if its disk has room for their environments."""

import contextlib
import os
import threading
from collections.abc import Callable, Collection
from pathlib import Path

from lora_parity.core.cache import Cache
from lora_parity.core.errors import ParityError, RunFailure
from lora_parity.core.events import Listener
from lora_parity.envs.runtimes import choose_runtime
from lora_parity.envs.runtimes.base import Halted, Runtime
from lora_parity.envs.runtimes.ledger import in_use, trim
from lora_parity.runner.devices import usable_gpu_sizes
from lora_parity.runner.disk import check_fits
from lora_parity.runner.plan import Plan, Run
from lora_parity.runner.process import LocalProcess
from lora_parity.runner.scheduler import Host, Scheduler
from lora_parity.runner.setups import prepare
from lora_parity.spec.schema import SpecFile
from lora_parity_harness.protocol import MOST_THREADS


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
        self.unhindered_engines = 1
        # A live engine's environment can't be evicted, and `--jobs 1` asks for one engine at a time.
        self.keeps_idle_engines = file.cache_limit is None and file.jobs != 1

    def settle(self, pythons: Collection[str]) -> tuple[Runtime, str]:
        if self._settled is None:
            runtime, device = choose_runtime(self._file, self._cache, self._listener, pythons, refresh=self._refresh)
            gpus = len(usable_gpu_sizes(runtime.machine)) if device == "cuda" else 0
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
        self.unhindered_engines = unhindered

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
