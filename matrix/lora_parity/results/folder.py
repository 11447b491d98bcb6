"""Writes a result folder."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from pathlib import Path

from lora_parity.cache import atomically, write_text
from lora_parity.errors import InputError
from lora_parity.results.values import Matrix

MATRIX_FILE = "matrix.json"
MARKDOWN_FILE = "matrix.md"
EVIDENCE = "evidence"
#: Under evidence/.
CASES_FILE = "cases.json"


def lock_path(digest: str) -> str:
    """Under evidence/."""
    return f"locks/{digest}.txt"


def check_writable(folder: Path) -> None:
    """Refuses a folder in which results would replace anything but earlier results."""
    existing = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise InputError(f"{existing} is not a folder that you can write in. Choose another with --out.")
    taken = [name for name in (MATRIX_FILE, MARKDOWN_FILE, EVIDENCE) if (folder / name).exists()]
    if taken and not _holds_results(folder):
        raise InputError(f"{folder / taken[0]} is not from lora-parity, and would be replaced. Choose another --out.")


def _holds_results(folder: Path) -> bool:
    try:
        content = json.loads((folder / MATRIX_FILE).read_text("utf-8"))
    except (OSError, ValueError):
        return False
    return isinstance(content, dict) and {"format", "tool", "cells"} <= content.keys()


def write_folder(folder: Path, matrix: Matrix, evidence: Mapping[str, str]) -> None:
    """`evidence` maps paths under evidence/ to their text."""
    with atomically(folder / EVIDENCE) as draft:
        for name, text in evidence.items():
            write_text(draft / name, text)
        write_text(folder / MATRIX_FILE, json.dumps(matrix.to_json(), indent=1, allow_nan=False) + "\n")
