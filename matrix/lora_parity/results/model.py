"""The model of matrix.json, by which pydantic reads and writes it.

Scripts rely on that file, so add keys, and never change or drop one. The classes are plain dataclasses: they are
checked when they are read from JSON, and not when code makes them.
"""

from __future__ import annotations

import dataclasses
import functools
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, Literal

from pydantic import (
    Field,
    GetPydanticSchema,
    SerializerFunctionWrapHandler,
    StringConstraints,
    TypeAdapter,
    model_serializer,
    model_validator,
)
from typing_extensions import Self

from lora_parity.core.checks import check_type
from lora_parity.results import mappings

FORMAT = 1

CheckStatus = Literal["agree", "differs", "inconclusive", "unsupported", "not_run"]
#: The statuses of a check that could not be judged.
NO_VERDICT = ("not_run", "unsupported")
#: The statuses of a cell, in order of precedence.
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
#: The statuses of a cell that was not tried.
NOT_TRIED = ("skipped", "not_run")
#: The name of an axis of releases starts with this.
PACKAGES = "packages."
#: An adapter that moves logprobs by less than this on average does nothing.
NO_EFFECT = 0.0001
MOST_MISSING_SHARDS = 100


def stored_as(narrower_type: Any) -> GetPydanticSchema:
    """Returns an annotation that has pydantic read and write an attribute as a narrower type than mypy knows it by."""
    return GetPydanticSchema(lambda _, schema_of: schema_of(narrower_type))


@dataclass(frozen=True, kw_only=True)
class StoredObject:
    """An object in matrix.json.

    Keys that have no attribute are kept in a field. pydantic's `extra="allow"` won't do for that: it keeps them outside
    a dataclass's fields, where `dataclasses.replace` loses them.
    """

    #: The field that holds the keys which have no attribute.
    OTHER_KEYS: ClassVar[str] = "extra"
    #: The keys that are written after the rest, and only if they are not empty.
    OPTIONAL_KEYS: ClassVar[tuple[str, ...]] = ()

    #: The keys that a later release wrote, which are written again as they were.
    extra: dict[str, Any] = field(default_factory=dict, hash=False, repr=False)

    @classmethod
    def from_json(cls, document: Any) -> Self:
        """Returns the object that parsed JSON stands for, or raises pydantic's ValidationError."""
        stored: Self = cls._type_adapter().validate_python(document)
        return stored

    def to_json(self) -> dict[str, Any]:
        """Returns the object as matrix.json holds it, ready for `json.dumps`."""
        document: dict[str, Any] = self._type_adapter().dump_python(self, mode="json", by_alias=True, warnings=False)
        return document

    @classmethod
    @functools.cache
    def _type_adapter(cls) -> TypeAdapter[Any]:
        return TypeAdapter(cls)

    @classmethod
    @functools.cache
    def _declared_keys(cls) -> set[str]:
        keys = {declared.metadata.get("alias", declared.name) for declared in dataclasses.fields(cls)}
        return keys - {"extra", cls.OTHER_KEYS}

    @model_validator(mode="before")
    @classmethod
    def _gather_other_keys(cls, document: Any) -> Any:
        if not isinstance(document, dict):
            return document
        declared_keys = cls._declared_keys()
        if declared_keys.issuperset(document):
            return document
        declared = {key: value for key, value in document.items() if key in declared_keys}
        others = {key: value for key, value in document.items() if key not in declared_keys}
        return declared | {cls.OTHER_KEYS: others}

    @model_serializer(mode="wrap")
    def _spread_other_keys(self, write_fields: SerializerFunctionWrapHandler) -> Any:
        document = write_fields(self)
        others = document.pop(self.OTHER_KEYS)
        document.pop("extra", None)
        for key in self.OPTIONAL_KEYS:
            value = document.pop(key)
            if value:
                document[key] = value
        return document | others


@dataclass(frozen=True, kw_only=True)
class Coded(StoredObject):
    """An object whose text `results.wording` makes from a code and its fields. The first release stored neither."""

    OPTIONAL_KEYS: ClassVar[tuple[str, ...]] = ("code", "fields")

    code: str = ""
    fields: Annotated[dict[str, Any], stored_as(mappings.Fields)] = field(default_factory=dict, hash=False)

    @property
    def coding(self) -> dict[str, Any]:
        """Returns the keyword arguments that give another object the same code and fields."""
        return {"code": self.code, "fields": self.fields}


@dataclass(frozen=True)
class Diagnosis(Coded):
    """The cause of a finding."""

    #: One of a fixed set of names, for scripts. docs/checks.md lists them.
    kind: str
    #: The cause with its evidence, and what to try. Neither is a whole sentence.
    text: str
    advice: str = ""


@dataclass(frozen=True)
class Finding(Coded):
    """The outcome of one check. In JSON, its figures stand beside its other keys."""

    OTHER_KEYS = "figures"
    OPTIONAL_KEYS = ("reason", "code", "fields", "cause")

    status: CheckStatus
    reason: str = ""
    figures: Annotated[dict[str, Any], stored_as(mappings.Figures)] = field(default_factory=dict)
    cause: Diagnosis | None = None

    @property
    def adapter_is_idle(self) -> bool:
        """Returns whether the adapter's effect was measured, and is too small to count."""
        return bool(self.figures.get("effect", NO_EFFECT) < NO_EFFECT)


@dataclass(frozen=True)
class Risk(Coded):
    """A fault that the spec's own cases don't show, or that the reference may share."""

    #: None for a fault in the adapter's files.
    case: str | None
    check: str
    reason: str
    cause: Diagnosis | None = None


@dataclass(frozen=True)
class Profile(StoredObject):
    """How far the two sides' logprobs differ at each position, over all cases."""

    check: str
    #: How many positions each entry covers, from position 1 on.
    step: int
    mean: list[float]
    max: list[float]


@dataclass(frozen=True)
class Output(StoredObject):
    """What both sides made of one case, cut to a length that can be read."""

    check: str
    case: str
    reference: str
    cell: str


@dataclass(frozen=True)
class Cell(StoredObject):
    """One run with one adapter, and how it compares with the reference."""

    #: It is also used as a file's name.
    id: Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9_.-]{1,100}$")]
    label: str
    engine: str
    adapter: str | None
    reference: bool
    axes: dict[str, Any]
    lock: str | None
    hardware: Annotated[dict[str, Any], stored_as(mappings.HardwareKeys)]
    shims: list[str]
    date: str | None
    packages: dict[str, str]
    settings: Annotated[dict[str, Any], stored_as(mappings.SettingsKeys)]
    status: Annotated[str, stored_as(Literal[CELL_STATUSES])]
    failed_checks: list[str]
    not_measured: list[str]
    reason: str
    checks: dict[str, Finding]
    loaded: dict[str, Any] = field(default_factory=dict)
    #: Paths inside the result folder.
    evidence: dict[str, str] = field(default_factory=dict)
    #: The cause of the finding that gave the status.
    cause: Diagnosis | None = None
    risks: list[Risk] = field(default_factory=list)
    #: False if a verdict rests on default tolerances, because none could be measured.
    calibrated: bool = True
    #: Where its model, tokenizer and adapter came from.
    sources: dict[str, Annotated[dict[str, Any], stored_as(mappings.SourceKeys)]] = field(default_factory=dict)
    #: What the tool arranged for its engine, beside the shims.
    setup: Annotated[dict[str, Any], stored_as(mappings.SetupKeys)] = field(default_factory=dict)
    #: For each package that it pins, the release before that one.
    follows: dict[str, str] = field(default_factory=dict)
    profile: Profile | None = None
    outputs: list[Output] = field(default_factory=list)
    #: Its other measurements, from merged results: on other hardware, or with another verdict.
    also: list[Cell] = field(default_factory=list)

    @property
    def judged(self) -> list[str]:
        """Returns the names of the checks that gave a verdict."""
        return [check for check, finding in self.checks.items() if finding.status not in NO_VERDICT]

    @property
    def interpreted(self) -> bool:
        """Returns whether its engine's GPU kernels were run on the CPU, by Triton's interpreter."""
        return self.settings.get("kernels") == "triton"

    @property
    def adapter_untested(self) -> bool:
        """Returns whether it agrees only because the spec has no check that could show its adapter."""
        if self.adapter is None or self.status != "agree":
            return False
        for check, finding in self.checks.items():
            if finding.status not in NO_VERDICT and check_type(check).can_see_adapter:
                return False
        return True

    def status_at(self, check: str) -> str:
        """Returns the check's status, or the cell's if that says why the check was not run."""
        status = self.checks[check].status
        if status == "not_run" and self.status not in ("agree", "differs", "inconclusive"):
            return self.status
        return status

    @property
    def conflicts(self) -> list[Cell]:
        """Returns the cell's other measurements that contradict this one."""
        return [other for other in self.also if self._contradicts(other)]

    def _contradicts(self, other: Cell) -> bool:
        """Returns whether a check agrees in one and differs in the other, or the two don't fail to run alike."""
        for check, finding in self.checks.items():
            if check in other.checks and {finding.status, other.checks[check].status} == {"agree", "differs"}:
                return True
        if self.status == other.status or self.status in NOT_TRIED or other.status in NOT_TRIED:
            return False
        return any(status in FAILURES and status != "differs" for status in (self.status, other.status))


@dataclass(frozen=True)
class Boundary(Coded):
    """A step along one axis at which a check breaks, is fixed, or goes wrong in another way."""

    axis: str
    package: str | None
    before: Any = field(metadata={"alias": "from"})
    after: Any = field(metadata={"alias": "to"})
    exact: bool
    change: Literal["breaks", "fixes", "changes"]
    check: str
    adapter: str | None
    also_moved: list[str]
    #: The ids of the cells on its two sides.
    cells: Annotated[list[str], Field(min_length=2, max_length=2)]
    #: How the two cells differ from each other.
    reason: str
    #: The checks on which they agree with each other.
    agreeing: list[str]
    cause: Diagnosis | None = field(default=None, kw_only=True)


@dataclass(frozen=True)
class Pair(StoredObject):
    """A fault that needs values on two axes together: a step along either one ends it."""

    values: dict[str, Any]
    #: For each of the two axes, the neighbouring value at which the check agrees.
    mended_by: dict[str, Any]
    check: str
    adapter: str | None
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
    DERIVED_KEYS: ClassVar[tuple[str, ...]] = ("format",)

    tool: str
    subject: Annotated[dict[str, Any], stored_as(mappings.SubjectKeys)]
    reference: Annotated[dict[str, Any], stored_as(mappings.ReferenceKeys)]
    tolerances: dict[str, Any]
    cells: list[Cell]
    boundaries: list[Boundary]
    pairs: list[Pair]
    runs: dict[str, int]
    groups: list[Group] = field(default_factory=list, kw_only=True)
    since: Since | None = field(default=None, kw_only=True)
    apart: list[Apart] = field(default_factory=list, kw_only=True)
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
    def date(self) -> str | None:
        """Returns the date of the newest measurement."""
        return max((cell.date for cell in self.measurements if cell.date), default=None)

    @classmethod
    def from_json(cls, document: Any) -> Self:
        return super().from_json({key: value for key, value in document.items() if key not in cls.DERIVED_KEYS})

    def to_json(self) -> dict[str, Any]:
        return {"format": FORMAT, **super().to_json()}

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
