"""What runs on a node, with the node's own cache."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lora_parity import __version__
from lora_parity.cache import Cache
from lora_parity.environments.index import Index
from lora_parity.errors import RunFailure
from lora_parity.events import Silent
from lora_parity.execution.process import LocalProcess
from lora_parity.plan import Plan, Run
from lora_parity.resources import harness_digest
from lora_parity.runtimes.base import Runtime
from lora_parity.runtimes.choose import choose_runtime
from lora_parity.runtimes.ledger import entries
from lora_parity.runtimes.machine import Machine
from lora_parity.spec.load import Spec
from lora_parity.spec.schema import SpecFile
from lora_parity_harness.protocol import Record, Request


def own_release() -> str:
    return f"{__version__} with harness {harness_digest()[:8]}"


@dataclass(frozen=True)
class Survey:
    release: str
    runtime: str
    device: str
    machine: Machine
    pythons: list[str]
    #: Under the environments for the first of them.
    base: str
    root: Path
    torches: set[str]


class Node:
    """The actor. One of its own answers for each run, and another for planning."""

    def __init__(self, file: SpecFile, *, offline: bool, refresh: bool = False) -> None:
        self._file = file
        self._refresh = refresh
        self._cache = Cache.default(offline=offline)
        self._runtime: Runtime | None = None
        self._process: LocalProcess | None = None
        self._log, self._sent = Path(os.devnull), 0
        self._resources = contextlib.ExitStack()
        self._arriving = self._resources.enter_context(self._cache.scratch())

    def survey(self, pythons: Collection[str]) -> Survey:
        # Ray may hide the GPUs from an actor that asks for none.
        if os.environ.get("CUDA_VISIBLE_DEVICES") == "":
            del os.environ["CUDA_VISIBLE_DEVICES"]
        runtime, device = choose_runtime(self._file, self._cache, Silent(), pythons, refresh=self._refresh)
        self._runtime = runtime
        offered = list(runtime.pythons())
        torches = {entry.torch for entry in entries(self._cache) if entry.runtime == runtime.name}
        base = runtime.base(offered[0])
        return Survey(own_release(), runtime.name, device, runtime.machine, offered, base, self._cache.root, torches)

    def describe(self, method: str, argument: Any) -> Any:
        """`base` or `missing` of the runtime that was surveyed."""
        return getattr(self._runtime, method)(argument)

    def has(self, path: str) -> bool:
        return (self._cache.root / path).exists()

    def receive(self, path: str, name: str, chunk: bytes) -> None:
        (file := self._arriving / path / name).parent.mkdir(parents=True, exist_ok=True)
        with file.open("ab") as stream:
            stream.write(chunk)

    def keep(self, path: str) -> None:
        kind, key = path.split("/")
        self._cache.made(kind, key, (self._arriving / path).rename)

    def prepare(self, spec: Spec, context: int, run: Run, base: str, log: str) -> None:
        assert run.lock
        self._runtime, device = choose_runtime(self._file, self._cache, Silent())
        if self._runtime.base(run.lock.target.python) != base:
            raise RunFailure("not_run", f"the nodes differ in their Python {run.lock.target.python}")
        plan = Plan(spec, self._cache, Index(self._cache), self._runtime, device, context, False, [run])
        # The driver may have the same cache, and writes a log of that name.
        self._log = self._arriving / log
        self._process = LocalProcess(plan, run, self._log, Silent())
        self._process.prepare()

    def start(self) -> Record:
        assert self._process
        return self._process.start()

    def ask(self, request: Request, what: str) -> Record:
        assert self._process
        return self._process.ask(request, what, lambda _: None)

    def new_log(self) -> bytes:
        with contextlib.suppress(FileNotFoundError), self._log.open("rb") as file:
            file.seek(self._sent)
            text = file.read()
            self._sent += len(text)
            return text
        return b""

    def stop(self) -> None:
        """It may come while another call is being answered."""
        if self._process:
            self._process.stop()
        if self._runtime:
            self._runtime.running.halt()
        self._resources.close()
