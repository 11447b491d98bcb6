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

    #: The name of the template that its text was worded from.
    code: str = ""
    #: The values that were filled into that template.
    fields: Annotated[dict[str, Any], stored_as(shapes.Fields)] = field(default_factory=dict, hash=False)

    @property
    def coding(self) -> dict[str, Any]:
        """Returns the keyword arguments that give another object the same code and fields."""
        return {"code": self.code, "fields": self.fields}


@dataclass(frozen=True)
class Diagnosis(Coded):
    """The cause of a finding."""

    #: One of a fixed set of names, for scripts.
    kind: str
    #: The cause with its evidence. It is not a whole sentence.
    text: str
    #: What to try. It is not a whole sentence.
    advice: str = ""


@dataclass(frozen=True)
class Finding(Coded):
    """The outcome of one check. In JSON, its figures stand beside its other keys."""

    OTHER_KEYS = "figures"
    OPTIONAL_KEYS = ("reason", "code", "fields", "cause")

    #: `agree`, `differs`, `inconclusive`, `unsupported` or `not_run`.
    status: CheckStatus
    #: Why it doesn't agree, in words.
    reason: str = ""
    #: Its figures, such as `mean_abs` and `max_abs`, and the `tolerance` that it was judged by.
    figures: Annotated[dict[str, Any], stored_as(shapes.Figures)] = field(default_factory=dict)
    #: Why it doesn't agree, as far as that could be found out.
    cause: Diagnosis | None = None

    @property
    def adapter_is_idle(self) -> bool:
        """Returns whether the adapter's effect was measured, and is too small to count."""
        return bool(self.figures.get("effect", NO_EFFECT) < NO_EFFECT)


@dataclass(frozen=True)
class Risk(Coded):
    """A fault that the spec's own cases don't show, or that the reference may share."""

    #: The stress case that shows it. It is null for a fault in the adapter's files.
    case: str | None
    #: The check that shows it.
    check: str
    #: What is wrong, in words.
    reason: str
    #: Why, as far as that is known.
    cause: Diagnosis | None = None
