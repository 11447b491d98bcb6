"""Reads a result folder, which may be from another machine."""

from __future__ import annotations

import contextlib
import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from lora_parity.errors import InputError
from lora_parity.results.folder import APART, EVIDENCE, MATRIX_FILE
from lora_parity.results.values import FORMAT, Matrix
from lora_parity_harness.protocol import RECORD_FORMAT

MOST_LISTED = 40
_NAME = r"\w[\w.-]{0,200}"
EVIDENCE_PATH = re.compile(rf"{EVIDENCE}/((locks|logs|records)/)?{_NAME}", re.ASCII)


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
        _check_format(file, isinstance(matrix, dict) and matrix.get("format"), FORMAT)
        if not (isinstance(matrix, dict) and isinstance(matrix.get("format"), int) and matrix.get("cells")):
            raise InputError(f"{file} is not a result of lora-parity.")
        return cls(file.parent, matrix)

    @cached_property
    def values(self) -> Matrix:
        from lora_parity.results.parsing import parse_matrix

        try:
            return parse_matrix(self.matrix)
        except (ValueError, RecursionError) as error:
            raise InputError(f"{self.folder / MATRIX_FILE} is damaged, or was edited: {error}.") from error

    def with_those_apart(self) -> list[Results]:
        """Itself, and the results that it names as kept apart, where they came along."""
        names = [apart.folder for apart in self.values.apart if re.fullmatch(f"{APART}/{_NAME}", apart.folder)]
        return [self, *(Results.read(self.folder / name) for name in names if (self.folder / name).is_dir())]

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

    @contextlib.contextmanager
    def checked(self) -> Iterator[None]:
        """For code that reads records, whose shape nothing has vouched for."""
        try:
            yield
        except (KeyError, TypeError, IndexError, AttributeError, ValueError) as error:
            raise InputError(f"{self.folder} is damaged, or was edited: {type(error).__name__}: {error}") from error

    def has(self, name: str) -> bool:
        if not EVIDENCE_PATH.fullmatch(name):
            raise InputError(f"{self.folder / MATRIX_FILE} names {name}, which is outside the folder's {EVIDENCE}/.")
        return name in self._files

    @cached_property
    def _files(self) -> set[str]:
        return evidence_files(self.folder)

    def file(self, name: str) -> Path:
        if not self.has(name):
            raise InputError(f"{self.folder / name} is missing. This needs the result folder with all its {EVIDENCE}/.")
        return self.folder / name

    def text(self, name: str) -> str:
        return self.file(name).read_text("utf-8", "replace")

    def json(self, name: str) -> Any:
        found = _json(self.file(name))
        if isinstance(found, dict) and name.startswith(f"{EVIDENCE}/records/"):
            _check_format(self.folder / name, found.get("format"), RECORD_FORMAT)
        return found


def _check_format(file: Path, found: object, known: int) -> None:
    if isinstance(found, int) and found > known:
        raise InputError(f"{file} has format {found}, and this release reads {known}. Upgrade it.")


def evidence_files(folder: Path) -> set[str]:
    """Not links, which could lead to any file of whoever publishes a stranger's results."""
    found: set[str] = set()
    for part in (EVIDENCE, *(f"{EVIDENCE}/{name}" for name in ("locks", "logs", "records"))):
        if (folder / part).is_dir() and not (folder / part).is_symlink() and not (folder / EVIDENCE).is_symlink():
            with os.scandir(folder / part) as entries:
                found.update(f"{part}/{entry.name}" for entry in entries if entry.is_file(follow_symlinks=False))
    return found


def pins_in(lock: str) -> dict[str, str]:
    """A lock's text as each package's version, or its address."""
    return dict(re.findall(r"^([A-Za-z0-9][\w.-]*)(?:==| @ )([!-~]+)$", lock, re.MULTILINE))


def _not_a_number(name: str) -> None:
    raise ValueError(f"{name} is not a number")


def _json(file: Path) -> Any:
    try:
        return json.loads(file.read_bytes(), parse_constant=_not_a_number)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{file} is not valid JSON: {error}.") from error
