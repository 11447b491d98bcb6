"""What runs on a node, with the node's own cache, and the files that it is sent."""

import contextlib
import dataclasses
import functools
import hashlib
import os
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lora_parity import __version__
from lora_parity.core.cache import Cache, digest
from lora_parity.core.errors import RunFailure
from lora_parity.core.events import LogListener
from lora_parity.core.resources import harness_digest
from lora_parity.envs.index import Index
from lora_parity.envs.lock import commit_time, wheel_of
from lora_parity.envs.runtimes import choose_runtime
from lora_parity.envs.runtimes.base import Machine, Runtime
from lora_parity.envs.runtimes.ledger import entries
from lora_parity.models.fetch import Source
from lora_parity.models.file_lists import needed_files
from lora_parity.runner.plan import Plan, Run
from lora_parity.runner.process import LocalProcess
from lora_parity.runner.subject import Subject
from lora_parity.spec.load import Spec
from lora_parity.spec.schema import SpecFile
from lora_parity_harness.protocol import Record
from lora_parity_harness.requests import AnyRequest

#: The folder of a node's cache that holds them.
RECEIVED = "received"
CHUNK_BYTES = 16 << 20


@dataclass(frozen=True)
class FolderTransfer:
    #: Its folder, from a cache's root. It is named by its content.
    path: str
    files: dict[str, Path]

    def chunks(self) -> Iterator[tuple[str, bytes]]:
        for name, path in self.files.items():
            with path.open("rb") as file:
                yield name, file.read(CHUNK_BYTES)
                while chunk := file.read(CHUNK_BYTES):
                    yield name, chunk


def packed(cache: Cache, run: Run, root: Path) -> tuple[Run, list[FolderTransfer]]:
    """`root` is the node's cache."""
    assert run.lock
    transfers: list[FolderTransfer] = []

    def send(path: str, folder: Path, files: Iterable[Path]) -> Path:
        transfers.append(FolderTransfer(path, {file.relative_to(folder).as_posix(): file for file in files}))
        return root / path

    def source(given: Source, kind: str, *, needed: bool = True) -> Source:
        path = f"{RECEIVED}/{kind}-{given.key}"
        if needed:
            folder = given.folder()
            names = needed_files(sorted(file.name for file in folder.iterdir() if file.is_file()), kind)
            send(path, folder, (folder / name for name in names))
        folder_there = functools.partial(Path, root, path)
        return dataclasses.replace(given, folder=folder_there, config=dict)

    def file(path: Path) -> Path:
        along = run.code if path == run.script else [path]
        key = digest({str(f.relative_to(path.parent)): hashlib.sha256(f.read_bytes()).hexdigest() for f in along})
        return send(f"{RECEIVED}/files-{key}", path.parent, along) / path.name

    for package, pin in run.lock.pins.items():
        if commit_time(pin) and (wheel := wheel_of(cache, package, pin)):
            send(wheel.parent.relative_to(cache.root).as_posix(), wheel.parent, [wheel])
    side = dataclasses.replace(run.variant.side, files={text: file(at) for text, at in run.variant.side.files.items()})
    adapters_needed = run.weights or bool(run.url)
    # A node only starts the engine, so it needs no more of the subject than its files.
    subject = Subject(
        source(run.model, "model", needed=run.weights),
        source(run.tokenizer, "tokenizer"),
        {name: source(given, "adapter", needed=adapters_needed) for name, given in run.adapters.items()},
        caveat=run.subject.caveat,
    )
    moved = dataclasses.replace(run, variant=dataclasses.replace(run.variant, side=side), subject=subject)
    return moved, transfers


def own_release() -> str:
    return f"{__version__} with harness {harness_digest()[:8]}"


@dataclass(frozen=True)
class NodeFacts:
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

    def facts(self, pythons: Collection[str]) -> NodeFacts:
        # Ray may hide the GPUs from an actor that asks for none.
        if os.environ.get("CUDA_VISIBLE_DEVICES") == "":
            del os.environ["CUDA_VISIBLE_DEVICES"]
        runtime, device = choose_runtime(self._file, self._cache, LogListener(), pythons, refresh=self._refresh)
        self._runtime = runtime
        offered = list(runtime.pythons())
        torches = {entry.torch for entry in entries(self._cache) if entry.runtime == runtime.name}
        base = runtime.base(offered[0])
        return NodeFacts(own_release(), runtime.name, device, runtime.machine, offered, base, self._cache.root, torches)

    def describe(self, method: str, argument: Any) -> Any:
        """`base` or `missing` of the runtime that `facts` chose."""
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
        self._runtime, device = choose_runtime(self._file, self._cache, LogListener())
        if self._runtime.base(run.lock.target.python) != base:
            raise RunFailure("not_run", f"the nodes differ in their Python {run.lock.target.python}")
        plan = Plan(spec, self._cache, Index(self._cache), self._runtime, device, context, False, [run])
        # The driver may have the same cache, and writes a log of that name.
        self._log = self._arriving / log
        self._process = LocalProcess(plan, run, self._log, LogListener())
        self._process.prepare()

    def start(self) -> Record:
        assert self._process
        return self._process.start()

    def ask(self, request: AnyRequest, what: str) -> Record:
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
