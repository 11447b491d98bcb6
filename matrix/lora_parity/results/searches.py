"""What `bisect` and `isolate` add to matrix.json. Scripts rely on it, so add keys, and never change or drop one."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import model_validator

from lora_parity.results.model import Boundary, Matrix
from lora_parity.results.shapes import Figures
from lora_parity.results.stored import StoredObject, stored_as

#: A boundary has this as its `check` in a search for a crash.
CRASH = "crash"


@dataclass(frozen=True)
class Blame(StoredObject):
    """Whether a boundary is its package's doing, or that of the packages that moved with it."""

    cause: Literal["package", "others", "together", "unknown"]
    #: The other packages that are to blame, or that may be.
    packages: list[str]
    reason: str


@dataclass(frozen=True)
class SearchBoundary(Boundary):
    """A boundary that a search has found, and has confirmed by measuring both of its sides again."""

    #: The size of the change.
    figures: Annotated[dict[str, Any], stored_as(Figures)]
    #: Each release between the two sides, with why the search stepped around it.
    hidden_by: dict[str, str]
    blame: Blame
    #: The command that shows the boundary again.
    command: str
    #: The newer side's subject line, where that is a commit.
    commit: str | None


@dataclass(frozen=True)
class Probe(StoredObject):
    """One release, commit or set of packages that a search tried."""

    name: str
    #: How it compares with the good end.
    verdict: Literal["same", "differs", "unusable"]
    reason: str
    measured: int
    cells: list[str]
    #: In a bisection, how many releases or commits lie before it, from the oldest on.
    position: int | None = None


@dataclass(frozen=True)
class Change(StoredObject):
    """A package's version at the good and the bad end, and whether that change is to blame."""

    package: str
    #: None where that end doesn't have the package.
    good: str | None
    bad: str | None
    verdict: Literal["culprit", "cleared", "not exercised", "not told apart", "assumed"]


@dataclass(frozen=True)
class CulpritGroup(StoredObject):
    """Changes that together are enough to break agreement."""

    culprits: list[str]
    #: The listed packages that must change too for the culprits to resolve.
    moved_with: list[str]
    #: False if the rest would not run without one of the culprits, which then may be innocent.
    each_needed: bool
    reason: str


@dataclass(frozen=True)
class Search(StoredObject):
    """What a search was asked, what it tried, and what it concluded."""

    #: `bisect` or `isolate`.
    job: Literal["bisect", "isolate"]
    #: The end that works: a release, a commit or a file.
    good: str
    #: The other end.
    bad: str
    #: The checks that probes were compared on.
    checks: list[str]
    #: The adapters that they were compared with.
    adapters: list[str | None]
    #: Each probe, with its verdict against the good end.
    tried: list[Probe]
    #: The requirements that bring the good end's answers back.
    pin: list[str]
    #: The packages to uninstall for that.
    remove: list[str]
    #: Limits of this search, and input that was not taken as written.
    notes: list[str]
    #: The package whose releases a bisection searched.
    package: str | None = None
    #: How many releases or commits there are from end to end.
    candidates: int | None = None
    #: For `isolate`, each group of changes that is enough to break agreement.
    causes: list[CulpritGroup] = field(default_factory=list)
    #: For `isolate`, each package that differs between the ends, with its verdict.
    changes: list[Change] = field(default_factory=list)

    @model_validator(mode="after")
    def _check_links(self) -> Search:
        """Refuses a search that has no checks, or a cause whose culprits are not among its changes."""
        changed = {change.package for change in self.changes}
        culprits_are_listed = all(cause.culprits and changed.issuperset(cause.culprits) for cause in self.causes)
        if not self.checks or not culprits_are_listed:
            raise ValueError("its checks or culprits are missing")
        return self


@dataclass(frozen=True)
class SearchResult(Matrix):
    """The matrix.json of a search. Each probe's cells are among `cells`."""

    DERIVED_KEYS = ("format", "probes", "culprits")

    boundaries: list[SearchBoundary]  # type: ignore[assignment]
    search: Search

    def to_json(self) -> dict[str, Any]:
        document = super().to_json()
        document["probes"] = [probe.name for probe in self.search.tried]
        if self.search.job == "isolate":
            document["culprits"] = [
                {"package": change.package, "from": change.good, "to": change.bad}
                for change in self.search.changes
                if change.verdict == "culprit"
            ]
        return document
