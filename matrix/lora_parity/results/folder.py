"""Writes a result folder."""

from __future__ import annotations

import dataclasses
import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from lora_parity.errors import InputError
from lora_parity.files import atomically, remove_drafts, write_text
from lora_parity.results.scrubbing import Scrubber
from lora_parity.results.values import Cell, Matrix

M = TypeVar("M", bound=Matrix)

MATRIX_FILE = "matrix.json"
EVIDENCE = "evidence"
#: Holds the results that could not be merged with the folder's own.
APART = "apart"
#: What each format of report is called in the folder.
REPORTS = {
    "html": "index.html",
    "markdown": "matrix.md",
    "table": "table.md",
    "csv": "matrix.csv",
    "junit": "junit.xml",
    "badge": "badge.svg",
    "constraints": "constraints",
}
#: All in a result folder that is this tool's to replace.
OWN = (MATRIX_FILE, EVIDENCE, APART, *REPORTS.values())
#: Under evidence/.
CASES_FILE = "cases.json"
STRESS_FILE = "stress.json"

#: For each path under evidence/: its text, or a function that gives it, so that not all are held at once.
Evidence = Mapping[str, "str | Callable[[], str]"]


def lock_path(digest: str) -> str:
    """Under evidence/."""
    return f"locks/{digest}.txt"


def check_writable(folder: Path) -> None:
    """Refuses a folder in which results would replace anything but earlier results."""
    existing = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise InputError(f"{existing} is not a folder that you can write in. Choose another with --out.")
    taken = [name for name in OWN if (folder / name).exists()]
    if taken and not _holds_results(folder):
        raise InputError(f"{folder / taken[0]} is not from lora-parity, and would be replaced. Choose another --out.")


def _holds_results(folder: Path) -> bool:
    try:
        content = json.loads((folder / MATRIX_FILE).read_text("utf-8"))
    except (OSError, ValueError, RecursionError):
        return False
    return isinstance(content, dict) and {"format", "tool", "cells"} <= content.keys()


def write_folder(folder: Path, matrix: M, evidence: Evidence) -> M:
    """Returns the matrix as it was written, which is scrubbed."""
    scrubber = Scrubber(matrix)
    cells, lines = zip(*(_scrubbed(scrubber, cell) for cell in matrix.cells), strict=True)
    rest = scrubber.value(dataclasses.replace(matrix, cells=[]))
    for name in (EVIDENCE, MATRIX_FILE):
        remove_drafts(folder / name)
    with atomically(folder / EVIDENCE) as draft:
        for parent in {draft, *((draft / name).parent for name in evidence)}:
            parent.mkdir(parents=True, exist_ok=True)
        for name, content in evidence.items():
            text = _scrubbed_file(scrubber, name, content if isinstance(content, str) else content())
            (draft / name).write_text(text, "utf-8", "backslashreplace")
        write_text(folder / MATRIX_FILE, _document(rest.to_json(), lines))
    return dataclasses.replace(rest, cells=list(cells))


def _encoded(value: Any) -> str:
    return json.dumps(value, allow_nan=False)


def _scrubbed(scrubber: Scrubber, cell: Cell) -> tuple[Cell, str]:
    line = _encoded(cell.to_json())
    if scrubber.suspects(line):
        cell = scrubber.value(cell)
        line = _encoded(cell.to_json())
    return cell, line


def _scrubbed_file(scrubber: Scrubber, name: str, text: str) -> str:
    """Cases and what the model made of them are the user's own, and must stay whole to be of use."""
    if name in (CASES_FILE, STRESS_FILE) or not scrubber.suspects(text):
        return text
    try:
        record = json.loads(text) if name.endswith(".json") else None
    except (ValueError, RecursionError):
        record = None
    if not isinstance(record, dict):
        return scrubber.text(text)
    return json.dumps({k: value if k in ("items", "pieces") else scrubber.value(value) for k, value in record.items()})


def _document(values: dict[str, Any], cells: tuple[str, ...]) -> str:
    """A line for each cell or boundary, which suits both version control and a large matrix."""
    parts = []
    for key, value in values.items():
        lines = cells if key == "cells" else list(map(_encoded, value)) if isinstance(value, list) else ()
        parts.append(f'"{key}": ' + ("[\n  " + ",\n  ".join(lines) + "\n ]" if lines else _encoded(value)))
    return "{\n " + ",\n ".join(parts) + "\n}\n"
