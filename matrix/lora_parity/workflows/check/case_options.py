"""Reads the case file of `check` as its flags describe it, and words errors in terms of those flags."""

import os
from dataclasses import dataclass
from pathlib import Path

from lora_parity.core.errors import InputError, unknown
from lora_parity.spec.case_file import read_cases
from lora_parity.spec.case_source import Advice, Note
from lora_parity.spec.cases import Case
from lora_parity.spec.field_types import text_encoding
from lora_parity.spec.image_parts import IMAGE_COLUMNS
from lora_parity.spec.locations import not_found
from lora_parity.spec.schema import CasesSection, Columns

CHECK_ADVICE = Advice(
    template="--template",
    encoding="--encoding",
    column_example="`--column NAME`",
    encoding_example="`--encoding cp1252`",
    for_unknown_format="Give it a name that ends in .jsonl, .json, .csv, .tsv, .txt, .xlsx or .parquet.",
)


@dataclass(frozen=True)
class CaseOptions:
    """The values of --cases, --column, --template and --encoding. Making one raises InputError for a wrong value."""

    path: Path
    #: Each is `PART=NAME`, or only the name of the prompt's column.
    columns: tuple[str, ...] = ()
    template: str | None = None
    encoding: str | None = None

    def __post_init__(self) -> None:
        column_of_part = self._column_of_part()
        prompt_sources = [self.template, column_of_part.get("prompt"), column_of_part.get("messages")]
        if len([source for source in prompt_sources if source]) > 1:
            raise InputError("give only one of --template, --column prompt=NAME and --column messages=NAME.")
        if self.template is not None:
            _check_text("--template", self.template)
        if self.encoding is not None:
            try:
                text_encoding(self.encoding)
            except ValueError as error:
                raise InputError(f"--encoding: {error}") from error

    def read(self, note: Note, images: str = "file", on_unused: Note = str) -> list[Case]:
        """Returns all of the file's cases, or raises InputError. `note` is called with what the user should know."""
        if os.path.isdir(self.path):
            raise InputError(f"--cases: `{self.path}` is a folder. Give the file in it that holds the cases.")
        if not os.path.exists(self.path):
            raise InputError(f"--cases: {not_found(self.path, str(self.path), 'file', in_spec=False)}")
        if not os.path.isfile(self.path):
            raise InputError(f"--cases: `{self.path}` can be read only once. Save the cases to a file.")
        section = CasesSection(
            path=str(self.path),
            encoding=self.encoding,
            template=self.template,
            columns=Columns(**self._column_of_part()),
            images=images,
        )
        return read_cases(self.path, section, note=note, advice=CHECK_ADVICE, on_unused=on_unused)

    def has_unread_images(self, note: Note) -> bool:
        """Reads the cases without their column of images, and returns whether they have one."""
        unused_columns: list[str] = []
        self.read(note, "none", unused_columns.append)
        return any(column in IMAGE_COLUMNS for column in unused_columns)

    @property
    def spec_value(self) -> str | dict[str, object]:
        """The value of `cases` with which a spec in any folder reads the same cases."""
        # A link is not followed, since its own name may be all that tells the format, as in the hub's cache.
        path = str(self.path.parent.resolve() / self.path.name)
        settings: dict[str, object] = {}
        if self.encoding:
            settings["encoding"] = self.encoding
        if self.template:
            settings["template"] = self.template
        if self.columns:
            settings["columns"] = self._column_of_part()
        if not settings:
            return path
        return {"path": path, **settings}

    def _column_of_part(self) -> dict[str, str]:
        column_of_part = {}
        for flag_value in self.columns:
            part, name = _part_and_name(flag_value)
            if part in column_of_part:
                raise InputError(f"--column: `{part}` is given twice. To join columns into a prompt, use --template.")
            column_of_part[part] = name
        return column_of_part


def _part_and_name(flag_value: str) -> tuple[str, str]:
    """Returns the part of a case and the column that one --column names."""
    part = "prompt"
    name = flag_value
    if "=" in flag_value:
        part, name = flag_value.split("=", 1)
        part = part.strip().lower()
    if part not in Columns.model_fields:
        raise InputError(f"--column takes PART=NAME: {unknown('part', part, Columns.model_fields)}")
    _check_text(f"--column: the name for `{part}`", name)
    return part, name


def _check_text(what: str, text: str) -> None:
    if not text.strip() or "\0" in text:
        raise InputError(f"{what} must be text, and not empty.")
