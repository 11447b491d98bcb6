"""Writes the starter spec."""

from __future__ import annotations

import os
import shutil
from pathlib import Path

from lora_parity.errors import InputError
from lora_parity.resources import SPECS

SPEC_NAME = "matrix.yaml"
DATA = "ticket-router"
SCHEMA = "spec.schema.json"


def write_starter(folder: Path) -> Path:
    """Copies the spec with its adapter, cases and schema, and replaces nothing. Returns the spec's path."""
    for name in (SPEC_NAME, DATA, SCHEMA):
        if os.path.lexists(folder / name):
            raise InputError(f"{folder / name} exists already. Name another folder, or move it away.")
    try:
        shutil.copytree(SPECS / DATA, folder / DATA, copy_function=shutil.copyfile)
        shutil.copyfile(SPECS / "default.yaml", folder / SPEC_NAME)
        shutil.copyfile(SPECS / SCHEMA, folder / SCHEMA)
    except OSError as error:
        raise InputError(f"{folder} can't be written to: {error.strerror or error}.") from error
    return folder / SPEC_NAME
