"""The model of matrix.json, by which pydantic reads and writes it.

Scripts rely on that file, so add keys, and never change or drop one. The classes are plain dataclasses: they are
checked when they are read from JSON, and not when code makes them.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, Literal

from pydantic import (
    Field,
    model_validator,
)
from typing_extensions import Self

from lora_parity.results import shapes
from lora_parity.results.cells import FAILURES, Cell
from lora_parity.results.findings import Coded, Diagnosis
from lora_parity.results.stored import StoredObject, stored_as

FORMAT = 1

#: The name of an axis of releases starts with this.
PACKAGES = "packages."
MOST_MISSING_SHARDS = 100


@dataclass(frozen=True)
class Boundary(Coded):
    """A step along one axis at which a check breaks, is fixed, or goes wrong in another way."""

    #: The axis that the step is on, such as `packages.vllm`.
    axis: str
    #: The package, if the axis is one of releases.
    package: str | None
    #: The older release, or the earlier value.
    before: Any = field(metadata={"alias": "from"})
    #: The newer release, or the later value.
    after: Any = field(metadata={"alias": "to"})
    #: Whether no release lies between the two.
    exact: bool
    #: `breaks` or `fixes`; or `changes`, where both sides differ from the reference.
    change: Literal["breaks", "fixes", "changes"]
    #: The lowest check in which the two sides differ from each other.
    check: str
    #: The adapter with which they do.
    adapter: str | None
    #: The other packages that differ between the two locks.
    also_moved: list[str]
    #: The ids of the cells on its two sides.
    cells: Annotated[list[str], Field(min_length=2, max_length=2)]
    #: How the two cells differ from each other.
    reason: str
    #: The checks on which they agree with each other.
    agreeing: list[str]
    #: Why the wrong side differs from the other.
    cause: Diagnosis | None = field(default=None, kw_only=True)


@dataclass(frozen=True)
class Pair(StoredObject):
    """A fault that needs values on two axes together: a step along either one ends it."""

    #: The value on each of the two axes.
    values: dict[str, Any]
    #: For each of the two axes, the neighbouring value at which the check agrees.
    mended_by: dict[str, Any]
    #: The check that fails.
    check: str
    #: The adapter with which it fails.
    adapter: str | None
    #: The id of the failing cell.
    cell: str


@dataclass(frozen=True)
class Group(StoredObject):
    """Cells of one adapter that don't agree with the reference, but do with the first of them."""

    cells: list[str]
    #: For the first cell of each earlier group: the verdict between the two, and the lowest check that gives it.
    against: dict[str, tuple[str, str | None]]


@dataclass(frozen=True)
class StatusChange(StoredObject):
    """How a cell has changed since earlier results. `new` is a failure that has no earlier cell to compare with."""

    change: Literal["broke", "fixed", "new"]
    cell: str
    #: The earlier label and status of the same cell; or, if it was not there, of the nearest older release.
    label: str | None
    status: str | None


@dataclass(frozen=True)
class Since(StoredObject):
    """What has changed since the earlier results that `--against` names."""

    #: The date of the earlier results.
    date: str | None
    #: If they can't be compared with these, the parts of the subject in which they differ.
    other: list[str]
    news: list[StatusChange]
    #: For each cell, the checks that were judged then and are not now.
    no_longer_measured: dict[str, list[str]] = field(default_factory=dict)


@dataclass(frozen=True)
class Apart(StoredObject):
    """Results that could not be merged with these, and are kept in a folder of their own."""

    #: A path inside the result folder.
    folder: str
    #: The parts of the subject in which they differ from these.
    other: list[str]


@dataclass(frozen=True)
class Shard(StoredObject):
    """One of the `count` parts that a matrix was run in. The first has the number 1."""

    #: The digest of the whole matrix's runs.
    matrix: str
    number: int
    count: Annotated[int, Field(le=10**9)]


@dataclass(frozen=True)
class Matrix(StoredObject):
    """The whole of a matrix.json."""

    #: The keys that are written for scripts, and are not read, since they follow from the others.
    DERIVED_KEYS: ClassVar[tuple[str, ...]] = ("format", "remedy")

    #: The version of lora-parity that wrote it.
    tool: str
    #: What was measured: the digests of the model, tokenizer, cases, task, settings and adapters, and the checks. For a
    #: small random model it also has the real one's `architecture`, each size that was `shrunk`, and whether it was
    #: `unquantised`.
    subject: Annotated[dict[str, Any], stored_as(shapes.SubjectKeys)]
    #: The reference's axes, lock, packages and settings, and the digest of the tokens that all runs scored.
    reference: Annotated[dict[str, Any], stored_as(shapes.ReferenceKeys)]
    #: For each dtype, the default tolerances or the spec's own, and the `noise` that was measured for each adapter.
    tolerances: dict[str, Any]
    #: One cell for each run and adapter. Those of the reference come first.
    cells: list[Cell]
    #: The steps along an axis at which the answers change.
    boundaries: list[Boundary]
    #: The faults that need values on two axes together.
    pairs: list[Pair]
    #: How many runs were `executed`, and how many `cached`.
    runs: dict[str, int]
    #: The `cells` that miss the reference in the same way, with each group's verdict `against` the earlier ones.
    groups: list[Group] = field(default_factory=list, kw_only=True)
    #: What broke and what was fixed since the results that `--against` named.
    since: Since | None = field(default=None, kw_only=True)
    #: The folders of the results that could not be merged with these.
    apart: list[Apart] = field(default_factory=list, kw_only=True)
    #: Whether `--redact` has taken prompts and answers out.
    redacted: bool = field(default=False, kw_only=True)
    #: The parts that these results hold, of matrices that were run in parts.
    shards: list[Shard] = field(default_factory=list, kw_only=True)

    @property
    def measurements(self) -> list[Cell]:
        """Returns every cell, each followed by its other measurements."""
        measurements = []
        for cell in self.cells:
            measurements.append(cell)
            measurements.extend(cell.also)
        return measurements

    @property
    def fails(self) -> bool:
        """Returns whether some cell doesn't agree; or, against earlier results, whether one has begun to fail."""
        if self.since:
            return any(news.change != "fixed" for news in self.since.news)
        return any(cell.status != "agree" or cell.conflicts for cell in self.cells)

    @property
    def missing_shards(self) -> list[tuple[int, int]]:
        """Returns the first few shards that these results lack, each as its number and the count of shards."""
        present: dict[tuple[str, int], set[int]] = {}
        for shard in self.shards:
            present.setdefault((shard.matrix, shard.count), set()).add(shard.number)
        missing = []
        for (_, count), numbers in present.items():
            for number in range(1, count + 1):
                if number not in numbers:
                    missing.append((number, count))
                if len(missing) == MOST_MISSING_SHARDS:
                    return missing
        return missing

    @property
    def compares_nothing(self) -> bool:
        """Returns whether no cell but the reference's has a verdict or a failure."""
        return not any(cell.judged or cell.status in FAILURES for cell in self.cells if not cell.reference)

    @property
    def incomplete(self) -> bool:
        """Returns whether it lacks something without which it can't vouch for the matrix, even if no cell fails."""
        if self.missing_shards or self.compares_nothing:
            return True
        return bool(self.since and (self.since.other or self.since.no_longer_measured))

    @property
    def remedy(self) -> shapes.RemedyKeys | None:
        """Returns the remedy of the first cell that is not the reference's, which `check` gives the user's command."""
        return next((cell.remedy for cell in self.cells if not cell.reference), None)

    @property
    def date(self) -> str | None:
        """Returns the date of the newest measurement."""
        return max((cell.date for cell in self.measurements if cell.date), default=None)

    @classmethod
    def from_json(cls, document: Any) -> Self:
        return super().from_json({key: value for key, value in document.items() if key not in cls.DERIVED_KEYS})

    def to_json(self) -> dict[str, Any]:
        document = {"format": FORMAT, **super().to_json()}
        if self.remedy:
            document["remedy"] = self.remedy
        return document

    @model_validator(mode="after")
    def _check_links(self) -> Self:
        """Refuses a matrix whose parts don't fit each other, so that any that is read can be reported on."""
        cell_ids = {cell.id for cell in self.cells}
        checks = set(self.subject["checks"])
        if len(cell_ids) < len(self.cells) or len(checks) < len(self.subject["checks"]):
            raise ValueError("two cells have the same id, or a check is named twice")
        for cell in self.measurements:
            _check_cell(cell, checks)
        for cell_id in self._linked_cell_ids():
            if cell_id not in cell_ids:
                raise ValueError(f"it refers to the cell `{cell_id}`, which it doesn't hold")
        return self

    def _linked_cell_ids(self) -> list[str]:
        """Returns the ids of the cells that other parts of the matrix refer to."""
        cell_ids = []
        for boundary in self.boundaries:
            cell_ids.extend(boundary.cells)
        for group in self.groups:
            # Reports need a group's first cell, so an empty group gets an id that no cell has.
            cell_ids.extend(group.cells or [""])
        if self.since:
            cell_ids.extend(news.cell for news in self.since.news)
            cell_ids.extend(self.since.no_longer_measured)
        return cell_ids


def _check_cell(cell: Cell, checks: set[str]) -> None:
    """Raises ValueError unless the cell has just these checks, and its status and its profile fit them."""
    if cell.checks.keys() != checks:
        raise ValueError(f"the cell {cell.id} has other checks than the subject")
    differing = {check for check, finding in cell.checks.items() if finding.status == "differs"}
    if set(cell.failed_checks) != differing or (cell.status == "differs" and not differing):
        raise ValueError(f"the status or failed_checks of the cell {cell.id} don't fit its checks")
    profile = cell.profile
    if profile and not (profile.check in checks and 0 < len(profile.mean) == len(profile.max)):
        raise ValueError(f"the profile of the cell {cell.id} is not whole")
