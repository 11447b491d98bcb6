"""Reads a result folder, which may be from another machine."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lora_parity.errors import InputError
from lora_parity.results.folder import MATRIX_FILE
from lora_parity.results.values import FORMAT

MOST_LISTED = 40


@dataclass(frozen=True)
class Results:
    folder: Path
    #: The content of matrix.json.
    matrix: dict[str, Any]

    @classmethod
    def read(cls, path: Path) -> Results:
        """`path` is the folder, or its matrix.json."""
        file = path if path.is_file() else path / MATRIX_FILE
        if not file.is_file():
            raise InputError(f"{path} holds no {MATRIX_FILE}. Give the folder that a run wrote its results to.")
        matrix = _json(file)
        if not (isinstance(matrix, dict) and isinstance(matrix.get("format"), int) and matrix.get("cells")):
            raise InputError(f"{file} is not a result of lora-parity.")
        if matrix["format"] > FORMAT:
            raise InputError(f"{file} has format {matrix['format']}, and this release reads {FORMAT}. Upgrade it.")
        return cls(file.parent, matrix)

    def cell(self, name: str | None) -> dict[str, Any]:
        """By its id, the start of its id, or its label. With no name, the only cell that doesn't agree."""
        cells: list[dict[str, Any]] = self.matrix["cells"]
        if name is None:
            found = [cell for cell in cells if cell["status"] != "agree"]
        else:
            found = [cell for cell in cells if cell["id"] == name]
            found = found or [cell for cell in cells if cell["id"].startswith(name) or cell["label"] == name]
        if len(found) == 1:
            return found[0]
        cause = "Name a cell" if name is None else f"`{name}` names {'several cells' if found else 'no cell'}"
        lines = [f"  {cell['id']}  {cell['status']}  {cell['label']}" for cell in (found or cells)[:MOST_LISTED]]
        raise InputError("\n".join([f"{cause}. Give one of these ids, or its start:", *lines]))

    def reference_of(self, cell: dict[str, Any]) -> dict[str, Any]:
        return next((c for c in self.matrix["cells"] if c["reference"] and c["adapter"] == cell["adapter"]), cell)

    def file(self, name: str) -> Path:
        path = self.folder / name
        if not path.resolve().is_relative_to(self.folder.resolve()):
            raise InputError(f"{self.folder / MATRIX_FILE} names {name}, which is outside the result folder.")
        if not path.is_file():
            raise InputError(f"{path} is missing. A result folder needs all of its evidence/.")
        return path

    def json(self, name: str) -> Any:
        return _json(self.file(name))


def _json(file: Path) -> Any:
    try:
        return json.loads(file.read_bytes())
    except (ValueError, RecursionError) as error:
        raise InputError(f"{file} is not valid JSON: {error}.") from error
