"""Checks and writes the folder that a repair goes into. Nothing that `fix` didn't write there is ever replaced."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from lora_parity.core.errors import InputError
from lora_parity.core.staging import DRAFT_PREFIX, recover, staging
from lora_parity.core.text import some
from lora_parity.results.folder import check_writable
from lora_parity.spec.load import Spec
from lora_parity.spec.locations import ADAPTER_CONFIG, Location

if TYPE_CHECKING:
    from lora_parity.models.repair.planning import Repair

#: This file lists what was written into a folder, so that a later repair can replace just that.
MARKER = ".lora-parity-fix"
#: No loader takes a folder for an adapter or a model unless it has one of these.
_CONFIG_NAMES = (ADAPTER_CONFIG, "config.json")


def check_folder(folder: Path, spec: Spec, results: Path | None) -> None:
    """Raises InputError unless a repair can go into `folder`, and its proof into `results`, without doing harm."""
    for input_folder in _input_folders(spec):
        if _would_change(input_folder, folder, spec):
            raise InputError(f"--out: {input_folder} is an input, and is never changed. Give a new folder.")
    if results:
        if results.resolve().is_relative_to(folder):
            raise InputError(f"--out: the proof's results go into {results}. Give another folder.")
        check_writable(results)
    if not folder.exists():
        return
    if not folder.is_dir():
        raise InputError(f"--out: {folder} is a file. Give a new folder.")
    recover(folder)
    _refuse_users_files(folder)


def write_repair(repair: "Repair", folder: Path) -> None:
    """Writes a repair in place of the earlier one, whole or not at all, into a folder that `check_folder` accepted."""
    with staging(folder, _CONFIG_NAMES) as draft:
        repair.write(draft.folder)
        (draft.folder / MARKER).write_text(json.dumps(_stamps(draft.folder)), "utf-8")
        # Working a repair out can take minutes, in which the user may have put something into the folder.
        _refuse_users_files(folder)
        draft.replaced.update(folder / name for name in (MARKER, *_stamps(folder)))


def _refuse_users_files(folder: Path) -> None:
    """Raises InputError if the folder holds a file that `fix` didn't write, or that was changed since."""
    marked_stamps = _marked_stamps(folder)
    foreign_files = [name for name, stamp in _stamps(folder).items() if marked_stamps.get(name) != stamp]
    if foreign_files:
        raise InputError(
            f"--out: {folder} holds {some(foreign_files, 3)}, which `fix` didn't write. Give a new folder."
        )


def _input_folders(spec: Spec) -> Iterator[Path]:
    """Yields the folders that a repair reads. An entry's own adapter or export is not read, and may be a repair."""
    subjects = [spec.subject]
    if spec.reference:
        subjects.append(spec.reference.subject)
    for subject in subjects:
        for files in (subject.model, subject.tokenizer, *subject.adapters.values()):
            if isinstance(files, Location) and files.folder:
                yield files.folder.resolve()


def _would_change(input_folder: Path, folder: Path, spec: Spec) -> bool:
    """Returns whether writing into `folder` counts as changing an input."""
    if folder == input_folder:
        return True
    if not folder.is_relative_to(input_folder):
        return False
    # A spec may stand in its model's or adapter's folder, and what it leads to may then stand beside it.
    return not spec.document.path.resolve().is_relative_to(input_folder)


def _stamps(folder: Path) -> dict[str, list[int]]:
    """Returns the size and the time of change of each file in the folder, but for the marker and drafts."""
    stamps = {}
    for file in sorted(folder.iterdir()):
        if file.name != MARKER and not file.name.startswith(DRAFT_PREFIX):
            status = file.lstat()
            stamps[file.name] = [status.st_size, status.st_mtime_ns]
    return stamps


def _marked_stamps(folder: Path) -> dict[str, list[int]]:
    """Returns the stamps that an earlier repair left in the marker. There are none if that is missing or damaged."""
    try:
        stamps = json.loads((folder / MARKER).read_bytes())
    except (OSError, ValueError):
        return {}
    return stamps if isinstance(stamps, dict) else {}
