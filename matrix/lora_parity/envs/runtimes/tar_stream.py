"""Makes a tar archive while it is being sent. Docker's SDK would first write all 5 GB of a layer to a file."""

import os
import stat
import tarfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

#: Two empty blocks end an archive.
END_OF_ARCHIVE = bytes(2 * tarfile.BLOCKSIZE)
#: Each chunk of a request has its cost, and most files are small, so they are gathered into chunks of this size.
CHUNK_BYTES = 1 << 20


@dataclass(frozen=True)
class TarMember:
    """A file or folder in an archive. It belongs to root, and anyone may read it."""

    header: bytes
    size: int = 0
    #: The file's bytes, in blocks that can be read only once.
    content: Iterable[bytes] = ()

    @property
    def padding(self) -> int:
        """The number of zero bytes that fill its last block."""
        return -self.size % tarfile.BLOCKSIZE


def streamed_member(name: str, size: int, content: Iterable[bytes], *, mode: int = 0o644, mtime: int = 0) -> TarMember:
    """Returns a file whose content, which must have `size` bytes, is read only when the archive gets to it."""
    header = tarfile.TarInfo(name)
    header.size = size
    header.mode = mode
    header.mtime = mtime
    return TarMember(header.tobuf(), size, content)


def file_member(name: str, path: Path) -> TarMember:
    """Returns the file at `path` under this name. Anyone may run it if its owner may."""
    status = path.stat()
    mode = 0o755 if status.st_mode & stat.S_IXUSR else 0o644
    return streamed_member(name, status.st_size, _blocks_of(path), mode=mode, mtime=int(status.st_mtime))


def _blocks_of(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        while block := file.read(CHUNK_BYTES):
            yield block


def folder_member(name: str) -> TarMember:
    header = tarfile.TarInfo(name)
    header.type = tarfile.DIRTYPE
    header.mode = 0o755
    return TarMember(header.tobuf())


def tree_members(name: str, root: Path) -> Iterator[TarMember]:
    """Yields the folder `root` under this name, and all that is in it."""
    for folder, _subfolders, filenames in os.walk(root):
        folder_name = name + folder.removeprefix(str(root))
        yield folder_member(folder_name)
        for filename in filenames:
            yield file_member(f"{folder_name}/{filename}", Path(folder, filename))


def archive_size(members: Iterable[TarMember]) -> int:
    """Returns the bytes that the archive of these members will have, without reading their content."""
    return sum(len(member.header) + member.size + member.padding for member in members) + len(END_OF_ARCHIVE)


def archive_chunks(members: Iterable[TarMember]) -> Iterator[bytes]:
    """Yields the archive of these members. No chunk is empty, since that would end a chunked request."""
    chunk = bytearray()
    for member in members:
        chunk += member.header
        for block in member.content:
            chunk += block
            if len(chunk) >= CHUNK_BYTES:
                yield bytes(chunk)
                chunk.clear()
        chunk += bytes(member.padding)
    yield bytes(chunk + END_OF_ARCHIVE)
