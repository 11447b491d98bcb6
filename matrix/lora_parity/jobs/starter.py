"""Writes the starter spec."""

from __future__ import annotations

import os
import shutil
from pathlib import Path

from lora_parity.errors import InputError
from lora_parity.resources import SPECS

SPEC_NAME = "matrix.yaml"
DATA = "ticket-router"


def write_starter(folder: Path) -> Path:
    """Copies the spec with its adapter and cases, and replaces nothing. Returns the spec's path."""
    for name in (SPEC_NAME, DATA):
        if os.path.lexists(folder / name):
            raise InputError(f"{folder / name} exists already. Name another folder, or move it away.")
    try:
        shutil.copytree(SPECS / DATA, folder / DATA)
        shutil.copyfile(SPECS / "default.yaml", folder / SPEC_NAME)
    except OSError as error:
        raise InputError(f"{folder} can't be written to: {error.strerror or error}.") from error
    return folder / SPEC_NAME
