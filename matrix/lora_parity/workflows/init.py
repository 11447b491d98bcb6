"""Writes a spec to start from."""

import os
import shutil
from pathlib import Path

from lora_parity.core.errors import InputError
from lora_parity.core.files import PathArgument, user_path
from lora_parity.core.resources import SPECS
from lora_parity.core.staging import staging

SPEC_NAME = "matrix.yaml"


def init(folder: PathArgument = ".", *, embedded: bool = False) -> Path:
    """Copies the default spec with all its files or none, and replaces nothing. Returns the spec's path.

    With `embedded`, the spec has the model that comes with the tool, and needs no hub.
    """
    folder = user_path(folder)
    sources = _sources_by_name(embedded=embedded)
    with staging(folder, [SPEC_NAME]) as draft:
        for name in sources:
            if os.path.lexists(folder / name):
                raise InputError(f"{folder / name} exists already. Name another folder, or move it away.")
        for name, source in sources.items():
            _copy(source, draft.folder / name)
    return folder / SPEC_NAME


def _copy(source: Path, target: Path) -> None:
    """Copies a file or a folder without its permissions, since the tool may be installed read-only."""
    if not source.is_dir():
        shutil.copyfile(source, target)
        return
    target.mkdir()
    for child in source.iterdir():
        _copy(child, target / child.name)


def _sources_by_name(*, embedded: bool) -> dict[str, Path]:
    """Returns the files and folders to copy, each by the name that its copy gets."""
    sources = {"ticket-router": SPECS / "ticket-router", "spec.schema.json": SPECS / "spec.schema.json"}
    if embedded:
        sources["embedded"] = SPECS / "embedded"
        sources[SPEC_NAME] = SPECS / "embedded.yaml"
    else:
        sources[SPEC_NAME] = SPECS / "default.yaml"
    return sources
