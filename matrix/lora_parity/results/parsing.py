"""Turns the content of a matrix.json back into values. What passes can be reported on, whoever wrote it."""

from __future__ import annotations

import dataclasses
import functools
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, StringConstraints, TypeAdapter, ValidationError

from lora_parity.ladder import LADDER
from lora_parity.results.searches import Located, SearchResult
from lora_parity.results.values import CELL_STATUSES, Cell, Matrix

#: It is used as a file's name.
Id = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9_.-]{1,100}$")]
Two = Annotated[list[float], Field(min_length=2, max_length=2)]


class _Shape(BaseModel):
    """The parts of the open-ended mappings that reports rely on. Other keys pass."""

    model_config = ConfigDict(strict=True)


class _Source(_Shape):
    name: str
    digest: str
    revision: str | None = None
    synthetic: str = ""
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0


class _Digest(_Shape):
    digest: str


class _Counted(_Digest):
    count: int


class _Subject(_Shape):
    model: _Source
    tokenizer: _Source
    cases: _Counted
    task: _Counted | None
    settings: _Digest
    adapters: dict[str, str]
    checks: list[str]


class _Reference(_Shape):
    label: str
    engine: str
    axes: dict[str, Any]


class _Gpu(_Shape):
    name: str


class _Hardware(_Shape):
    cpu: str
    gpus: list[_Gpu] = []


class _Generation(_Shape):
    num_beams: int = 1


class _Settings(_Shape):
    dtype: str
    device: str
    runtime: str
    python: str | None
    generation: _Generation
    options: dict[str, Any]
    env: dict[str, str]
    settings: dict[str, Any] = {}


class _Setup(_Shape):
    variables: dict[str, str] = {}
    head_sizes: list[int] = []


class _Tolerance(_Shape):
    max_abs: float
    mean_abs: float = 0
    source: str


class _Figures(_Shape):
    mean_abs: float = 0
    max_abs: float = 0
    tolerance: _Tolerance = _Tolerance(max_abs=0, source="")
    cases: int = 0
    differing: list[str] = []
    own_output: dict[str, str] = {}
    stress_case: str = ""
    slope: float = 0
    slope_interval: Two = [0, 0]


class _Cell(_Shape):
    id: Id
    status: Literal[CELL_STATUSES]  # type: ignore[valid-type]
    hardware: _Hardware
    settings: _Settings
    checks: dict[str, _Figures]
    sources: dict[str, _Source] = {}
    setup: _Setup = _Setup()
    also: list[_Cell] = []


class _Boundary(_Shape):
    cells: Annotated[list[str], Field(min_length=2, max_length=2)]
    figures: _Figures = _Figures()


class _Document(_Shape):
    subject: _Subject
    reference: _Reference
    boundaries: list[_Boundary]
    cells: list[Any]


@functools.cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind)


def parse_matrix(document: dict[str, Any]) -> Matrix:
    """Raises ValueError, which names the key that is wrong."""
    place = ""
    try:
        _Document.model_validate(document)
        cells = []
        for at, cell in enumerate(document["cells"]):
            place = f"cells.{at}."
            _Cell.model_validate(cell)
            cells.append(_adapter(Cell).validate_python(_nested(cell)))
        place = ""
        steps = [{"before": b.get("from"), "after": b.get("to"), **b} for b in document["boundaries"]]
        kind = SearchResult if "search" in document else Matrix
        matrix: Matrix = _adapter(kind).validate_python(document | {"cells": [], "boundaries": steps})
        if kind is SearchResult:
            place = "boundaries."
            matrix = dataclasses.replace(matrix, boundaries=_adapter(list[Located]).validate_python(steps))
    except ValidationError as error:
        first = error.errors()[0]
        raise ValueError(f"{place}{'.'.join(map(str, first['loc']))}: {first['msg'].lower()}") from None
    matrix = dataclasses.replace(matrix, cells=cells)
    _check_links(matrix)
    return matrix


def _nested(cell: dict[str, Any]) -> dict[str, Any]:
    """In JSON, a finding's figures stand beside its other keys."""
    checks = {}
    for name, flat in cell["checks"].items():
        figures = dict(flat)
        checks[name] = {key: figures.pop(key) for key in ("status", "reason", "cause") if key in figures}
        checks[name]["figures"] = figures
    return cell | {"checks": checks, "also": [_nested(other) for other in cell.get("also", ())]}


def _check_links(matrix: Matrix) -> None:
    ids, checks = {cell.id for cell in matrix.cells}, matrix.subject["checks"]
    if not checks or checks != [name for name in LADDER if name in checks]:
        raise ValueError("subject.checks: these are not checks in ladder order")
    if len(ids) < len(matrix.cells):
        raise ValueError("cells: two have the same id")
    for cell in matrix.measurements:
        differing = [name for name, finding in cell.checks.items() if finding.status == "differs"]
        if cell.checks.keys() != set(checks):
            raise ValueError(f"the cell {cell.id} has other checks than the subject")
        if set(cell.failed_checks) != set(differing) or (cell.status == "differs" and not differing):
            raise ValueError(f"the status or failed_checks of the cell {cell.id} don't fit its checks")
        if cell.profile and not (cell.profile.check in checks and 0 < len(cell.profile.mean) == len(cell.profile.max)):
            raise ValueError(f"the profile of the cell {cell.id} is not whole")
    named = [name for boundary in matrix.boundaries for name in boundary.cells]
    named += [name for group in matrix.groups for name in group.cells or [""]]
    named += [news.cell for news in matrix.since.news] if matrix.since else []
    if missing := [name for name in named if name not in ids]:
        raise ValueError(f"it refers to the cell `{missing[0]}`, which it doesn't hold")
    if isinstance(matrix, SearchResult):
        search = matrix.search
        changed = {change.package for change in search.changes}
        if not search.checks or not all(
            cause.culprits and changed.issuperset(cause.culprits) for cause in search.causes
        ):
            raise ValueError("search: its checks or culprits are missing")
