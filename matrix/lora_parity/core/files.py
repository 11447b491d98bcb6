"""Writes files and folders so that a reader finds them whole, or not at all."""

import contextlib
import glob
import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

PathArgument = str | os.PathLike[str]


def remove(path: Path) -> None:
    """Removes a file, a link or a whole folder, if it is there."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


@contextlib.contextmanager
def atomically(path: Path) -> Iterator[Path]:
    """Yields a name at which to make a file or folder, which takes the place of `path` only once it is whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}")
    try:
        yield draft
        if draft.is_dir():
            remove(path)
        os.replace(draft, path)
    finally:
        remove(draft)


def write_text(path: Path, text: str) -> None:
    """Writes a file in one step. What UTF-8 can't hold is spelt with backslashes."""
    with atomically(path) as draft:
        draft.write_text(text, "utf-8", errors="backslashreplace")


def remove_drafts(path: Path) -> None:
    """Removes what a killed process left of making `path`. Nobody else may be making it."""
    random_suffix = "[0-9a-f]" * 8
    for draft in path.parent.glob(f".{glob.escape(path.name)}.{random_suffix}"):
        remove(draft)


def file_digest(file: Path) -> str:
    """Returns the SHA-256 of a file of any size."""
    content_hash = hashlib.sha256()
    with file.open("rb") as stream:
        while block := stream.read(2**20):
            content_hash.update(block)
    return content_hash.hexdigest()


def read_digests(file: Path) -> dict[str, str]:
    """Returns the digests that a JSON file holds, by file name. There are none if it is missing or damaged."""
    try:
        digests = json.loads(file.read_bytes())
    except (OSError, ValueError, RecursionError):
        return {}
    return digests if isinstance(digests, dict) else {}


def user_path(given: PathArgument) -> Path:
    """Returns a path that the user gave, with `~` expanded."""
    return Path(os.path.expanduser(given))
