"""What `bisect` and `isolate` add to matrix.json. The same promise holds: add keys, and never change or drop one."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import model_validator

from lora_parity.results.json_object import JsonObject
from lora_parity.results.mappings import Figures, shaped
from lora_parity.results.model import Boundary, Matrix

#: A boundary's `check` in a search for a crash.
CRASH = "crash"


@dataclass(frozen=True)
class Blame(JsonObject):
    """Whether a boundary is its package's doing, or that of the packages that moved with it."""

    cause: Literal["package", "others", "together", "unknown"]
    #: The other packages that are to blame, or that may be.
    packages: list[str]
    reason: str


@dataclass(frozen=True)
class SearchBoundary(Boundary):
    """A boundary that a search has found, with both of its sides repeated."""

    #: The size of the change.
    figures: Annotated[dict[str, Any], shaped(Figures)]
    #: Each release between the two sides, with why it was stepped around.
    hidden_by: dict[str, str]
    blame: Blame
    #: Shows it again.
    command: str
    #: The newer side's subject line, where that is a commit.
    commit: str | None


@dataclass(frozen=True)
class Probe(JsonObject):
    name: str
    #: Against the good end.
    verdict: Literal["same", "differs", "unusable"]
    reason: str
    measured: int
    cells: list[str]
    #: In a bisection, how many releases or commits lie before it, from the oldest on.
    position: int | None = None


@dataclass(frozen=True)
class Change(JsonObject):
    package: str
    #: None where that end doesn't have the package.
    good: str | None
    bad: str | None
    verdict: Literal["culprit", "cleared", "not exercised", "not told apart", "assumed"]


@dataclass(frozen=True)
class CulpritGroup(JsonObject):
    """Changes that are enough to break agreement."""

    culprits: list[str]
    #: The listed packages that they only resolve with.
    moved_with: list[str]
    #: False if the rest would not run without one of the culprits, which then may be innocent.
    each_needed: bool
    reason: str


@dataclass(frozen=True)
class Search(JsonObject):
    job: Literal["bisect", "isolate"]
    #: Releases, commits or files.
    good: str
    bad: str
    #: What probes were compared on.
    checks: list[str]
    adapters: list[str | None]
    tried: list[Probe]
    #: Requirements that bring the good end's answers back, and packages to uninstall for that.
    pin: list[str]
    remove: list[str]
    #: Limits of this search, and input that was not taken as written.
    notes: list[str]
    package: str | None = None
    #: Releases or commits from end to end.
    candidates: int | None = None
    causes: list[CulpritGroup] = field(default_factory=list)
    #: The listed packages that differ, and those in neither list.
    changes: list[Change] = field(default_factory=list)

    @model_validator(mode="after")
    def _check_links(self) -> Search:
        changed = {change.package for change in self.changes}
        if not self.checks or not all(cause.culprits and changed.issuperset(cause.culprits) for cause in self.causes):
            raise ValueError("its checks or culprits are missing")
        return self


@dataclass(frozen=True)
class SearchResult(Matrix):
    """Each probe's cells are among `cells`."""

    DERIVED_KEYS = ("format", "probes", "culprits")

    boundaries: list[SearchBoundary]  # type: ignore[assignment]
    search: Search

    def to_json(self) -> dict[str, Any]:
        search = self.search
        document = super().to_json() | {"probes": [probe.name for probe in search.tried]}
        if search.job == "isolate":
            culprits = (change for change in search.changes if change.verdict == "culprit")
            document["culprits"] = [{"package": c.package, "from": c.good, "to": c.bad} for c in culprits]
        return document
