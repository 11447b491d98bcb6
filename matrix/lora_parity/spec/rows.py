"""Reads a case file's rows, whatever its format."""

import csv
import io
import itertools
import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

from lora_parity.core.errors import InputError
from lora_parity.core.text import listed
from lora_parity.spec.document import CASES_BYTES, DEEPEST, read_text

#: Its place in the file, and its values: by column, or as JSON has them.
PlacedRow = tuple[str, Any]

FORMATS = {".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "json", ".csv": "csv", ".tsv": "tsv", ".txt": "text"}
FORMATS |= {".xlsx": "xlsx", ".parquet": "parquet"}
NOT_READ = (".xls", ".ods", ".arrow", ".gz", ".zip")
#: The header is looked for among this many rows.
TITLE_ROWS = 20
TOO_DEEP = f"a case may be nested {DEEPEST} deep; this is deeper."


class Cells(dict[str, Any]):
    """A table's row, in which a list can only be written as text."""


def column(name: str) -> str:
    """Letter case, and spaces or dashes in place of underscores, make no other column."""
    return re.sub(r"[\s_-]+", "_", name.strip("\ufeff\u200b").strip().casefold())


def read_rows(
    path: Path, chosen: str | None, known: Collection[str], note: Callable[[str], object]
) -> Iterator[PlacedRow]:
    """`chosen` is a format. A table's header is its first row with a `known` column."""
    if path.suffix.lower() in NOT_READ and not chosen:
        raise InputError(f"{path}:1: a {path.suffix} file is not read. Save it as CSV, JSONL, Parquet or .xlsx.")
    kind = chosen or FORMATS.get(path.suffix.lower())
    if kind in ("xlsx", "parquet"):
        return _binary(path, kind, known, note)
    text = read_text(path, CASES_BYTES)
    if "\0" in text:
        raise InputError(f"{path}:1: it holds NUL bytes, so it is not text. Save it as UTF-8.")
    if kind in ("json", "jsonl") or (not chosen and kind in (None, "text") and re.match(r'\s*(\[\s*)?\{\s*"', text)):
        return _json(path, text)
    if kind is None:
        raise InputError(f"{path}:1: its name doesn't tell its format. Write `cases: {{path: ..., format: csv}}`.")
    # Excel's "Unicode Text" is a table with tabs, in a .txt file.
    first = next(_lines(text), (1, ""))[1].split("\t")
    if kind == "text" and not chosen and first[1:] and _names_a_column(first, known):
        kind = "tsv"
    if kind == "text":
        return ((f"{path}:{number}", line) for number, line in _lines(text))
    return _table(path, text, kind, known, note)


def _lines(text: str) -> Iterator[tuple[int, str]]:
    # Not splitlines(): it also splits at characters that JSON allows inside a string.
    return ((number, line) for number, line in enumerate(re.split(r"\r\n|\r|\n", text), 1) if line.strip())


def loads(text: str) -> Any:
    """Raises ValueError."""

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found = dict(pairs)
        if len(found) < len(pairs):
            seen: set[str] = set()
            for key, _ in pairs:
                if key in seen:
                    raise ValueError(f"`{key}` is given twice in one object.")
                seen.add(key)
        return found

    try:
        # pandas writes an empty value as NaN.
        value = json.loads(text, object_pairs_hook=unique, parse_constant=lambda name: None if name == "NaN" else name)
    except RecursionError as error:
        raise ValueError(TOO_DEEP) from error
    level = [value]
    for _ in range(DEEPEST):
        inner = (v.values() if isinstance(v, dict) else v for v in level if isinstance(v, dict | list))
        if not (level := list(itertools.chain.from_iterable(inner))):
            return value
    raise ValueError(TOO_DEEP)


def _parsed(path: Path, text: str, line: int, advice: str = "") -> Any:
    try:
        return loads(text)
    except json.JSONDecodeError as error:
        where = f"{path}:{line + error.lineno - 1}"
        raise InputError(f"{where}: not valid JSON: {error.msg} at column {error.colno}.{advice}") from error
    except ValueError as error:
        raise InputError(f"{path}:{line}: {error}") from error


def _json(path: Path, text: str) -> Iterator[PlacedRow]:
    """By its content, since either kind of JSON turns up under the other's name."""
    lines = list(_lines(text))
    if lines[1:] and lines[0][1].rstrip().endswith("}") and not text.lstrip().startswith("["):
        advice = ' Write one object a line, like {"prompt": "..."}.'
        yield from ((f"{path}:{number}", _parsed(path, line, number, advice)) for number, line in lines)
    elif lines:
        whole = _parsed(path, text, 1)
        if isinstance(whole, dict):
            lists = [value for key, value in whole.items() if column(key) in ("data", "cases", "rows", "examples")]
            whole = lists[0] if len(lists) == 1 and isinstance(lists[0], list) else whole
        if isinstance(whole, list):
            yield from ((f"{path}: item {number}", row) for number, row in enumerate(whole, 1))
        else:
            yield f"{path}:{lines[0][0]}", whole


def _filled(text: str, delimiter: str, *, quoted: bool) -> Iterator[tuple[int, list[str]]]:
    """The rows that aren't blank, each with its first line. Raises csv.Error, with a line's number."""
    csv.field_size_limit(CASES_BYTES)
    quoting: Any = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, quoting=quoting, strict=True)
    line = 1
    try:
        for row in reader:
            if any(map(str.strip, row)):
                yield line, row
            line = reader.line_num + 1
    except csv.Error as error:
        raise csv.Error(line, str(error)) from error


def _names_a_column(row: Iterable[str], known: Collection[str]) -> bool:
    return any(column(name.strip().strip('"')) in known for name in row)


def _header_among(rows: Iterable[tuple[int, list[str]]], known: Collection[str]) -> tuple[int, list[str]] | None:
    """The first row that names a column. A title can do that too, but it stands alone above a wider header."""
    first = list(itertools.islice(rows, TITLE_ROWS))
    named = [(line, row) for line, row in first if _names_a_column(row, known)]
    # A row with a quote in it may be one value that was split here.
    wide = [(line, row) for line, row in first if sum(map(bool, map(str.strip, row))) > 1][:1]
    whole = [found for found in wide if found in named and all(cell.count('"') % 2 == 0 for cell in found[1])]
    return next(iter(whole or named), None)


def _header(text: str, kind: str, known: Collection[str]) -> tuple[int, str, list[str]] | None:
    """Its line, the delimiter and its names."""
    found = [
        (header[0], delimiter, header[1])
        for delimiter in ("\t,;|" if kind == "tsv" else ",;\t|")
        if (header := _header_among(_filled(text, delimiter, quoted=False), known))
    ]
    return min(found, key=lambda header: (len(header[2]) == 1, header[0], -len(header[2])), default=None)


def _no_header(where: str, first: str, known: Collection[str]) -> InputError:
    return InputError(
        f"{where}: no header names one of the columns {', '.join(known)}; the first row is `{first[:80]}`. "
        "Add a header, or name yours as `cases: {path: ..., columns: {prompt: NAME}}`."
    )


def _binary(path: Path, kind: str, known: Collection[str], note: Callable[[str], object]) -> Iterator[PlacedRow]:
    if path.stat().st_size > CASES_BYTES:
        raise InputError(f"{path}: such a file may have {CASES_BYTES // 1_000_000:,} MB, and this has more.")
    try:
        content = _sheets(path) if kind == "xlsx" else _parquet(path)
    except Exception as error:  # Neither library has one class for all that a damaged file makes it raise.
        raise InputError(f"{path}:1: not a valid {kind} file: {error}") from error
    if isinstance(content, list):
        yield from ((f"{path}: row {number}", row) for number, row in enumerate(content, 1))
        return
    tables = {name: (rows, header) for name, rows in content.items() if (header := _header_among(rows, known))}
    if not tables:
        raise _no_header(f"{path}:1", ", ".join(next((rows[0][1] for rows in content.values() if rows), [])), known)
    (name, (rows, header)), *others = tables.items()
    if others:
        note(f"{path}: the sheet `{name}` is read, and not {listed(f'`{other}`' for other, _ in others)}.")
    yield from _by_column(path, rows[rows.index(header) :], known, "")


def _parquet(path: Path) -> list[dict[str, Any]]:
    import pyarrow.parquet

    rows = pyarrow.parquet.read_table(path).to_pylist()
    # Dates and bytes become text.
    return list(loads(json.dumps(rows, default=str)))


def _sheets(path: Path) -> dict[str, list[tuple[int, list[str]]]]:
    """Each sheet's rows that aren't blank, with their numbers."""
    import openpyxl

    def filled(sheet: Any) -> list[tuple[int, list[str]]]:
        rows = (["" if value is None else str(value) for value in row] for row in sheet.iter_rows(values_only=True))
        return [(number, row) for number, row in enumerate(rows, 1) if any(map(str.strip, row))]

    with path.open("rb") as file:
        return {sheet.title: filled(sheet) for sheet in openpyxl.load_workbook(file, data_only=True).worksheets}


def _table(
    path: Path, text: str, kind: str, known: Collection[str], note: Callable[[str], object]
) -> Iterator[PlacedRow]:
    if not text.strip():
        return
    if (header := _header(text, kind, known)) is None:
        line, first = next(_lines(text))
        raise _no_header(f"{path}:{line}", first, known)
    start, delimiter, _ = header
    body = re.split(r"\r\n|\r|\n", text, maxsplit=start - 1)[-1] if start > 1 else text
    try:
        rows = list(_filled(body, delimiter, quoted=True))
    except csv.Error as error:
        if delimiter != "\t":
            line, cause = error.args
            advice = 'Inside a quoted value, write a quote as "".'
            raise InputError(f"{path}:{start + line - 1}: not valid CSV: {cause}. {advice}") from error
        # Many programs write TSV without quoting, and then a quote is only a character.
        rows = list(_filled(body, delimiter, quoted=False))
    plain = list(_filled(body, delimiter, quoted=False))
    if len(plain) > len(rows) and len(rows[0][1]) > 1 and all(len(row) == len(rows[0][1]) for _, row in plain):
        # Each line is a whole row, so a quote at a value's start has only happened to find a second one.
        line = start - 1 + next(number for (number, row), (_, own) in zip(rows, plain, strict=False) if row != own)
        if delimiter == "\t":
            note(
                f"{path}:{line}: quotes are read as plain characters, since they would join whole rows into one value."
            )
            rows = plain
        else:
            note(f'{path}:{line}: a quote joins lines that look like whole rows. If it is only a character, write "".')
    rows = [(start + line - 1, row) for line, row in rows]
    if returns := [line for line, row in rows if any("\r" in value for value in row)]:
        note(f"{path}:{returns[0]}: a value holds Windows line ends. They are kept, and change its tokens.")
    if rows[0][1][1:] and all(name.startswith(" ") for name in rows[0][1][1:]):
        note(f"{path}:{start}: a space follows each {delimiter!r}. In a prompt it is kept, and changes the tokens.")
    yield from _by_column(path, rows, known, f" Quote those that hold {delimiter!r}.")


def _by_column(
    path: Path, rows: list[tuple[int, list[str]]], known: Collection[str], advice: str
) -> Iterator[PlacedRow]:
    """The first row is the header. `advice` is for a row that is wider."""
    names = [column(name.strip().strip('"')) for name in rows[0][1]]
    if twice := next((name for name in known if names.count(name) > 1), None):
        raise InputError(f"{path}:{rows[0][0]}: two columns are called `{twice}`.")
    while names and not names[-1]:
        names.pop()
    for line, row in rows[1:]:
        if any(map(str.strip, row[len(names) :])):
            raise InputError(f"{path}:{line}: this row has more values than the header.{advice}")
        if [column(value) for value in row[: len(names)]] != names:
            yield f"{path}:{line}", Cells(itertools.zip_longest(names, row[: len(names)], fillvalue=""))
