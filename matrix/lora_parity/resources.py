"""The files that ship with the tool, in a wheel or in a checkout."""

from __future__ import annotations

import functools
import shutil
from pathlib import Path

from lora_parity.cache import Cache, digest
from lora_parity_harness import protocol

_PACKAGE = Path(__file__).resolve().parent
_ROOT = _PACKAGE / "data" if (_PACKAGE / "data").is_dir() else _PACKAGE.parents[1]

DOCKERFILES = _ROOT / "dockerfiles"
SPECS = _ROOT / "matrix" / "specs"
HARNESS = Path(protocol.__file__).resolve().parent


@functools.cache
def harness_digest(pattern: str = "*.py") -> str:
    return digest({path.relative_to(HARNESS).as_posix(): path.read_text("utf-8") for path in HARNESS.rglob(pattern)})


def harness_path(cache: Cache) -> Path:
    """A folder for PYTHONPATH that holds the harness and none of the packages that are installed beside it."""
    skip = shutil.ignore_patterns("__pycache__")
    return cache.made("harness", harness_digest(), lambda to: shutil.copytree(HARNESS, to / HARNESS.name, ignore=skip))
