"""Finds the GGUF files that a user has exported."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from lora_parity.core.errors import InputError
from lora_parity.spec.locations import not_found

_MAGIC = b"GGUF"
_FIRST_PART = re.compile(r"(?P<stem>.+)-00001-of-(?P<count>\d{5})\.gguf")
_LATER_PART = re.compile(r"-(?!00001)\d{5}-of-\d{5}\.gguf$")


@dataclass(frozen=True)
class Export:
    """A GGUF file of the user's; or a folder that a Modelfile names, which Ollama converts itself."""

    #: The path, as the user knows it.
    text: str
    path: Path

    @property
    def files(self) -> list[Path]:
        """The files that a server reads. A large model is split into numbered parts."""
        if self.path.is_dir():
            return sorted(file for file in self.path.iterdir() if file.is_file())
        first = _FIRST_PART.fullmatch(self.path.name)
        if first is None:
            return [self.path]
        numbers = range(1, int(first["count"]) + 1)
        return [self.path.with_name(f"{first['stem']}-{number:05}-of-{first['count']}.gguf") for number in numbers]


def is_gguf(path: Path) -> bool:
    """Returns whether a path is meant as a GGUF file. Ollama keeps its own without the suffix."""
    return not os.path.isdir(path) and (path.suffix.lower() == ".gguf" or _start_of(path) == _MAGIC)


def is_later_part(path: Path) -> bool:
    return bool(_LATER_PART.search(path.name))


def export_at(path: Path, text: str, where: str, *, may_be_folder: bool = False) -> Export:
    """Returns the export at a path, or raises InputError if that is no whole GGUF file."""
    export = Export(text, path)
    if os.path.isdir(path):
        if not may_be_folder:
            raise InputError(f"{where}: `{text}` is a folder. Give the GGUF file.")
        return export
    if not os.path.isfile(path):
        raise InputError(f"{where}: {not_found(path, text, 'file', in_spec=False)}")
    if is_later_part(path):
        raise InputError(f"{where}: `{text}` is a later part of a split model. Give the first, and keep all together.")
    for file in export.files:
        start = _start_of(file)
        if not os.path.isfile(file):
            raise InputError(f"{where}: `{text}` is split into parts, and {file.name} is missing.")
        if start == b"vers":
            raise InputError(f"{where}: `{text}` is only a pointer of Git LFS. Fetch the file with `git lfs pull`.")
        if start != _MAGIC:
            raise InputError(f"{where}: `{text}` is no GGUF file, or can't be read: it doesn't start with GGUF.")
    return export


def _start_of(path: Path) -> bytes:
    """Returns a file's first bytes. There are none if it is no file that can be read."""
    if not os.path.isfile(path) or not os.access(path, os.R_OK):
        return b""
    with path.open("rb") as file:
        return file.read(len(_MAGIC))
