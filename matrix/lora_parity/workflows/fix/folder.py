"""The folder that a repair is written into. Nothing else that is there is ever replaced."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lora_parity.core.errors import InputError
from lora_parity.core.files import remove_drafts, staging
from lora_parity.core.text import some
from lora_parity.results.folder import check_writable
from lora_parity.spec.load import Spec
from lora_parity.spec.locations import Location

if TYPE_CHECKING:
    from lora_parity.models.repair.planning import Repair

#: It lists what was written into a folder, so that a later repair can replace just that.
MARKER = ".lora-parity-fix"


def _stamps(folder: Path) -> dict[str, list[int]]:
    files = (file for file in folder.iterdir() if file.name != MARKER and not file.name.startswith(".draft."))
    return {file.name: [file.lstat().st_size, file.lstat().st_mtime_ns] for file in sorted(files)}


def _inputs(spec: Spec) -> Iterator[Path]:
    """An entry's own adapter or export may be an earlier repair, and is not read."""
    for subject in [spec.subject, *([spec.reference.subject] if spec.reference else [])]:
        for given in (subject.model, subject.tokenizer, *subject.adapters.values()):
            if isinstance(given, Location) and given.folder:
                yield given.folder.resolve()


def check_folder(folder: Path, spec: Spec, results: Path | None) -> None:
    for given in _inputs(spec):
        # A spec may stand in its model's or adapter's folder, and what it leads to may then stand beside it.
        if folder == given or (folder.is_relative_to(given) and not spec.document.path.resolve().is_relative_to(given)):
            raise InputError(f"--out: {given} is an input, and is never changed. Give a new folder.")
    if results and results.resolve().is_relative_to(folder):
        raise InputError(f"--out: the proof's results go into {results}. Give another folder.")
    if results:
        check_writable(results)
    if not folder.exists():
        return
    if not folder.is_dir():
        raise InputError(f"--out: {folder} is a file. Give a new folder.")
    written: Any = {}
    with contextlib.suppress(OSError, ValueError):
        written = dict(json.loads((folder / MARKER).read_bytes()))
    if others := [name for name, stamp in _stamps(folder).items() if written.get(name) != stamp]:
        raise InputError(f"--out: {folder} holds {some(others, 3)}, which `fix` didn't write. Give a new folder.")


def write_repair(repair: "Repair", folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    remove_drafts(folder / MARKER)
    with staging(folder, [folder / name for name in _stamps(folder)]) as draft:
        repair.write(draft)
        (draft / MARKER).write_text(json.dumps(_stamps(draft)), "utf-8")
