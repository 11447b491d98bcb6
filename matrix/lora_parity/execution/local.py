"""Runs engines on this machine, side by side."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable, Collection
from pathlib import Path

from lora_parity.cache import Cache
from lora_parity.devices import alike
from lora_parity.errors import RunFailure
from lora_parity.events import Listener
from lora_parity.execution.disk import check_fits
from lora_parity.execution.gate import Gate, Place
from lora_parity.execution.process import LocalProcess
from lora_parity.execution.setups import build_environment
from lora_parity.plan import Plan, Run
from lora_parity.runtimes.base import Runtime
from lora_parity.runtimes.choose import choose_runtime
from lora_parity.runtimes.eviction import trim
from lora_parity.runtimes.ledger import in_use
from lora_parity.spec.schema import SpecFile
from lora_parity_harness.protocol import MOST_THREADS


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
        self.gate = Gate(file.jobs)
        self.probes = 1

    def settle(self, pythons: Collection[str]) -> tuple[Runtime, str]:
        if self._settled is None:
            runtime, device = choose_runtime(self._file, self._cache, self._listener, pythons, refresh=self._refresh)
            cores, gpus = usable_cores(), len(alike(runtime.machine)) if device == "cuda" else 0
            unhindered = gpus or max(1, cores // MOST_THREADS)
            # An engine spends its start on one core, so even few cores get more done with two.
            engines = self._file.jobs or gpus or max(unhindered, min(2, cores))
            self.gate.places = [Place("this machine", engines, gpus, free_memory())]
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
        """All others wait for the reference's script, so once it has its environment the next ones are built."""
        check_fits(plan, runs)

        def build(coming: list[Run]) -> None:
            # A run's own build waits for this one; or if it failed, tries again and says why.
            with contextlib.suppress(RunFailure, OSError):
                for run in coming:
                    if run.lock and not self._closed:
                        with in_use(plan.cache, plan.local_runtime, run.lock):
                            if plan.runtime.missing(run.lock):
                                build_environment(plan, run, run.lock, Path(os.devnull), self._listener)

        if ahead:
            self._builder = threading.Thread(target=build, args=[runs()[1 : 1 + self.gate.width]], daemon=True)

    def close(self) -> None:
        self._closed = True
        if self._settled:
            self._settled[0].running.halt()
        if self._used and self._file.cache_limit is not None:
            trim(self._cache, self._file.cache_limit)
