"""The content of matrix.json. Scripts outside the project read it: add keys, and never change or drop one."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field
from typing import Any, Literal

FORMAT = 1

CheckStatus = Literal["agree", "differs", "inconclusive", "unsupported", "not_run"]
#: In order of precedence.
CELL_STATUSES = (
    "unresolvable",
    "skipped",
    "build_failed",
    "not_run",
    "differs",
    "crashed",
    "timeout",
    "unsupported",
    "inconclusive",
    "agree",
)


@dataclass(frozen=True)
class Finding:
    """The outcome of one check."""

    status: CheckStatus
    reason: str = ""
    figures: dict[str, Any] = field(default_factory=dict)

    def to_json(self) -> dict[str, Any]:
        return {"status": self.status, **({"reason": self.reason} if self.reason else {}), **self.figures}


@dataclass(frozen=True)
class Cell:
    id: str
    label: str
    engine: str
    adapter: str | None
    reference: bool
    axes: dict[str, Any]
    lock: str | None
    hardware: dict[str, Any]
    shims: list[str]
    date: str | None
    packages: dict[str, str]
    settings: dict[str, Any]
    status: str
    failed_checks: list[str]
    not_measured: list[str]
    reason: str
    checks: dict[str, Finding]
    loaded: dict[str, Any] = field(default_factory=dict)
    #: Paths inside the result folder.
    evidence: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Boundary:
    axis: str
    package: str | None
    #: `from` and `to` in JSON.
    before: Any
    after: Any
    exact: bool
    change: Literal["breaks", "fixes", "changes"]
    check: str
    adapter: str | None
    also_moved: list[str]
    #: The ids of the cells on its two sides.
    cells: list[str]
    #: How the two differ from each other.
    reason: str
    #: The checks on which they agree with each other.
    agreeing: list[str]


@dataclass(frozen=True)
class Pair:
    """A fault that needs values on two axes together: a step along either one ends it."""

    values: dict[str, Any]
    #: For each of the two axes, the neighbouring value at which the check agrees.
    mended_by: dict[str, Any]
    check: str
    adapter: str | None
    cell: str


@dataclass(frozen=True)
class Matrix:
    tool: str
    subject: dict[str, Any]
    reference: dict[str, Any]
    tolerances: dict[str, Any]
    cells: list[Cell]
    boundaries: list[Boundary]
    pairs: list[Pair]
    runs: dict[str, int]

    def to_json(self) -> dict[str, Any]:
        renamed = {"before": "from", "after": "to"}
        return {
            "format": FORMAT,
            **vars(self),
            "cells": [
                {**vars(cell), "checks": {name: finding.to_json() for name, finding in cell.checks.items()}}
                for cell in self.cells
            ],
            "boundaries": [
                {renamed.get(key, key): value for key, value in dataclasses.asdict(b).items()} for b in self.boundaries
            ],
            "pairs": [dataclasses.asdict(pair) for pair in self.pairs],
        }
