"""Writes a result folder, and reads one, which may be from another machine."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from lora_parity.core.errors import InputError
from lora_parity.core.staging import is_unfinished, recover
from lora_parity.results.cells import Cell
from lora_parity.results.file_text import matrix_text, scrubbed_cell, scrubbed_evidence
from lora_parity.results.model import FORMAT, Matrix
from lora_parity.results.redaction import AnyMatrix
from lora_parity.results.scrubbing import Scrubber
from lora_parity.results.searches import SearchResult
from lora_parity_harness.protocol import RECORD_FORMAT

MATRIX_FILE = "matrix.json"
#: The folder of cases, locks, logs and records.
EVIDENCE = "evidence"
_EVIDENCE_FOLDERS = (EVIDENCE, f"{EVIDENCE}/locks", f"{EVIDENCE}/logs", f"{EVIDENCE}/records")
#: These files are under evidence/. They belong to a whole matrix, and no cell names them.
CASES_FILE = "cases.json"
STRESS_FILE = "stress.json"
IMAGES_FILE = "images.json"
CASE_FILES = (CASES_FILE, STRESS_FILE, IMAGES_FILE)
#: The folder of the results that could not be merged with the main ones.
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
#: Every name that this tool writes in a result folder.
WRITTEN_NAMES = (MATRIX_FILE, EVIDENCE, APART, *REPORTS.values())

# A matrix.json may be a stranger's, so the paths in it are only followed if they match these.
_FILE_NAME = r"\w[\w.-]{0,200}"
EVIDENCE_PATH = re.compile(rf"{EVIDENCE}/((locks|logs|records)/)?{_FILE_NAME}", re.ASCII)
APART_PATH = re.compile(f"{APART}/{_FILE_NAME}")

#: An error lists at most this many cells to choose from.
MOST_LISTED = 40

#: For each path under evidence/: its text, or a function that gives it, so that not all are held at once.
EvidenceFiles = Mapping[str, "str | Callable[[], str]"]


def lock_path(digest: str) -> str:
    """Returns the path of a lock under evidence/."""
    return f"locks/{digest}.txt"


def pins_in(lock: str) -> dict[str, str]:
    """Returns the version, or the address, of each package in a lock's text."""
    return dict(re.findall(r"^([A-Za-z0-9][\w.-]*)(?:==| @ )([!-~]+)$", lock, re.MULTILINE))


def check_writable(folder: Path) -> None:
    """Refuses a folder in which results can't be written, or would replace anything but earlier results.

    A folder that a killed command left half changed is made whole first.
    """
    nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise InputError(f"{nearest} is not a folder that you can write in. Choose another with --out.")
    recover(folder)
    for name in (*_EVIDENCE_FOLDERS, APART):
        path = folder / name
        if path.is_symlink():
            raise InputError(f"{path} is a link, and results would be written through it. Choose another --out.")
    taken = [name for name in WRITTEN_NAMES if (folder / name).exists()]
    if taken and not holds_results(folder):
        raise InputError(f"{folder / taken[0]} is not from lora-parity, and would be replaced. Choose another --out.")


def holds_results(folder: Path) -> bool:
    """Returns whether the folder has a matrix.json that this tool wrote."""
    file = folder / MATRIX_FILE
    try:
        stat = file.stat()
        return _is_matrix(file, (stat.st_ino, stat.st_size, stat.st_ctime_ns))
    except (OSError, ValueError, RecursionError):
        return False


@lru_cache(maxsize=1)
def _is_matrix(file: Path, _file_state: tuple[int, int, int]) -> bool:
    """Returns whether a file looks like a matrix.json.

    This is asked before a job and again after it, and a large file takes a second. So the answer is kept for as long
    as the file's state stays the same.
    """
    document = json.loads(file.read_bytes())
    return isinstance(document, dict) and {"format", "tool", "cells"} <= document.keys()


def evidence_files(folder: Path) -> set[str]:
    """Returns the path, from the result folder, of each file of evidence.

    Links are left out, since they could lead to any file of whoever publishes a stranger's results.
    """
    paths: set[str] = set()
    for subfolder in _EVIDENCE_FOLDERS:
        place = folder / subfolder
        if not place.is_dir() or place.is_symlink() or (folder / EVIDENCE).is_symlink():
            continue
        with os.scandir(place) as entries:
            paths.update(f"{subfolder}/{entry.name}" for entry in entries if entry.is_file(follow_symlinks=False))
    return paths


def write_folder(folder: Path, matrix: AnyMatrix, evidence: EvidenceFiles) -> AnyMatrix:
    """Writes a matrix and its evidence into a new folder. Returns the matrix as written, which is scrubbed."""
    scrubber = Scrubber(matrix)
    cells, cell_lines = zip(*(scrubbed_cell(scrubber, cell) for cell in matrix.cells), strict=True)
    without_cells = scrubber.value(dataclasses.replace(matrix, cells=[]))
    _write_evidence(folder / EVIDENCE, evidence, scrubber)
    # The keys beside the cells include the first compared cell's remedy.
    head = dataclasses.replace(without_cells, cells=[cell for cell in cells if not cell.reference][:1])
    (folder / MATRIX_FILE).write_text(matrix_text(head, cell_lines), "utf-8", "backslashreplace")
    return dataclasses.replace(without_cells, cells=list(cells))


def _write_evidence(folder: Path, evidence: EvidenceFiles, scrubber: Scrubber) -> None:
    subfolders = {(folder / name).parent for name in evidence}
    for subfolder in {folder, *subfolders}:
        subfolder.mkdir(parents=True, exist_ok=True)
    for name, content in evidence.items():
        text = content if isinstance(content, str) else content()
        # Cases are the user's own, and must stay whole to be of use.
        if name not in CASE_FILES:
            text = scrubbed_evidence(scrubber, name, text)
        (folder / name).write_text(text, "utf-8", "backslashreplace")


@dataclass(frozen=True)
class Results:
    """A result folder whose matrix has been read. Its evidence is read when it is asked for."""

    folder: Path
    matrix: Matrix

    @classmethod
    def read(cls, path: Path) -> Results:
        """Reads a result folder, given the folder or its matrix.json. Raises InputError if it is not a sound one."""
        file = path if path.is_file() else path / MATRIX_FILE
        if not file.is_file():
            _refuse_unfinished(path.parent if path.name == MATRIX_FILE else path)
            raise InputError(f"{path} holds no {MATRIX_FILE}. Give the folder that a run wrote its results to.")
        document = _read_json(file)
        stored_format = document.get("format") if isinstance(document, dict) else None
        _refuse_newer_format(file, stored_format, FORMAT)
        if not isinstance(stored_format, int) or not document.get("cells"):
            raise InputError(f"{file} is not a result of lora-parity.")
        matrix_class = SearchResult if "search" in document else Matrix
        try:
            return cls(file.parent, matrix_class.from_json(document))
        except ValidationError as invalid:
            raise InputError(f"{file} is damaged, or was edited: {_first_problem(invalid)}.") from invalid

    def with_those_apart(self) -> list[Results]:
        """Returns these results, followed by those that they name as kept apart, if their folders came along."""
        results = [self]
        for apart in self.matrix.apart:
            if APART_PATH.fullmatch(apart.folder) and (self.folder / apart.folder).is_dir():
                results.append(Results.read(self.folder / apart.folder))
        return results

    def cell(self, name: str | None) -> Cell:
        """Returns the cell with this id, start of an id, or label. With no name, the only cell that doesn't agree."""
        matches = self._cells_named(name)
        if len(matches) == 1:
            return matches[0]
        if name is None:
            problem = "Name a cell"
        elif matches:
            problem = f"`{name}` names several cells"
        else:
            problem = f"`{name}` names no cell"
        choices = matches or self.matrix.cells
        lines = [f"{problem}. Give one of these ids, or its start:"]
        lines.extend(f"  {cell.id}  {cell.status}  {cell.label}" for cell in choices[:MOST_LISTED])
        raise InputError("\n".join(lines))

    def _cells_named(self, name: str | None) -> list[Cell]:
        cells = self.matrix.cells
        if name is None:
            return [cell for cell in cells if cell.status != "agree"]
        with_that_id = [cell for cell in cells if cell.id == name]
        if with_that_id:
            return with_that_id
        return [cell for cell in cells if cell.id.startswith(name) or cell.label == name]

    def reference_of(self, cell: Cell) -> Cell:
        """Returns the reference's cell for the same adapter, or the cell itself if there is none."""
        for other in self.matrix.cells:
            if other.reference and other.adapter == cell.adapter:
                return other
        return cell

    @contextlib.contextmanager
    def checked(self) -> Iterator[None]:
        """Turns the errors of code that reads records into an InputError, since nothing has checked their shape."""
        try:
            yield
        except (KeyError, TypeError, IndexError, AttributeError, ValueError) as error:
            raise InputError(f"{self.folder} is damaged, or was edited: {type(error).__name__}: {error}") from error

    def has(self, name: str) -> bool:
        """Returns whether the folder has this file of evidence. Raises InputError for a path outside evidence/."""
        if not EVIDENCE_PATH.fullmatch(name):
            raise InputError(f"{self.folder / MATRIX_FILE} names {name}, which is outside the folder's {EVIDENCE}/.")
        return name in self._evidence_files

    @cached_property
    def _evidence_files(self) -> set[str]:
        return evidence_files(self.folder)

    def file(self, name: str) -> Path:
        """Returns the path of a file of evidence, or raises InputError if it is missing."""
        if not self.has(name):
            raise InputError(f"{self.folder / name} is missing. This needs the result folder with all its {EVIDENCE}/.")
        return self.folder / name

    def text(self, name: str) -> str:
        """Returns the text of a file of evidence."""
        return self.file(name).read_text("utf-8", "replace")

    def json(self, name: str) -> Any:
        """Returns the parsed JSON of a file of evidence. Raises InputError for a record of a newer format."""
        document = _read_json(self.file(name))
        if isinstance(document, dict) and name.startswith(f"{EVIDENCE}/records/"):
            _refuse_newer_format(self.folder / name, document.get("format"), RECORD_FORMAT)
        return document


def _refuse_unfinished(folder: Path) -> None:
    if is_unfinished(folder):
        raise InputError(
            f"The results in {folder} are incomplete: a command is writing them, or was killed while it did. "
            "Wait for it, or run it again."
        )


def _first_problem(invalid: ValidationError) -> str:
    """Returns the first thing that pydantic found wrong, after its place in the document if it has one."""
    error = invalid.errors()[0]
    problem = error.get("ctx", {}).get("error") or error["msg"].lower()
    place = ".".join(str(step) for step in error["loc"])
    return f"{place}: {problem}" if place else str(problem)


def _refuse_newer_format(file: Path, stored_format: object, known_format: int) -> None:
    if isinstance(stored_format, int) and stored_format > known_format:
        raise InputError(f"{file} has format {stored_format}, and this release reads {known_format}. Upgrade it.")


def _refuse_constant(name: str) -> None:
    """Refuses NaN and Infinity, which Python's parser takes although they are not JSON."""
    raise ValueError(f"{name} is not a number")


def _read_json(file: Path) -> Any:
    try:
        return json.loads(file.read_bytes(), parse_constant=_refuse_constant)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{file} is not valid JSON: {error}.") from error
