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


@contextlib.contextmanager
def staging(folder: Path, replaced: Collection[Path], last: str = "") -> Iterator[Path]:
    """Yields a folder to write in. If all goes well, its files go into `folder`, and those that are `replaced` go away.

    Files with the name `last` are moved after all others.
    """
    draft = folder / f".draft.{uuid.uuid4().hex[:8]}"
    draft.mkdir(parents=True)
    try:
        yield draft
        _move_new_folders(draft, folder)
        moved = _move_files(draft, folder, last)
        for file in set(replaced) - moved:
            file.unlink(missing_ok=True)
            # The folders that this leaves empty go too.
            with contextlib.suppress(OSError):
                os.removedirs(file.parent)
    finally:
        remove(draft)


def _move_new_folders(draft: Path, folder: Path) -> None:
    """Moves each of the draft's folders that `folder` lacks in one step, which is quicker than file by file."""
    for child in list(draft.iterdir()):
        target = folder / child.name
        if child.is_dir() and any(child.iterdir()) and not os.path.lexists(target):
            child.rename(target)


def _move_files(draft: Path, folder: Path, last: str) -> set[Path]:
    """Moves each of the draft's files to the same place in `folder`, and returns their new paths."""
    first_moves: list[tuple[str, Path]] = []
    last_moves: list[tuple[str, Path]] = []
    for source_folder, _subfolders, names in os.walk(draft):
        target_folder = folder / os.path.relpath(source_folder, draft)
        if names:
            target_folder.mkdir(parents=True, exist_ok=True)
        for name in names:
            moves = last_moves if name == last else first_moves
            moves.append((f"{source_folder}/{name}", target_folder / name))
    moved = set()
    for source, target in sorted(first_moves) + sorted(last_moves):
        os.replace(source, target)
        moved.add(target)
    return moved


def write_text(path: Path, text: str) -> None:
    """Writes a file in one step. What UTF-8 can't hold is spelt with backslashes."""
    with atomically(path) as draft:
        draft.write_text(text, "utf-8", errors="backslashreplace")


def remove_drafts(path: Path) -> None:
    """Removes what a killed process left of making `path`. Nobody else may be making it."""
    random_suffix = "[0-9a-f]" * 8
    for name in (glob.escape(path.name), "draft"):
        for draft in path.parent.glob(f".{name}.{random_suffix}"):
            remove(draft)


def user_path(given: PathArgument) -> Path:
    """Returns a path that the user gave, with `~` expanded."""
    return Path(os.path.expanduser(given))
