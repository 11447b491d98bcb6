"""The code that runs on a node of the cluster, with the node's own cache."""

import contextlib
import os
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from lora_parity import __version__
from lora_parity.core.cache import Cache
from lora_parity.core.errors import RunFailure
from lora_parity.core.events import LogListener
from lora_parity.core.resources import harness_digest
from lora_parity.envs.index import Index
from lora_parity.envs.lock import Layer, Lock
from lora_parity.envs.runtimes import choose_runtime
from lora_parity.envs.runtimes.base import Machine, Runtime
from lora_parity.envs.runtimes.ledger import entries
from lora_parity.models.fetch import Sources
from lora_parity.models.serving.views import Views
from lora_parity.runner.plan import Plan, Run
from lora_parity.runner.process import LocalProcess
from lora_parity.spec.load import Spec
from lora_parity.spec.schema import SpecFile
from lora_parity_harness.protocol import Record
from lora_parity_harness.requests import AnyRequest

#: The folder of a node's cache that holds the files which the driver has sent.
RECEIVED = "received"


def installed_release() -> str:
    """Returns which lora-parity this machine has. The driver uses only nodes that have the same one."""
    return f"{__version__} with harness {harness_digest()[:8]}"


@dataclass(frozen=True)
class NodeFacts:
    """What a node tells the driver about itself."""

    release: str
    runtime: str
    device: str
    machine: Machine
    pythons: list[str]
    #: What its environments for the first of those Pythons are built on.
    base: str
    cache_root: Path
    #: The torch layers that it has built already.
    torches: set[str]


class Node:
    """The Ray actor. Each run has one of its own, and each node has one more that answers the planner."""

    def __init__(self, file: SpecFile, *, offline: bool, refresh: bool = False) -> None:
        self._file = file
        self._refresh = refresh
        self._cache = Cache.default(offline=offline)
        self._runtime: Runtime | None = None
        self._process: LocalProcess | None = None
        self._log = Path(os.devnull)
        self._log_bytes_sent = 0
        self._resources = contextlib.ExitStack()
        #: It holds the log, and each folder that is being received until that is whole.
        self._scratch = self._resources.enter_context(self._cache.scratch())

    def facts(self, pythons: Collection[str]) -> NodeFacts:
        """Chooses this node's runtime, and returns what the driver must know to plan for it."""
        # Ray may hide the GPUs from an actor that asks for none.
        if os.environ.get("CUDA_VISIBLE_DEVICES") == "":
            del os.environ["CUDA_VISIBLE_DEVICES"]
        runtime, device = choose_runtime(self._file, self._cache, LogListener(), pythons, refresh=self._refresh)
        self._runtime = runtime
        offered_pythons = list(runtime.pythons())
        torches = {entry.torch for entry in entries(self._cache) if entry.runtime == runtime.name}
        return NodeFacts(
            release=installed_release(),
            runtime=runtime.name,
            device=device,
            machine=runtime.machine,
            pythons=offered_pythons,
            base=runtime.base(offered_pythons[0]),
            cache_root=self._cache.root,
            torches=torches,
        )

    def base(self, python: str) -> str:
        """Returns what environments of that Python are built on, in the runtime that `facts` chose."""
        assert self._runtime
        return self._runtime.base(python)

    def missing(self, lock: Lock) -> list[Layer]:
        """Returns the lock's layers that are not built yet, in the runtime that `facts` chose."""
        assert self._runtime
        return list(self._runtime.missing(lock))

    def has(self, path: str) -> bool:
        """Returns whether the node's cache has this path."""
        return (self._cache.root / path).exists()

    def receive(self, path: str, name: str, chunk: bytes) -> None:
        """Appends a chunk to the file `name` of the folder that is to become `path` in the cache."""
        file = self._scratch / path / name
        file.parent.mkdir(parents=True, exist_ok=True)
        with file.open("ab") as stream:
            stream.write(chunk)

    def keep(self, path: str) -> None:
        """Moves a folder that has been received whole into the cache."""
        kind, key = path.split("/")
        received = self._scratch / path
        self._cache.made(kind, key, received.rename)

    def prepare(self, spec: Spec, context: int, run: Run, base: str, log_name: str) -> None:
        """Builds the run's environment. Raises RunFailure unless it is built on the `base` that was planned for."""
        assert run.lock
        python = run.lock.target.python
        self._runtime, device = choose_runtime(self._file, self._cache, LogListener())
        if self._runtime.base(python) != base:
            raise RunFailure("not_run", f"the nodes differ in their Python {python}")
        index = Index(self._cache)
        views = Views(Sources(self._cache, LogListener()), self._cache)
        plan = Plan(spec, self._cache, index, self._runtime, device, context, False, views, runs=[run])
        # The driver may have the same cache, and writes a log of that name there.
        self._log = self._scratch / log_name
        self._process = LocalProcess(plan, run, self._log, LogListener())
        self._process.prepare()

    def start(self) -> Record:
        """Starts the prepared engine, and returns the record that says whether it came up."""
        assert self._process
        return self._process.start()

    def ask(self, request: AnyRequest, title: str) -> Record:
        """Returns the started engine's answer."""
        assert self._process
        return self._process.ask(request, title, on_progress=lambda _: None)

    def new_log(self) -> bytes:
        """Returns what the log has gained since the last call."""
        with contextlib.suppress(FileNotFoundError), self._log.open("rb") as file:
            file.seek(self._log_bytes_sent)
            gained = file.read()
            self._log_bytes_sent += len(gained)
            return gained
        return b""

    def stop(self) -> None:
        """Ends the engine and any build. It may be called while another call is being answered."""
        if self._process:
            self._process.stop()
        if self._runtime:
            self._runtime.running.halt()
        self._resources.close()
