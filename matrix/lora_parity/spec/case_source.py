"""Holds what every step of reading a case file needs to know, and the advice that its messages give."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

#: A row's place in its file, for messages, and its values: by column, or as JSON has them.
PlacedRow = tuple[str, object]
#: Such a function is called with a sentence that the user should see.
Note = Callable[[str], object]


@dataclass(frozen=True)
class Advice:
    """How the user of one command says how a case file is to be read. Messages name no other way."""

    #: The name of the setting that makes a prompt of several columns.
    template: str
    #: The name of the setting for the file's encoding.
    encoding: str
    #: What the user writes to name the prompt's column.
    column_example: str
    #: What the user writes to name an encoding.
    encoding_example: str
    #: A sentence for a file whose name doesn't tell its format.
    for_unknown_format: str


SPEC_ADVICE = Advice(
    template="`template`",
    encoding="`encoding`",
    column_example="`cases: {path: ..., columns: {prompt: NAME}}`",
    encoding_example="`cases: {path: ..., encoding: cp1252}`",
    for_unknown_format="Write `cases: {path: ..., format: csv}`.",
)


@dataclass(frozen=True)
class CaseSource:
    """A case file that is being read."""

    path: Path
    #: A prompt can come from these columns. A table's header is its first row that names one of them.
    prompt_columns: Sequence[str]
    advice: Advice
    note: Note
