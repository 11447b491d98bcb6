"""The one model of matrix.json, which reads and writes it. Scripts rely on it: never change or drop a key."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, StringConstraints, model_validator
from typing_extensions import Self

from lora_parity.core.checks import check_type
from lora_parity.results import mappings
from lora_parity.results.json_object import JsonObject

FORMAT = 1

CheckStatus = Literal["agree", "differs", "inconclusive", "unsupported", "not_run"]
NO_VERDICT = ("not_run", "unsupported")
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


#: An adapter that moves logprobs by less than this on average does nothing.
NO_EFFECT = 0.0001


@dataclass(frozen=True, kw_only=True)
class Coded(JsonObject):
    """Its text is worded from these, as `results.wording` says. Results of the first release lack them."""

    code: str = ""
    fields: Annotated[dict[str, Any], mappings.shaped(mappings.Fields)] = field(default_factory=dict, hash=False)

    @property
    def coding(self) -> dict[str, Any]:
        """The keywords for another object that has the same reason."""
        return {"code": self.code, "fields": self.fields}


@dataclass(frozen=True)
class Diagnosis(Coded):
    """A finding's cause."""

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
    figures: Annotated[dict[str, Any], mappings.shaped(mappings.Figures)] = field(default_factory=dict)
    cause: Diagnosis | None = None

    @property
    def adapter_is_idle(self) -> bool:
        return bool(self.figures.get("effect", NO_EFFECT) < NO_EFFECT)


@dataclass(frozen=True)
class Risk(Coded):
    """A fault that the spec's own cases don't show, or that the reference may share."""

    #: None for one in the adapter's files.
    case: str | None
    check: str
    reason: str
    cause: Diagnosis | None = None


@dataclass(frozen=True)
class Profile(JsonObject):
    """Δ by position, over all cases."""

    check: str
    #: Positions to each entry, from position 1 on.
    step: int
    mean: list[float]
    max: list[float]


@dataclass(frozen=True)
class Output(JsonObject):
    """What both sides made of one case, cut to a length that can be read."""

    check: str
    case: str
    reference: str
    cell: str


@dataclass(frozen=True)
class Cell(JsonObject):
    #: It is also used as a file's name.
    id: Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9_.-]{1,100}$")]
    label: str
    engine: str
    adapter: str | None
    reference: bool
    axes: dict[str, Any]
    lock: str | None
    hardware: Annotated[dict[str, Any], mappings.shaped(mappings.HardwareKeys)]
    shims: list[str]
    date: str | None
    packages: dict[str, str]
    settings: Annotated[dict[str, Any], mappings.shaped(mappings.SettingsKeys)]
    status: Annotated[str, mappings.shaped(Literal[CELL_STATUSES])]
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
    sources: dict[str, Annotated[dict[str, Any], mappings.shaped(mappings.SourceKeys)]] = field(default_factory=dict)
    #: What the tool arranged for its engine, beside the shims.
    setup: Annotated[dict[str, Any], mappings.shaped(mappings.SetupKeys)] = field(default_factory=dict)
    #: For each package that it pins, the release before that one.
    follows: dict[str, str] = field(default_factory=dict)
    profile: Profile | None = None
    outputs: list[Output] = field(default_factory=list)
    #: Its other measurements, from merged results: on other hardware, or with another verdict.
    also: list[Cell] = field(default_factory=list)

    @property
    def judged(self) -> list[str]:
        """The checks that gave a verdict."""
        return [name for name, found in self.checks.items() if found.status not in NO_VERDICT]

    @property
    def interpreted(self) -> bool:
        """Whether its engine's GPU kernels were run on the CPU, by Triton's interpreter."""
        return self.settings.get("kernels") == "triton"

    @property
    def adapter_untested(self) -> bool:
        """Whether it agrees only because the spec has no check that could show its adapter."""
        if self.adapter is None or self.status != "agree":
            return False
        for name, found in self.checks.items():
            if found.status not in NO_VERDICT and check_type(name).can_see_adapter:
                return False
        return True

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


@dataclass(frozen=True)
class Boundary(Coded):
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
    cells: Annotated[list[str], Field(min_length=2, max_length=2)]
    #: How the two differ from each other.
    reason: str
    #: The checks on which they agree with each other.
    agreeing: list[str]
    cause: Diagnosis | None = field(default=None, kw_only=True)


@dataclass(frozen=True)
class Pair(JsonObject):
    """A fault that needs values on two axes together: a step along either one ends it."""

    values: dict[str, Any]
    #: For each of the two axes, the neighbouring value at which the check agrees.
    mended_by: dict[str, Any]
    check: str
    adapter: str | None
    cell: str


@dataclass(frozen=True)
class Group(JsonObject):
    """Cells of one adapter that don't agree with the reference, but do with the first of them."""

    cells: list[str]
    #: For the first cell of each earlier group: the verdict between the two, and the lowest check that gives it.
    against: dict[str, tuple[str, str | None]]


@dataclass(frozen=True)
class StatusChange(JsonObject):
    """How a cell stands to earlier results. `new` is a failure with nothing to hold it against."""

    change: Literal["broke", "fixed", "new"]
    cell: str
    #: The label and status of the same cell then; or, if it is new, of the nearest older release.
    label: str | None
    status: str | None


@dataclass(frozen=True)
class Since(JsonObject):
    #: Of the earlier results.
    date: str | None
    #: What they were not made with, if they can't be compared.
    other: list[str]
    news: list[StatusChange]
    #: For each cell, the checks that were judged then and are not now.
    no_longer_measured: dict[str, list[str]] = field(default_factory=dict)


@dataclass(frozen=True)
class Apart(JsonObject):
    """Results that could not be merged with these."""

    #: Inside the result folder.
    folder: str
    #: What they don't share with these.
    other: list[str]


@dataclass(frozen=True)
class Shard(JsonObject):
    #: The digest of the whole matrix's runs.
    matrix: str
    number: int
    count: Annotated[int, Field(le=10**9)]


@dataclass(frozen=True)
class Matrix(JsonObject):
    #: They are written for scripts, and follow from the others.
    DERIVED_KEYS: ClassVar[tuple[str, ...]] = ("format",)

    tool: str
    subject: Annotated[dict[str, Any], mappings.shaped(mappings.SubjectKeys)]
    reference: Annotated[dict[str, Any], mappings.shaped(mappings.ReferenceKeys)]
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
        """Every cell, each followed by its other measurements."""
        return [found for cell in self.cells for found in (cell, *cell.also)]

    @property
    def fails(self) -> bool:
        """Whether some cell doesn't agree; or against earlier results, whether one has begun to fail."""
        if self.since:
            return any(news.change != "fixed" for news in self.since.news)
        return any(cell.status != "agree" or cell.conflicts for cell in self.cells)

    @property
    def missing_shards(self) -> list[tuple[int, int]]:
        """The first few, each as its number and their count."""
        present = {(shard.matrix, shard.count, shard.number) for shard in self.shards}
        wholes = dict.fromkeys((shard.matrix, shard.count) for shard in self.shards)
        numbers = (
            (at, count) for name, count in wholes for at in range(1, count + 1) if (name, count, at) not in present
        )
        return list(itertools.islice(numbers, 100))

    @property
    def compares_nothing(self) -> bool:
        return not any(cell.judged or cell.status in FAILURES for cell in self.cells if not cell.reference)

    @property
    def incomplete(self) -> bool:
        """Whether it lacks something without which it can't vouch for the matrix, even if no cell fails."""
        lost = self.since and (self.since.other or self.since.no_longer_measured)
        return bool(self.missing_shards or self.compares_nothing or lost)

    @property
    def date(self) -> str | None:
        return max((cell.date for cell in self.measurements if cell.date), default=None)

    @classmethod
    def from_json(cls, document: Any) -> Self:
        return super().from_json({key: value for key, value in document.items() if key not in cls.DERIVED_KEYS})

    def to_json(self) -> dict[str, Any]:
        return {"format": FORMAT, **super().to_json()}

    @model_validator(mode="after")
    def _check_links(self) -> Self:
        """What passes can be reported on, whoever wrote it."""
        ids, checks = {cell.id for cell in self.cells}, self.subject["checks"]
        if len(ids) < len(self.cells) or len(set(checks)) < len(checks):
            raise ValueError("two cells have the same id, or a check is named twice")
        for cell in self.measurements:
            differing = [name for name, finding in cell.checks.items() if finding.status == "differs"]
            if cell.checks.keys() != set(checks):
                raise ValueError(f"the cell {cell.id} has other checks than the subject")
            if set(cell.failed_checks) != set(differing) or (cell.status == "differs" and not differing):
                raise ValueError(f"the status or failed_checks of the cell {cell.id} don't fit its checks")
            if (plot := cell.profile) and not (plot.check in checks and 0 < len(plot.mean) == len(plot.max)):
                raise ValueError(f"the profile of the cell {cell.id} is not whole")
        named = [name for boundary in self.boundaries for name in boundary.cells]
        named += [name for group in self.groups for name in group.cells or [""]]
        named += [*(news.cell for news in self.since.news), *self.since.no_longer_measured] if self.since else []
        if missing := [name for name in named if name not in ids]:
            raise ValueError(f"it refers to the cell `{missing[0]}`, which it doesn't hold")
        return self
