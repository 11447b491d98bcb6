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
#: The statuses that say something against a combination of packages, and not only against the machine or the cases.
FAILURES = ("unresolvable", "build_failed", "differs", "crashed", "timeout", "unsupported")
#: Starts the name of an axis of releases.
PACKAGES = "packages."


@dataclass(frozen=True)
class Diagnosis:
    """A finding's cause."""

    #: One of a fixed set of names, for scripts. docs/checks.md lists them.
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
        told = {"reason": self.reason, "cause": self.cause and vars(self.cause)}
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
class Profile:
    """Δ by position, over all cases."""

    check: str
    #: Positions to each entry, from position 1 on.
    step: int
    mean: list[float]
    max: list[float]


@dataclass(frozen=True)
class Output:
    """What both sides made of one case, cut to a length that can be read."""

    check: str
    case: str
    reference: str
    cell: str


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
    #: Where its model, tokenizer and adapter came from.
    sources: dict[str, dict[str, Any]] = field(default_factory=dict)
    #: What the tool arranged for its engine, beside the shims.
    setup: dict[str, Any] = field(default_factory=dict)
    #: For each package that it pins, the release before that one.
    follows: dict[str, str] = field(default_factory=dict)
    profile: Profile | None = None
    outputs: list[Output] = field(default_factory=list)
    #: Its other measurements, from merged results: on other hardware, or with another verdict.
    also: list[Cell] = field(default_factory=list)

    def status_at(self, check: str) -> str:
        """The check's status; or the cell's, where that says why it was not run."""
        status = self.checks[check].status
        return (
            self.status if status == "not_run" and self.status not in ("agree", "differs", "inconclusive") else status
        )

    @property
    def conflicts(self) -> list[Cell]:
        """The other measurements that contradict this one."""
        return [other for other in self.also if self._contradicts(other)]

    def _contradicts(self, other: Cell) -> bool:
        statuses = {self.status, other.status}
        verdicts: list[set[str]] = [{f.status, other.checks.get(name, f).status} for name, f in self.checks.items()]
        broken = statuses & set(FAILURES) - {"differs"} and not statuses & {"skipped", "not_run"}
        return {"agree", "differs"} in verdicts or bool(broken and len(statuses) > 1)

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {
            "checks": {name: finding.to_json() for name, finding in self.checks.items()},
            "cause": self.cause and vars(self.cause),
            "risks": [dataclasses.asdict(risk) for risk in self.risks],
            "profile": self.profile and vars(self.profile),
            "outputs": [vars(output) for output in self.outputs],
            "also": [other.to_json() for other in self.also],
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
class Group:
    """Cells of one adapter that don't agree with the reference, but do with the first of them."""

    cells: list[str]
    #: For the first cell of each earlier group: the verdict between the two, and the lowest check that gives it.
    against: dict[str, tuple[str, str | None]]


@dataclass(frozen=True)
class News:
    """How a cell stands to earlier results. `new` is a failure with nothing to hold it against."""

    change: Literal["broke", "fixed", "new"]
    cell: str
    #: The label and status of the same cell then; or, if it is new, of the nearest older release.
    label: str | None
    status: str | None


@dataclass(frozen=True)
class Since:
    #: Of the earlier results.
    date: str | None
    #: What they were not made with, if they can't be compared.
    other: list[str]
    news: list[News]


@dataclass(frozen=True)
class Apart:
    """Results that could not be merged with these."""

    #: Inside the result folder.
    folder: str
    #: What they don't share with these.
    other: list[str]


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
    groups: list[Group] = field(default_factory=list, kw_only=True)
    since: Since | None = field(default=None, kw_only=True)
    apart: list[Apart] = field(default_factory=list, kw_only=True)
    redacted: bool = field(default=False, kw_only=True)

    @property
    def measurements(self) -> list[Cell]:
        """Every cell, each followed by its other measurements."""
        return [found for cell in self.cells for found in (cell, *cell.also)]

    @property
    def fails(self) -> bool:
        """Whether some cell doesn't agree; or against earlier results, whether one has begun to fail."""
        if self.since:
            return any(news.change != "fixed" for news in self.since.news)
        return any(cell.status != "agree" or cell.conflicts for cell in self.cells)

    @property
    def date(self) -> str | None:
        return max((cell.date for cell in self.measurements if cell.date), default=None)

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
            "groups": [{"cells": g.cells, "against": {k: list(v) for k, v in g.against.items()}} for g in self.groups],
            "since": self.since and dataclasses.asdict(self.since),
            "apart": [vars(apart) for apart in self.apart],
        }
