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
from typing import Any, TypeVar

from pydantic import ValidationError

from lora_parity.core.errors import InputError
from lora_parity.core.files import remove_drafts, staging, write_text
from lora_parity.results.model import FORMAT, Cell, Matrix
from lora_parity.results.privacy import Scrubber
from lora_parity.results.searches import SearchResult
from lora_parity_harness.protocol import RECORD_FORMAT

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
#: What only this tool's own file of each name has in it. The last is for each file in that folder.
SIGNATURES = {
    "index.html": r'id="overview-data"',
    "matrix.md": r"\A# LoRA parity\n",
    "table.md": r"; lora-parity [^;\n]*\n\Z",
    "matrix.csv": r'\A"id","run","engine",',
    "junit.xml": r'<testsuite name="lora-parity"',
    "badge.svg": r"<title>LoRA parity: ",
    "constraints": r"\A# These packages agree with the reference",
}
#: The names that this tool writes under.
OWN = (MATRIX_FILE, EVIDENCE, APART, *REPORTS.values())
#: Under evidence/.
CASES_FILE = "cases.json"
STRESS_FILE = "stress.json"

#: For each path under evidence/: its text, or a function that gives it, so that not all are held at once.
EvidenceFiles = Mapping[str, "str | Callable[[], str]"]


def lock_path(digest: str) -> str:
    """Under evidence/."""
    return f"locks/{digest}.txt"


def check_writable(folder: Path) -> None:
    """Refuses a folder in which results would replace anything but earlier results."""
    existing = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise InputError(f"{existing} is not a folder that you can write in. Choose another with --out.")
    if link := next((folder / name for name in (EVIDENCE, APART) if (folder / name).is_symlink()), None):
        raise InputError(f"{link} is a link, and results would be written through it. Choose another --out.")
    taken = [name for name in OWN if (folder / name).exists()]
    if taken and not _holds_results(folder):
        raise InputError(f"{folder / taken[0]} is not from lora-parity, and would be replaced. Choose another --out.")


def _holds_results(folder: Path) -> bool:
    try:
        known = (folder / MATRIX_FILE).stat()
        return _is_matrix(folder / MATRIX_FILE, (known.st_ino, known.st_size, known.st_ctime_ns))
    except (OSError, ValueError, RecursionError):
        return False


@lru_cache(maxsize=1)
def _is_matrix(file: Path, _version: object) -> bool:
    """It is asked before a job and again after it, and a large file takes a second."""
    content = json.loads(file.read_bytes())
    return isinstance(content, dict) and {"format", "tool", "cells"} <= content.keys()


def own_reports(folder: Path) -> list[Path]:
    """The reports there that this tool wrote."""
    files = {
        file: pattern for name, pattern in SIGNATURES.items() for file in (folder / name, *folder.glob(f"{name}/*"))
    }
    return [
        file
        for file, pattern in files.items()
        if file.is_file() and re.search(pattern, file.read_text("utf-8", "replace"))
    ]


def own_results(folder: Path) -> list[Path]:
    """The matrix.json there and the evidence that it names, with all that this tool wrote of the results kept apart."""
    if not _holds_results(folder):
        return []
    text = (folder / MATRIX_FILE).read_text("utf-8", "replace")
    named = {
        f"{EVIDENCE}/{CASES_FILE}",
        f"{EVIDENCE}/{STRESS_FILE}",
        *(found[0] for found in EVIDENCE_PATH.finditer(text)),
    }
    apart = [folder / name for name in set(re.findall(f"{APART}/{_NAME}", text)) if not (folder / name).is_symlink()]
    own = [folder / name for name in (MATRIX_FILE, *named & evidence_files(folder))]
    return own + [file for inner in apart for file in (*own_results(inner), *own_reports(inner))]


def write_folder(folder: Path, matrix: M, evidence: EvidenceFiles) -> M:
    """Returns the matrix as it was written, which is scrubbed."""
    scrubber = Scrubber(matrix)
    cells, lines = zip(*(_scrubbed(scrubber, cell) for cell in matrix.cells), strict=True)
    rest = scrubber.value(dataclasses.replace(matrix, cells=[]))
    remove_drafts(folder / MATRIX_FILE)
    with staging(folder, own_results(folder), last=MATRIX_FILE) as whole:
        draft = whole / EVIDENCE
        for parent in {draft, *((draft / name).parent for name in evidence)}:
            parent.mkdir(parents=True, exist_ok=True)
        for name, content in evidence.items():
            text = _scrubbed_file(scrubber, name, content if isinstance(content, str) else content())
            (draft / name).write_text(text, "utf-8", "backslashreplace")
        write_text(whole / MATRIX_FILE, _document(rest.to_json(), lines))
    return dataclasses.replace(rest, cells=list(cells))


def _encoded(value: Any) -> str:
    return json.dumps(value, allow_nan=False, check_circular=False)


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
        parts.append(f"{_encoded(key)}: " + ("[\n  " + ",\n  ".join(lines) + "\n ]" if lines else _encoded(value)))
    return "{\n " + ",\n ".join(parts) + "\n}\n"


MOST_LISTED = 40
_NAME = r"\w[\w.-]{0,200}"
EVIDENCE_PATH = re.compile(rf"{EVIDENCE}/((locks|logs|records)/)?{_NAME}", re.ASCII)


@dataclass(frozen=True)
class Results:
    folder: Path
    matrix: Matrix

    @classmethod
    def read(cls, path: Path) -> Results:
        """`path` is the folder, or its matrix.json."""
        file = path if path.is_file() else path / MATRIX_FILE
        if not file.is_file():
            raise InputError(f"{path} holds no {MATRIX_FILE}. Give the folder that a run wrote its results to.")
        document = _json(file)
        _check_format(file, isinstance(document, dict) and document.get("format"), FORMAT)
        if not (isinstance(document, dict) and isinstance(document.get("format"), int) and document.get("cells")):
            raise InputError(f"{file} is not a result of lora-parity.")
        try:
            return cls(file.parent, (SearchResult if "search" in document else Matrix).from_json(document))
        except ValidationError as invalid:
            first = invalid.errors()[0]
            place, cause = ".".join(map(str, first["loc"])), first.get("ctx", {}).get("error") or first["msg"].lower()
            raise InputError(f"{file} is damaged, or was edited: {place and f'{place}: '}{cause}.") from invalid

    def with_those_apart(self) -> list[Results]:
        """Itself, and the results that it names as kept apart, where they came along."""
        names = [apart.folder for apart in self.matrix.apart if re.fullmatch(f"{APART}/{_NAME}", apart.folder)]
        return [self, *(Results.read(self.folder / name) for name in names if (self.folder / name).is_dir())]

    def cell(self, name: str | None) -> Cell:
        """By its id, the start of its id, or its label. With no name, the only cell that doesn't agree."""
        cells = self.matrix.cells
        if name is None:
            found = [cell for cell in cells if cell.status != "agree"]
        else:
            found = [cell for cell in cells if cell.id == name]
            found = found or [cell for cell in cells if cell.id.startswith(name) or cell.label == name]
        if len(found) == 1:
            return found[0]
        cause = "Name a cell" if name is None else f"`{name}` names {'several cells' if found else 'no cell'}"
        lines = [f"  {cell.id}  {cell.status}  {cell.label}" for cell in (found or cells)[:MOST_LISTED]]
        raise InputError("\n".join([f"{cause}. Give one of these ids, or its start:", *lines]))

    def reference_of(self, cell: Cell) -> Cell:
        return next((other for other in self.matrix.cells if other.reference and other.adapter == cell.adapter), cell)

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
