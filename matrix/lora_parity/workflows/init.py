"""Writes a spec to start from."""

import os
import shutil
from pathlib import Path

from lora_parity.core.errors import InputError
from lora_parity.core.files import PathArgument, user_path
from lora_parity.core.resources import SPECS

SPEC_NAME = "matrix.yaml"


def init(folder: PathArgument = ".", *, embedded: bool = False) -> Path:
    """Copies the default spec with its files, and replaces nothing. Returns the spec's path.

    With `embedded`, the spec has the model that comes with the tool, and needs no hub.
    """
    folder = user_path(folder)
    sources = _sources_by_name(embedded=embedded)
    for name in sources:
        if os.path.lexists(folder / name):
            raise InputError(f"{folder / name} exists already. Name another folder, or move it away.")
    try:
        for name, source in sources.items():
            if source.is_dir():
                shutil.copytree(source, folder / name, copy_function=shutil.copyfile)
            else:
                shutil.copyfile(source, folder / name)
    except OSError as error:
        raise InputError(f"{folder} can't be written to: {error.strerror or error}.") from error
    return folder / SPEC_NAME


def _sources_by_name(*, embedded: bool) -> dict[str, Path]:
    """Returns the files and folders to copy, each by the name that its copy gets."""
    sources = {"ticket-router": SPECS / "ticket-router", "spec.schema.json": SPECS / "spec.schema.json"}
    if embedded:
        sources["embedded"] = SPECS / "embedded"
        sources[SPEC_NAME] = SPECS / "embedded.yaml"
    else:
        sources[SPEC_NAME] = SPECS / "default.yaml"
    return sources
