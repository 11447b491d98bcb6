"""Tar archives that are made as they are sent. The Docker SDK's own would first write all 5 GB to a temporary file."""

from __future__ import annotations

import os
import tarfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

END = bytes(2 * tarfile.BLOCKSIZE)
#: Each chunk of a request has its cost, and most files are small.
CHUNK_BYTES = 1 << 20


@dataclass(frozen=True)
class Member:
    """All belong to root, and anyone may read them. The content can be read once."""

    header: bytes
    size: int = 0
    content: Iterable[bytes] = ()

    @property
    def padding(self) -> int:
        return -self.size % tarfile.BLOCKSIZE


def streamed(name: str, size: int, content: Iterable[bytes], *, mode: int = 0o644, mtime: int = 0) -> Member:
    header = tarfile.TarInfo(name)
    header.size, header.mode, header.mtime = size, mode, mtime
    return Member(header.tobuf(), size, content)


def file(name: str, path: Path) -> Member:
    def blocks() -> Iterator[bytes]:
        with path.open("rb") as stream:
            while block := stream.read(CHUNK_BYTES):
                yield block

    stat = path.stat()
    return streamed(
        name, stat.st_size, blocks(), mode=0o755 if stat.st_mode & 0o100 else 0o644, mtime=int(stat.st_mtime)
    )


def folder(name: str) -> Member:
    header = tarfile.TarInfo(name)
    header.type, header.mode = tarfile.DIRTYPE, 0o755
    return Member(header.tobuf())


def tree(name: str, root: Path) -> Iterator[Member]:
    for parent, _, files in os.walk(root):
        inside = name + parent.removeprefix(str(root))
        yield folder(inside)
        yield from (file(f"{inside}/{own}", Path(parent, own)) for own in files)


def size_of(members: Iterable[Member]) -> int:
    return sum(len(member.header) + member.size + member.padding for member in members) + len(END)


def archive(members: Iterable[Member]) -> Iterator[bytes]:
    """No chunk is empty, since that would end a request."""
    chunk = bytearray()
    for member in members:
        chunk += member.header
        for block in member.content:
            chunk += block
            if len(chunk) >= CHUNK_BYTES:
                yield bytes(chunk)
                chunk.clear()
        chunk += bytes(member.padding)
    yield bytes(chunk + END)
