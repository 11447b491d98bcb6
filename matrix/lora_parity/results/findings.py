"""What matrix.json holds of one check: its finding, the cause of that, and the risks that were seen beside it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, Literal

from lora_parity.results import shapes
from lora_parity.results.stored import StoredObject, stored_as

CheckStatus = Literal["agree", "differs", "inconclusive", "unsupported", "not_run"]
#: The statuses of a check that could not be judged.
NO_VERDICT = ("not_run", "unsupported")
#: An adapter that moves logprobs by less than this on average does nothing.
NO_EFFECT = 0.0001


@dataclass(frozen=True, kw_only=True)
class Coded(StoredObject):
    """An object whose text `results.wording` makes from a code and its fields. The first release stored neither."""

    OPTIONAL_KEYS: ClassVar[tuple[str, ...]] = ("code", "fields")

    code: str = ""
    fields: Annotated[dict[str, Any], stored_as(shapes.Fields)] = field(default_factory=dict, hash=False)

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
    figures: Annotated[dict[str, Any], stored_as(shapes.Figures)] = field(default_factory=dict)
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
