"""Tells the format of a case file, and reads its rows. Those of a table are read by `tables.py`."""

import json
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from lora_parity.core.errors import InputError
from lora_parity.spec import tables
from lora_parity.spec.document import MAX_CASES_BYTES, filled_lines, read_text, too_large
from lora_parity.spec.strict_json import parse_json
from lora_parity.spec.tables import Note, PlacedRow

_FORMAT_BY_SUFFIX = {
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "json",
    ".csv": "csv",
    ".tsv": "tsv",
    ".txt": "text",
    ".xlsx": "xlsx",
    ".parquet": "parquet",
}
_UNREADABLE_SUFFIXES = (".xls", ".ods", ".arrow", ".gz", ".zip")
#: A JSON file that is one object may have its list of cases under one of these keys.
_CASE_LIST_KEYS = ("data", "cases", "rows", "examples")


def read_rows(
    path: Path, chosen_format: str | None, prompt_columns: Collection[str], note: Note
) -> Iterator[PlacedRow]:
    """Returns a file's rows, or raises InputError. Without a chosen format, the file's name and content tell it.

    A table's header is its first row that names one of the `prompt_columns`.
    """
    suffix = path.suffix.lower()
    if suffix in _UNREADABLE_SUFFIXES and not chosen_format:
        raise InputError(f"{path}:1: a {path.suffix} file is not read. Save it as CSV, JSONL, Parquet or .xlsx.")
    file_format = chosen_format or _FORMAT_BY_SUFFIX.get(suffix)
    if file_format in ("xlsx", "parquet"):
        return _binary_rows(path, file_format, prompt_columns, note)

    text = read_text(path, MAX_CASES_BYTES)
    if "\0" in text:
        raise InputError(f"{path}:1: it holds NUL bytes, so it is not text. Save it as UTF-8.")
    if not chosen_format:
        file_format = _format_by_content(text, file_format, prompt_columns)
    if file_format is None:
        raise InputError(f"{path}:1: its name doesn't tell its format. Write `cases: {{path: ..., format: csv}}`.")
    if file_format in ("json", "jsonl"):
        return _json_rows(path, text)
    if file_format == "text":
        return ((f"{path}:{number}", line) for number, line in filled_lines(text))
    return tables.delimited_rows(path, text, file_format, prompt_columns, note)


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


def _json_rows(path: Path, text: str) -> Iterator[PlacedRow]:
    """Yields the rows of JSON or JSON Lines. The content tells which, since each turns up under the other's name."""
    lines = list(filled_lines(text))
    if not lines:
        return
    first_number, first_line = lines[0]
    starts_with_whole_object = first_line.rstrip().endswith("}") and not text.lstrip().startswith("[")
    if len(lines) > 1 and starts_with_whole_object:
        advice = ' Write one object a line, like {"prompt": "..."}.'
        for number, line in lines:
            yield f"{path}:{number}", _parse_at(path, line, number, advice)
        return
    content = _unwrap_case_list(_parse_at(path, text, 1))
    if not isinstance(content, list):
        yield f"{path}:{first_number}", content
        return
    for number, row in enumerate(content, 1):
        yield f"{path}: item {number}", row


def _unwrap_case_list(content: object) -> object:
    """Returns the list in an object like `{"data": [...]}`. Any other content is returned as it is."""
    if not isinstance(content, dict):
        return content
    candidates = [value for key, value in content.items() if tables.column_name(key) in _CASE_LIST_KEYS]
    if len(candidates) == 1 and isinstance(candidates[0], list):
        return candidates[0]
    return content


def _parse_at(path: Path, text: str, first_line: int, advice: str = "") -> object:
    """Parses JSON that starts on `first_line` of a file. `advice` ends the message for wrong syntax."""
    try:
        return parse_json(text)
    except json.JSONDecodeError as error:
        where = f"{path}:{first_line + error.lineno - 1}"
        raise InputError(f"{where}: not valid JSON: {error.msg} at column {error.colno}.{advice}") from error
    except ValueError as error:
        raise InputError(f"{path}:{first_line}: {error}") from error


def _binary_rows(path: Path, file_format: str, prompt_columns: Collection[str], note: Note) -> Iterator[PlacedRow]:
    """Yields the rows of an Excel workbook or a Parquet file."""
    if path.stat().st_size > MAX_CASES_BYTES:
        raise too_large(path, MAX_CASES_BYTES)
    try:
        content = tables.read_sheets(path) if file_format == "xlsx" else _read_parquet(path)
    except Exception as error:  # Neither library has one class for all that a damaged file makes it raise.
        raise InputError(f"{path}:1: not a valid {file_format} file: {error}") from error
    if isinstance(content, dict):
        yield from tables.workbook_rows(path, content, prompt_columns, note)
        return
    for number, row in enumerate(content, 1):
        yield f"{path}: row {number}", row


def _read_parquet(path: Path) -> list[dict[str, Any]]:
    import pyarrow.parquet

    rows = pyarrow.parquet.read_table(path).to_pylist()
    # On the way through JSON, dates and bytes become text.
    return list(parse_json(json.dumps(rows, default=str)))
