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
class Diagnosis:
    """A finding's cause."""

    #: One of a fixed set of names, for scripts. docs/causes.md lists them.
    kind: str
    #: The cause with its evidence, and what to try. Neither is a whole sentence.
    text: str
    advice: str = ""


@dataclass(frozen=True)
class Finding:
    """The outcome of one check."""

    status: CheckStatus
    reason: str = ""
    figures: dict[str, Any] = field(default_factory=dict)
    cause: Diagnosis | None = None

    def to_json(self) -> dict[str, Any]:
        told = {"reason": self.reason, "cause": self.cause and dataclasses.asdict(self.cause)}
        return {"status": self.status, **{key: value for key, value in told.items() if value}, **self.figures}


@dataclass(frozen=True)
class Risk:
    """A fault that the spec's own cases don't show, or that the reference may share."""

    #: None for one in the adapter's files.
    case: str | None
    check: str
    reason: str
    cause: Diagnosis | None = None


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
    #: That of the finding which gave the status.
    cause: Diagnosis | None = None
    risks: list[Risk] = field(default_factory=list)
    #: False if a verdict rests on default tolerances, because none could be measured.
    calibrated: bool = True

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {
            "checks": {name: finding.to_json() for name, finding in self.checks.items()},
            "cause": self.cause and dataclasses.asdict(self.cause),
            "risks": [dataclasses.asdict(risk) for risk in self.risks],
        }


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
    cause: Diagnosis | None = field(default=None, kw_only=True)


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
            "cells": [cell.to_json() for cell in self.cells],
            "boundaries": [
                {renamed.get(key, key): value for key, value in dataclasses.asdict(b).items()} for b in self.boundaries
            ],
            "pairs": [dataclasses.asdict(pair) for pair in self.pairs],
        }
