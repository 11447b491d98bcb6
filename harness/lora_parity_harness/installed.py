"""Writes what an environment has installed to a JSON file, and imports none of it:

    python -m lora_parity_harness.installed OUTPUT [PACKAGE...]

Edits to the named packages, and to any that is installed as editable, change the `fingerprint`.
"""

from __future__ import annotations

import hashlib
import importlib.metadata
import json
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TypedDict
from urllib.parse import unquote, urlsplit

from lora_parity_harness.probe import ProbedMachine, facts

CODE_SUFFIXES = (".py", ".so", ".cu")


class InstalledListing(TypedDict):
    """Describes an environment. It is what this program writes."""

    #: The version of each package, by its normalised name.
    packages: dict[str, str]
    #: A digest of Python's version, and of the size and time of each code file in the watched and editable packages.
    fingerprint: str
    #: Whether torch has been compiled to bytecode.
    compiled: bool
    machine: ProbedMachine


def _code_files(root: str) -> Iterator[str]:
    """Yields the code files under a folder in a fixed order, but not those in hidden folders or environments."""
    for parent, folders, files in os.walk(root):
        folders[:] = sorted(name for name in folders if _may_hold_code(Path(parent, name)))
        for name in sorted(files):
            if name.endswith(CODE_SUFFIXES):
                yield os.path.join(parent, name)


def _may_hold_code(folder: Path) -> bool:
    if folder.name.startswith("."):
        return False
    is_environment = (folder / "pyvenv.cfg").exists()
    return not is_environment


def _file_stamps(root: str) -> Iterator[bytes]:
    """Yields the path, size and time of change of each code file under a folder. Broken links are left out."""
    for file in _code_files(root):
        if os.path.exists(file):
            status = os.stat(file)
            yield ascii([file, status.st_size, status.st_mtime_ns]).encode()


def _editable_folder(distribution: importlib.metadata.Distribution) -> str | None:
    """Returns the source folder of a package that is installed as editable, and None for any other."""
    origin = json.loads(distribution.read_text("direct_url.json") or "{}")
    if not origin.get("dir_info", {}).get("editable"):
        return None
    url: str = origin["url"]
    return unquote(urlsplit(url).path)


def listing(watched: list[str]) -> InstalledListing:
    """Describes this environment. The fingerprint covers the `watched` packages and the editable ones."""
    packages: dict[str, str] = {}
    fingerprint = hashlib.sha256(sys.version.encode())
    torch_is_compiled = False
    for distribution in importlib.metadata.distributions():
        name = re.sub(r"[-_.]+", "-", distribution.metadata["Name"] or "").lower()
        if not name or name in packages:
            continue
        packages[name] = distribution.version

        folder = _editable_folder(distribution)
        is_editable = folder is not None
        if folder is None:
            folder = str(distribution.locate_file(name))
        if is_editable or name in watched:
            for stamp in _file_stamps(folder):
                fingerprint.update(stamp)
        if name == "torch":
            torch_is_compiled = Path(folder, "__pycache__").exists()
    return {
        "packages": packages,
        "fingerprint": fingerprint.hexdigest(),
        "compiled": torch_is_compiled,
        "machine": facts(),
    }


def main() -> None:
    output = Path(sys.argv[1])
    watched = sys.argv[2:]
    output.write_text(json.dumps(listing(watched)), "utf-8")


if __name__ == "__main__":
    main()
