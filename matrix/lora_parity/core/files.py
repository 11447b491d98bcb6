"""Writes files and folders so that a reader finds them whole, or not at all."""

import contextlib
import glob
import os
import shutil
import uuid
from collections.abc import Collection, Iterator
from pathlib import Path

PathArgument = str | os.PathLike[str]


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


@contextlib.contextmanager
def atomically(path: Path) -> Iterator[Path]:
    """A name at which to make a file or folder, which takes the place of `path` only once it is whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}")
    try:
        yield draft
        if draft.is_dir():
            remove(path)
        os.replace(draft, path)
    finally:
        remove(draft)


@contextlib.contextmanager
def staging(folder: Path, replaced: Collection[Path], last: str = "") -> Iterator[Path]:
    """A folder to write in. If all goes well, its files go into `folder`, and those that are `replaced` go away.

    Files with the name `last` are moved after all others.
    """
    draft = folder / f".draft.{uuid.uuid4().hex[:8]}"
    draft.mkdir(parents=True)
    try:
        yield draft
        for new in list(draft.iterdir()):
            if new.is_dir() and any(new.iterdir()) and not os.path.lexists(folder / new.name):
                new.rename(folder / new.name)
        written = []
        for inner, _, names in os.walk(draft):
            target = folder / os.path.relpath(inner, draft)
            written += [(name == last, f"{inner}/{name}", target / name) for name in names]
            if names:
                target.mkdir(parents=True, exist_ok=True)
        for _, source, file in sorted(written):
            os.replace(source, file)
        for file in set(replaced).difference(file for _, _, file in written):
            file.unlink(missing_ok=True)
            with contextlib.suppress(OSError):
                os.removedirs(file.parent)
    finally:
        remove(draft)


def write_text(path: Path, text: str) -> None:
    with atomically(path) as draft:
        draft.write_text(text, "utf-8", errors="backslashreplace")


def remove_drafts(path: Path) -> None:
    """What a killed process left of making `path`. Nobody else may be making it."""
    for name in (glob.escape(path.name), "draft"):
        for draft in path.parent.glob(f".{name}.{'[0-9a-f]' * 8}"):
            remove(draft)


def user_path(given: PathArgument) -> Path:
    return Path(os.path.expanduser(given))
