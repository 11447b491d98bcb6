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
    copies = {name: name for name in ("ticket-router", "spec.schema.json", *["embedded"] * embedded)}
    copies[SPEC_NAME] = "embedded.yaml" if embedded else "default.yaml"
    for name in copies:
        if os.path.lexists(folder / name):
            raise InputError(f"{folder / name} exists already. Name another folder, or move it away.")
    try:
        for name, source in copies.items():
            if (SPECS / source).is_dir():
                shutil.copytree(SPECS / source, folder / name, copy_function=shutil.copyfile)
            else:
                shutil.copyfile(SPECS / source, folder / name)
    except OSError as error:
        raise InputError(f"{folder} can't be written to: {error.strerror or error}.") from error
    return folder / SPEC_NAME
