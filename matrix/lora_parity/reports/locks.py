"""Each cell's packages, and the constraints files that pin those of the cells that agree."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from lora_parity.reports.facts import heading
from lora_parity.reports.findings import cell_name
from lora_parity.results.reading import evidence_files, pins_in
from lora_parity.results.values import Cell, Matrix
from lora_parity.words import printable


class Files:
    """The locks and logs of a result folder, where it has them."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._present = evidence_files(folder)
        self._pins: dict[str, dict[str, str]] = {}

    def path(self, cell: Cell, kind: str) -> str | None:
        return cell.evidence[kind] if cell.evidence.get(kind) in self._present else None

    def text(self, path: str) -> str:
        return (self._folder / path).read_text("utf-8", "replace")

    def pins(self, cell: Cell) -> dict[str, str]:
        """Without its lock, only the main packages."""
        if (path := self.path(cell, "lock")) is None:
            return pins_in("\n".join(f"{name}=={version}" for name, version in cell.packages.items()))
        if path not in self._pins:
            self._pins[path] = pins_in(self.text(path))
        return self._pins[path]


def requirement_lines(pins: Mapping[str, str]) -> str:
    """A package whose address was scrubbed is left for the reader to supply."""

    def line(name: str, value: str) -> str:
        if value[0].isdigit():
            return f"{name}=={value}\n"
        return f"{name} @ {value}\n" if re.match(r"(git\+)?https://", value) else f"# Also: {name} @ {value}\n"

    return "".join(line(name, value) for name, value in pins.items())


def constraints(matrix: Matrix, files: Files) -> Iterator[tuple[str, str]]:
    """Each file's name and text."""
    lines: dict[str | None, str] = {None: ""}
    for cell in matrix.cells:
        if cell.status == "agree" and not cell.conflicts:
            lock = files.path(cell, "lock")
            if lock is None or lock not in lines:
                lines[lock] = requirement_lines(files.pins(cell))
            notes = [
                f"These packages agree with the reference: {cell_name(cell)}, on Python {cell.settings['python']}.",
                f"{heading(matrix, [cell])}.",
                "Use them with: pip install --constraint THIS_FILE ...",
            ]
            yield f"{cell.id}.txt", "".join(f"# {printable(note)}\n" for note in notes) + lines[lock]
