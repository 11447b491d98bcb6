"""Lists what an environment has, and imports none of it: python -m lora_parity_harness.installed OUTPUT [PACKAGE...]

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
from typing import Any
from urllib.parse import unquote, urlsplit

from lora_parity_harness.probe import facts


def code_in(root: str) -> Iterator[str]:
    for parent, folders, files in os.walk(root):
        folders[:] = sorted(
            name for name in folders if name[0] != "." and not Path(parent, name, "pyvenv.cfg").exists()
        )
        yield from (os.path.join(parent, name) for name in sorted(files) if name.endswith((".py", ".so", ".cu")))


def listing(watched: list[str]) -> dict[str, Any]:
    packages: dict[str, str] = {}
    fingerprint, compiled = hashlib.sha256(sys.version.encode()), False
    for distribution in importlib.metadata.distributions():
        name = re.sub(r"[-_.]+", "-", distribution.metadata["Name"] or "").lower()
        if not name or name in packages:
            continue
        packages[name] = distribution.version
        origin = json.loads(distribution.read_text("direct_url.json") or "{}")
        editable = origin.get("dir_info", {}).get("editable")
        root = unquote(urlsplit(origin["url"]).path) if editable else str(distribution.locate_file(name))
        for file in filter(os.path.exists, code_in(root) if editable or name in watched else ()):
            fingerprint.update(ascii([file, os.path.getsize(file), os.stat(file).st_mtime_ns]).encode())
        compiled |= name == "torch" and Path(root, "__pycache__").exists()
    return {"packages": packages, "fingerprint": fingerprint.hexdigest(), "compiled": compiled, "machine": facts()}


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(json.dumps(listing(sys.argv[2:])), "utf-8")
