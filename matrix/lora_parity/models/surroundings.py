"""Looks at what bears on an adapter and is not in its own two files: the files beside it, and its trainer's model."""

from pathlib import Path

from lora_parity.models.adapter_files import AdapterFiles
from lora_parity.models.base_models import GivenModel, compare_base, folders_named, named_base
from lora_parity.models.looks import Look
from lora_parity.models.side_files import look_beside, side_files_of


def look_around(adapter: AdapterFiles, model: GivenModel | None) -> Look:
    """Returns what the other files in the adapter's folder hold, and whether it was trained on this model."""
    look = look_beside(adapter, model.weights() if model else {})
    question = "whether the model is the one that it was trained on"
    base = compare_base(adapter.config, adapter.folder, model) if model else None
    if base and base.compared:
        look.looked_at.append(question)
    else:
        look.not_looked_at.append(question)
    if base and base.problem:
        look.problems.append(base.problem)
    return look


def surroundings_state(adapter: AdapterFiles) -> list[object]:
    """Returns a value that changes whenever a file does that `look_around` reads and that no digest covers."""
    files: list[Path] = side_files_of(adapter.folder)
    for folder in folders_named(named_base(adapter.config), adapter.folder):
        files += sorted(file for file in folder.iterdir() if file.is_file())
    state: list[object] = []
    for file in files:
        status = file.stat()
        state.append([str(file), status.st_size, status.st_mtime_ns, status.st_ctime_ns])
    return state
