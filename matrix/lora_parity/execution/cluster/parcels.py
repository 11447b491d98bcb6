"""The files that a node needs for a run, and the run as it looks from there."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from lora_parity.cache import Cache, digest
from lora_parity.environments.commits import commit_time, wheel_of
from lora_parity.plan import Run
from lora_parity.sources.fetch import Source, needed_files

#: The folder of a node's cache that holds them.
RECEIVED = "received"
CHUNK_BYTES = 16 << 20


@dataclass(frozen=True)
class Parcel:
    #: Its folder, from a cache's root. It is named by its content.
    path: str
    files: dict[str, Path]

    def chunks(self) -> Iterator[tuple[str, bytes]]:
        for name, path in self.files.items():
            with path.open("rb") as file:
                yield name, file.read(CHUNK_BYTES)
                while chunk := file.read(CHUNK_BYTES):
                    yield name, chunk


def packed(cache: Cache, run: Run, root: Path) -> tuple[Run, list[Parcel]]:
    """`root` is the node's cache."""
    assert run.lock
    parcels: list[Parcel] = []

    def send(path: str, folder: Path, files: Iterable[Path]) -> Path:
        parcels.append(Parcel(path, {file.relative_to(folder).as_posix(): file for file in files}))
        return root / path

    def source(given: Source, kind: str, *, needed: bool = True) -> Source:
        path = f"{RECEIVED}/{kind}-{given.digest}"
        if needed:
            folder = given.folder()
            names = needed_files(sorted(file.name for file in folder.iterdir() if file.is_file()), kind)
            send(path, folder, (folder / name for name in names))
        return dataclasses.replace(given, folder=functools.partial(Path, root, path))

    def file(path: Path) -> Path:
        along = run.code if path == run.script else [path]
        key = digest({str(f.relative_to(path.parent)): hashlib.sha256(f.read_bytes()).hexdigest() for f in along})
        return send(f"{RECEIVED}/files-{key}", path.parent, along) / path.name

    for package, pin in run.lock.pins.items():
        if commit_time(pin) and (wheel := wheel_of(cache, package, pin)):
            send(wheel.parent.relative_to(cache.root).as_posix(), wheel.parent, [wheel])
    side = dataclasses.replace(run.variant.side, files={text: file(at) for text, at in run.variant.side.files.items()})
    moved = dataclasses.replace(
        run,
        variant=dataclasses.replace(run.variant, side=side),
        model=source(run.model, "model", needed=run.weights),
        tokenizer=source(run.tokenizer, "tokenizer"),
        adapters={
            n: source(given, "adapter", needed=run.weights or bool(run.url)) for n, given in run.adapters.items()
        },
    )
    return moved, parcels
