"""Changes several files of a user's folder together, or none of them.

The new files are written into a draft inside the folder, so that only renames are left to do. Then:

1. the files that they replace go into the draft's `old`,
2. the draft's `new` is renamed to `ready`,
3. the new files go into the folder.

So old and new files never stand side by side. If a rename fails, the earlier ones are undone. If the process is killed,
the draft shows how far it got, and `recover` goes back from before step 2, or on from after it.
"""

import contextlib
import errno
import fcntl
import os
import uuid
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from lora_parity.core.errors import InputError, JobError, ParityError
from lora_parity.core.files import remove

DRAFT_PREFIX = ".lora-parity-draft."
_NEW = "new"
_READY = "ready"
_OLD = "old"
#: This file lists the key names, for `recover`.
_KEY_NAMES = "key-names"

#: These errors mean that the user named a place where no folder of theirs can be.
_WRONG_PLACE = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR, errno.EEXIST)


@dataclass(frozen=True)
class Draft:
    """A change to a folder that has not been made yet."""

    #: The new files are written here, each at the path that it is to have in the real folder.
    folder: Path
    #: These files of the real folder go away. No other file there is ever removed or overwritten.
    replaced: set[Path] = field(default_factory=set)


class _Rename(NamedTuple):
    source: Path
    target: Path


@contextlib.contextmanager
def staging(folder: Path, key_names: Collection[str] = ()) -> Iterator[Draft]:
    """Yields a draft, which is put into the folder if the block ends well. Other writers of the folder wait for that.

    A file with one of the `key_names` is the first to go and the last to come, so a folder that has it is whole.
    Raises JobError or InputError if the folder can't be written.
    """
    missing_folders = [path for path in (folder, *folder.parents) if not os.path.lexists(path)]
    workspace = folder / f"{DRAFT_PREFIX}{uuid.uuid4().hex[:8]}"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with _locked(folder):
            _recover(folder)
            draft = Draft(workspace / _NEW)
            try:
                draft.folder.mkdir(parents=True)
                yield draft
                renames = _plan_renames(folder, draft, workspace, key_names)
            except BaseException:
                remove(workspace)
                raise
            _rename_all(renames, workspace)
            _discard(workspace)
            _remove_emptied_folders(folder, draft.replaced)
    except OSError as error:
        raise _write_error(folder, error) from error
    finally:
        for path in missing_folders:
            _remove_if_empty(path)


def is_unfinished(folder: Path) -> bool:
    """Returns whether a process is changing the folder, or was killed while it did."""
    return bool(_workspaces(folder))


def recover(folder: Path) -> None:
    """Makes the folder whole again if a process was killed while changing it. No file in it is overwritten."""
    if not is_unfinished(folder):
        return
    try:
        with _locked(folder):
            _recover(folder)
    except OSError as error:
        raise _write_error(folder, error) from error


def _recover(folder: Path) -> None:
    for workspace in _workspaces(folder):
        for source in (workspace / _READY, workspace / _OLD):
            if _is_real_folder(source):
                _rename_into_free_places(source, folder)
                break
        _discard(workspace)


def _rename_into_free_places(source: Path, folder: Path) -> None:
    """Moves the files of `source` into the folder, but for those whose place the user has taken since."""
    key_names = _read_key_names(source.parent)
    for rename in _in_order(_renames_into(source, folder, set()), key_names):
        if not os.path.lexists(rename.target):
            os.rename(*rename)


def _workspaces(folder: Path) -> list[Path]:
    return [path for path in folder.glob(f"{DRAFT_PREFIX}*") if _is_real_folder(path)]


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Holds the kernel's lock on the folder itself, which needs no file and ends with its process."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _plan_renames(folder: Path, draft: Draft, workspace: Path, key_names: Collection[str]) -> list[_Rename]:
    """Returns the renames of all three steps, and makes the folders that they need.

    Raises InputError if a new file's place is taken by something that it doesn't replace.
    """
    arrivals = []
    for source, target in _renames_into(draft.folder, folder, draft.replaced):
        if target not in draft.replaced and os.path.lexists(target):
            raise InputError(f"{target} is not from lora-parity, and would be replaced. Move it away, and try again.")
        arrivals.append(_Rename(workspace / _READY / source.relative_to(draft.folder), target))

    departures = []
    for file in draft.replaced:
        if os.path.lexists(file):
            departures.append(_Rename(file, workspace / _OLD / file.relative_to(folder)))
    for subfolder in {rename.target.parent for rename in departures}:
        subfolder.mkdir(parents=True, exist_ok=True)
    (workspace / _KEY_NAMES).write_text("\n".join(key_names), "utf-8")

    turning_point = _Rename(draft.folder, workspace / _READY)
    return [*reversed(_in_order(departures, key_names)), turning_point, *_in_order(arrivals, key_names)]


def _read_key_names(workspace: Path) -> list[str]:
    """Returns the key names of a draft. One that lacks them has nothing left to move."""
    file = workspace / _KEY_NAMES
    return file.read_text("utf-8", "replace").splitlines() if file.is_file() else []


def _renames_into(source: Path, folder: Path, replaced: Collection[Path]) -> list[_Rename]:
    """Returns the renames that put all files of `source` into the folder. A sub-folder that it lacks takes only one."""
    renames = []
    for child in source.iterdir():
        target = folder / child.name
        if _is_real_folder(child) and _is_real_folder(target) and target not in replaced:
            renames.extend(_renames_into(child, target, replaced))
        elif not _is_real_folder(child) or any(child.iterdir()):
            renames.append(_Rename(child, target))
    return renames


def _in_order(renames: list[_Rename], key_names: Collection[str]) -> list[_Rename]:
    """Returns the renames with those of key files at the end, and the outermost of those last of all."""

    def position(rename: _Rename) -> tuple[bool, int, str]:
        return rename.target.name in key_names, -len(rename.target.parts), str(rename.target)

    return sorted(renames, key=position)


def _rename_all(renames: list[_Rename], workspace: Path) -> None:
    """Makes all the renames or none. If they can't be undone either, the workspace is left for `recover`."""
    begun = []
    try:
        for rename in renames:
            begun.append(rename)
            os.rename(*rename)
    except BaseException:
        for source, target in reversed(begun):
            # An interruption can come just before the last rename, or just after it.
            if not os.path.lexists(source) and os.path.lexists(target):
                os.rename(target, source)
        _discard(workspace)
        raise


def _discard(workspace: Path) -> None:
    """Removes a workspace. `old` goes first, since without `ready` beside it `recover` would bring it back."""
    remove(workspace / _OLD)
    if not os.path.lexists(workspace / _OLD):
        remove(workspace)


def _remove_emptied_folders(folder: Path, removed_files: Collection[Path]) -> None:
    subfolders: set[Path] = set()
    for parent in {file.parent for file in removed_files}:
        subfolders.update(path for path in (parent, *parent.parents) if folder in path.parents)
    for subfolder in sorted(subfolders, reverse=True):
        _remove_if_empty(subfolder)


def _remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()


def _is_real_folder(path: Path) -> bool:
    """Returns whether the path is a folder and no link to one, which could lead to any of the user's files."""
    return path.is_dir() and not path.is_symlink()


def _write_error(folder: Path, error: OSError) -> ParityError:
    """Returns the error that says why the folder was not written, in what state it is, and what to do."""
    cause = error.strerror or str(error)
    if error.filename and DRAFT_PREFIX not in str(error.filename) and str(error.filename) != str(folder):
        cause = f"{cause}: {error.filename}"
    sentences = [f"{folder} can't be written to: {cause}."]
    if is_unfinished(folder):
        sentences.append("It is incomplete, and the next command that writes there makes it whole again.")
    else:
        sentences.append("Nothing in it was changed.")
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        sentences.append("Free some space on its disk and run the same command again, or name another folder.")
    error_class = InputError if error.errno in _WRONG_PLACE else JobError
    return error_class(" ".join(sentences))
