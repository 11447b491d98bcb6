"""The type of a row in the tables of causes."""

from dataclasses import dataclass


@dataclass(frozen=True)
class CauseType:
    """How one cause is worded, and how it can be mended."""

    #: The templates for what is wrong, and for what to try.
    text: str
    advice: str = ""
    #: The name that scripts go by, where several codes share one. If it is empty, they go by the code.
    kind: str = ""
    #: The kinds of change by which `fix` can mend it, with the smallest first.
    mended_by: tuple[str, ...] = ()
