"""Reads the locks and logs that a result folder keeps, and writes pins as pip reads them."""

import re
from collections.abc import Mapping
from pathlib import Path

from lora_parity.core.packages import CONDA_PACKAGES, GGUF_CONVERTER
from lora_parity.results.cells import Cell
from lora_parity.results.folder import evidence_files, pins_in
from lora_parity.spec.versions import NOT_FOR_PIP


class FolderEvidence:
    """The locks and logs of a result folder, as far as it has them."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._present = evidence_files(folder)
        self._pins_by_path: dict[str, dict[str, str]] = {}

    def path(self, cell: Cell, kind: str) -> str | None:
        """Returns the path in the folder of the cell's `lock` or `log`, or None if the folder lacks that file."""
        path = cell.evidence.get(kind)
        return path if path in self._present else None

    def text(self, path: str) -> str:
        """Returns the text of a file in the folder."""
        return (self._folder / path).read_text("utf-8", "replace")

    def pins(self, cell: Cell) -> dict[str, str]:
        """Returns the version of each package in the cell's lock. Without the lock, only the main ones are known."""
        path = self.path(cell, "lock")
        if path is None:
            return pins_in("\n".join(f"{name}=={version}" for name, version in cell.packages.items()))
        if path not in self._pins_by_path:
            self._pins_by_path[path] = pins_in(self.text(path).replace(NOT_FOR_PIP, ""))
        return self._pins_by_path[path]


def requirement_lines(pins: Mapping[str, str]) -> str:
    """Returns the pins as a requirements file. A package whose address was scrubbed is left for the reader to add."""
    lines = []
    not_for_pip = _program_packages(pins)
    for name, pin in pins.items():
        if name in not_for_pip:
            lines.append(f"{NOT_FOR_PIP}{name}=={pin}\n")
        elif pin[0].isdigit():
            lines.append(f"{name}=={pin}\n")
        elif re.match(r"(git\+)?https://", pin):
            lines.append(f"{name} @ {pin}\n")
        else:
            lines.append(f"# Also: {name} @ {pin}\n")
    return "".join(lines)


def _program_packages(pins: Mapping[str, str]) -> list[str]:
    """Returns the servers among the pins, and their converter. Without that, `ollama` is only the Python client."""
    servers = [name for name in CONDA_PACKAGES if name in pins]
    if servers and GGUF_CONVERTER in pins:
        return [*servers, GGUF_CONVERTER]
    return []
