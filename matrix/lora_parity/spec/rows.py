"""Tells the format of a case file, and reads its rows. Each family of formats has a module of its own."""

import re
from collections.abc import Collection, Iterator
from pathlib import Path

from lora_parity.core.errors import InputError
from lora_parity.spec import tables
from lora_parity.spec.arrow_rows import read_arrow_rows
from lora_parity.spec.case_source import CaseSource, PlacedRow
from lora_parity.spec.document import MAX_CASES_BYTES, decoded, filled_lines, read_bytes, too_large
from lora_parity.spec.field_types import text_encoding
from lora_parity.spec.json_rows import json_rows

_FORMAT_BY_SUFFIX = {
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "json",
    ".csv": "csv",
    ".tsv": "tsv",
    ".txt": "text",
    ".xlsx": "xlsx",
    ".parquet": "parquet",
    ".arrow": "arrow",
    ".feather": "arrow",
}
_BINARY_FORMATS = ("xlsx", "parquet", "arrow")
_UNREADABLE_SUFFIXES = (".xls", ".ods", ".pkl", ".pickle")
_UNREADABLE_ARCHIVES = (".zip", ".tar", ".tgz", ".bz2", ".xz", ".zst")
_GZIP_MAGIC = b"\x1f\x8b"


def read_rows(source: CaseSource, chosen_format: str | None, encoding: str | None) -> Iterator[PlacedRow]:
    """Returns a file's rows, or raises InputError. Without a chosen format, the file's name and content tell it."""
    path = source.path
    gzipped = path.suffix.lower() in (".gz", ".gzip")
    unpacked_name = Path(path.stem) if gzipped else path
    file_format = chosen_format or _format_by_suffix(path, unpacked_name.suffix.lower())
    if file_format in _BINARY_FORMATS:
        # pandas' `cases.parquet.gzip` is a plain Parquet file, whose columns are packed.
        if gzipped and _starts_as_gzip(path):
            raise InputError(f"{path}:1: only text is read from a gzip file. Unpack it first.")
        if encoding:
            raise InputError(f"{path}:1: {file_format} is not a text format. Leave {source.advice.encoding} out.")
        return _binary_rows(source, file_format)

    text = _read_text(source, encoding, gzipped=gzipped)
    if not chosen_format:
        file_format = _format_by_content(text, file_format, source.prompt_columns)
    if file_format is None:
        raise InputError(f"{path}:1: its name doesn't tell its format. {source.advice.for_unknown_format}")
    if file_format in ("json", "jsonl"):
        return json_rows(source, text)
    if file_format == "text":
        return ((f"{path}:{number}", line) for number, line in filled_lines(text))
    return tables.delimited_rows(source, text, file_format)


def _format_by_suffix(path: Path, suffix: str) -> str | None:
    """Returns the format that a suffix stands for, or None. Raises InputError for a kind of file that is not read."""
    if suffix in _UNREADABLE_SUFFIXES:
        raise InputError(f"{path}:1: a {suffix} file is not read. Save it as CSV, JSONL, Parquet or .xlsx.")
    if suffix in _UNREADABLE_ARCHIVES:
        raise InputError(f"{path}:1: a {suffix} file is not read. Unpack it first.")
    return _FORMAT_BY_SUFFIX.get(suffix)


def _starts_as_gzip(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return file.read(len(_GZIP_MAGIC)) == _GZIP_MAGIC
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}.") from error


def _read_text(source: CaseSource, encoding: str | None, *, gzipped: bool) -> str:
    if encoding:
        try:
            text_encoding(encoding)
        except ValueError as error:
            raise InputError(f"{source.path}: {error}") from error
    advice = f"Save the file as UTF-8, or name its encoding, as in {source.advice.encoding_example}."
    content = read_bytes(source.path, MAX_CASES_BYTES, gzipped=gzipped)
    text = decoded(source.path, content, encoding, advice)
    if "\0" in text:
        raise InputError(f"{source.path}:1: it holds NUL bytes, so it is not text. Save it as UTF-8.")
    return text


def _format_by_content(text: str, format_by_name: str | None, prompt_columns: Collection[str]) -> str | None:
    """Returns the format that the content shows, for a file whose name tells none or only that it is text."""
    if format_by_name not in (None, "text"):
        return format_by_name
    if re.match(r'\s*(\[\s*)?\{\s*"', text):
        return "json"
    if format_by_name == "text":
        # Excel's "Unicode Text" is a table with tabs, in a .txt file.
        _number, first_line = next(filled_lines(text), (1, ""))
        names = first_line.split("\t")
        if len(names) > 1 and tables.names_a_column(names, prompt_columns):
            return "tsv"
    return format_by_name


def _binary_rows(source: CaseSource, file_format: str) -> Iterator[PlacedRow]:
    """Yields the rows of an Excel workbook, or of a Parquet or Arrow file."""
    path = source.path
    if path.stat().st_size > MAX_CASES_BYTES:
        raise too_large(path, MAX_CASES_BYTES)
    try:
        content = tables.read_sheets(path) if file_format == "xlsx" else read_arrow_rows(path, file_format)
    except Exception as error:  # Neither library has one class for all that a damaged file makes it raise.
        raise InputError(f"{path}:1: not a valid {file_format} file: {error}") from error
    if isinstance(content, dict):
        yield from tables.workbook_rows(source, content)
        return
    for number, row in enumerate(content, 1):
        yield f"{path}: row {number}", row
