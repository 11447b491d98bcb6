"""What matrix.json holds of one cell, and the statuses that a cell can have."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, Literal, get_args

from pydantic import StringConstraints

from lora_parity.core.checks import check_type
from lora_parity.core.errors import FailureStatus
from lora_parity.results import shapes
from lora_parity.results.findings import NO_VERDICT, Diagnosis, Finding, Risk
from lora_parity.results.stored import StoredObject, stored_as

#: What each status of a cell means, in order of precedence.
STATUS_MEANINGS = {
    "unresolvable": "The pins conflict, or one has no such release.",
    "skipped": "This machine can't run it, or this tool can't on this machine.",
    "build_failed": "Its environment could not be built.",
    "not_run": "Something else was in the way, such as a full disk.",
    "differs": "A check differs.",
    "crashed": "The engine failed.",
    "timeout": "The engine made no progress.",
    "unsupported": "The engine refuses the adapter or a setting.",
    "inconclusive": "A check can't tell, or none would have failed had the adapter been dropped.",
    "agree": "Every check that was made agrees.",
}
CELL_STATUSES = tuple(STATUS_MEANINGS)
#: The statuses that say something against a combination of packages, and not only against the machine or the cases.
FAILURES = ("unresolvable", "build_failed", "differs", "crashed", "timeout", "unsupported")
#: The statuses of a cell that was not tried.
NOT_TRIED = ("skipped", "not_run")
#: With these statuses no engine answered, so the cell says nothing of its release or of its command.
WITHOUT_ENGINE: tuple[FailureStatus, ...] = get_args(FailureStatus)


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
class ShownImage(StoredObject):
    """One of a case's images, made small."""

    case: str
    #: The size of the image itself, in pixels.
    width: int
    height: int
    #: A `data:` address.
    thumbnail: str


@dataclass(frozen=True)
class Cell(StoredObject):
    """One run with one adapter, and how it compares with the reference."""

    OPTIONAL_KEYS: ClassVar[tuple[str, ...]] = ("remedy", "images")

    #: It is the same on every machine, and is also used as a file's name.
    id: Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9_.-]{1,100}$")]
    #: The run's name in tables.
    label: str
    #: The engine's name in the spec.
    engine: str
    #: The adapter's name in the spec, or null for the base model alone.
    adapter: str | None
    #: Whether the run is the reference.
    reference: bool
    #: The run's value on each axis of its entry.
    axes: dict[str, Any]
    #: The digest of the run's list of packages.
    lock: str | None
    #: The processor, and the GPUs if it ran on any.
    hardware: Annotated[dict[str, Any], stored_as(shapes.HardwareKeys)]
    #: The patches with which the engine was started without a GPU.
    shims: list[str]
    #: When it was measured. It is null if no engine ran.
    date: str | None
    #: The versions of the main packages, and of those that its entry pins.
    packages: dict[str, str]
    #: Its dtype, device, runtime, Python, options and other settings, with the `kernels` that it really had.
    settings: Annotated[dict[str, Any], stored_as(shapes.SettingsKeys)]
    #: The verdict.
    status: Annotated[str, stored_as(Literal[CELL_STATUSES])]
    #: The checks that differ, from the lowest on.
    failed_checks: list[str]
    #: The checks without a verdict, and then the parts of a server's command that this machine can't honour.
    not_measured: list[str]
    #: Why it has that status, in words.
    reason: str
    #: The finding of each check.
    checks: dict[str, Finding]
    #: What the engine really loaded: versions, dtype, the GPU `kernels` that ran, and under `gguf` a file's `type` and
    #: `bytes`.
    loaded: dict[str, Any] = field(default_factory=dict)
    #: The paths of its lock, log and records inside the result folder.
    evidence: dict[str, str] = field(default_factory=dict)
    #: The cause of the finding that gave the status.
    cause: Diagnosis | None = None
    #: The faults that change no status.
    risks: list[Risk] = field(default_factory=list)
    #: False if a verdict rests on default tolerances, because none could be measured.
    calibrated: bool = True
    #: Where its model, tokenizer and adapter came from.
    sources: dict[str, Annotated[dict[str, Any], stored_as(shapes.SourceKeys)]] = field(default_factory=dict)
    #: What the tool arranged for its engine, beside the shims.
    setup: Annotated[dict[str, Any], stored_as(shapes.SetupKeys)] = field(default_factory=dict)
    #: For each package that it pins, the release before that one.
    follows: dict[str, str] = field(default_factory=dict)
    #: How far the logprobs differ at each position.
    profile: Profile | None = None
    #: Excerpts of both sides' answers.
    outputs: list[Output] = field(default_factory=list)
    #: The images of the few cases that it says most about.
    images: list[ShownImage] = field(default_factory=list)
    #: The words of the server's command that its verdict holds for. transformers and a running server have none.
    command: list[str] = field(default_factory=list)
    #: What that command has beyond the engine's plain one: the flags that the tool added and the entry's `options`, or
    #: your own flags in `serve`. Each has a `flag`, a `value`, which is null for a switch, and the `kind` of cause that
    #: it prevents, or `option`.
    needs: list[shapes.NeedKeys] = field(default_factory=list)
    #: Only `check` gives one, for a cell that doesn't agree. It has the nearest `command` that serves the adapter
    #: rightly, and whether that is `proved`, or else a `reason`. It may also have the flags that were `added` and
    #: `removed`, the name that the adapter is `served_as`, a `safe_way` to replace adapters, a `folder` with new files
    #: and the `repairs` in them, and the `causes` that it mends.
    remedy: shapes.RemedyKeys | None = None
    #: Its other measurements, from merged results: on other hardware, or with another verdict.
    also: list[Cell] = field(default_factory=list)

    @property
    def judged(self) -> list[str]:
        """Returns the names of the checks that gave a verdict."""
        return [check for check, finding in self.checks.items() if finding.status not in NO_VERDICT]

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
