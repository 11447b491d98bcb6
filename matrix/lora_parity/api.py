"""The Python API. What is named here keeps working in later releases; the other modules are private.

Each job writes a result folder with its reports, as the command of its name does, and returns its content.
"""

from __future__ import annotations

import os
from pathlib import Path
from typing import TypeVar

from lora_parity.errors import InputError, JobError, ParityError
from lora_parity.events import Listener
from lora_parity.jobs import bisect as _bisect
from lora_parity.jobs import isolate as _isolate
from lora_parity.jobs import run as _run
from lora_parity.reports.files import write_reports
from lora_parity.reports.sentences import sentences
from lora_parity.results.reading import Results
from lora_parity.results.searches import SearchResult
from lora_parity.results.values import Boundary, Cell, Matrix
from lora_parity.spec.load import Spec, load_spec

__all__ = [
    "Boundary",
    "Cell",
    "InputError",
    "JobError",
    "Listener",
    "Matrix",
    "ParityError",
    "SearchResult",
    "Spec",
    "bisect",
    "isolate",
    "load_spec",
    "read_results",
    "run",
    "sentences",
]

_Place = str | os.PathLike[str]
_M = TypeVar("_M", bound=Matrix)


def _path(given: _Place) -> Path:
    return Path(os.path.expanduser(given))


def _reported(out: _Place, matrix: _M) -> _M:
    write_reports(_path(out), matrix)
    return matrix


def run(
    spec: Spec,
    out: _Place,
    *,
    shard: tuple[int, int] = (1, 1),
    refresh: bool = False,
    offline: bool = False,
    listener: Listener | None = None,
) -> Matrix:
    """Runs the spec's matrix."""
    return _reported(out, _run.run(spec, _path(out), shard=shard, refresh=refresh, offline=offline, listener=listener))


def bisect(
    spec: Spec,
    out: _Place,
    *,
    package: str,
    good: str,
    bad: str,
    every: bool = False,
    crash: bool = False,
    adapter: str | None = None,
    repo: str | None = None,
    listener: Listener | None = None,
) -> SearchResult:
    """Finds the release of a package, or with `repo` the commit, at which the answers change."""
    found = _bisect.bisect(
        spec,
        _path(out),
        package=package,
        good=good,
        bad=bad,
        every=every,
        crash=crash,
        adapter=adapter,
        repo=repo,
        listener=listener,
    )
    return _reported(out, found)


def isolate(
    spec: Spec, out: _Place, *, good: _Place, bad: _Place, narrow: bool = True, listener: Listener | None = None
) -> SearchResult:
    """Finds the fewest changes between two lists of packages that break agreement."""
    found = _isolate.isolate(spec, _path(out), good=_path(good), bad=_path(bad), narrow=narrow, listener=listener)
    return _reported(out, found)


def read_results(folder: _Place) -> Matrix:
    """A result folder, or its matrix.json. That of a search gives a SearchResult."""
    return Results.read(_path(folder)).values
