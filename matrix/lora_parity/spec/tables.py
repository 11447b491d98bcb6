"""Reads a case file that is a table: CSV, TSV or an Excel workbook.

People's tables have titles above the header, any of several delimiters, and stray quotes. The header is found by
the names of the columns that a prompt can come from.
"""

import csv
import io
import itertools
import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from lora_parity.core.errors import InputError
from lora_parity.core.text import counted, listed
from lora_parity.spec.case_source import CaseSource, PlacedRow
from lora_parity.spec.document import LINE_END, MAX_CASES_BYTES, filled_lines

#: The header is looked for among this many rows.
_ROWS_SEARCHED_FOR_HEADER = 20


class TableRow(dict[str, str]):
    """A table's row by column. Its type tells it from a row of JSON, since here even a list is written as text."""


class NumberedRow(NamedTuple):
    """A table's row that is not blank, with the number of the line on which it starts."""

    line: int
    values: list[str]


class _TableHeader(NamedTuple):
    """A row that could be the header of a CSV or TSV file, with the delimiter that it was split by."""

    line: int
    delimiter: str
    width: int


class _CsvSyntaxError(Exception):
    """The `csv` module could not read the row that starts on `line`."""

    def __init__(self, line: int, cause: str) -> None:
        super().__init__(cause)
        self.line = line


def column_name(name: str) -> str:
    """Returns a name in the form in which columns are compared: in lower case, with `_` for spaces and dashes."""
    visible = name.strip("\ufeff\u200b").strip()
    return re.sub(r"[\s_-]+", "_", visible.casefold())


def _header_name(value: str) -> str:
    """Returns the column's name for a value in a header, which may still have its quotes."""
    return column_name(value.strip().strip('"'))


def names_a_column(values: Iterable[str], prompt_columns: Collection[str]) -> bool:
    """Returns whether any of a row's values is the name of one of the prompt columns."""
    return any(_header_name(value) in prompt_columns for value in values)


def _is_blank(values: list[str]) -> bool:
    return not any(map(str.strip, values))


def _find_header(rows: Iterable[NumberedRow], prompt_columns: Collection[str]) -> NumberedRow | None:
    """Returns the header among a table's first rows, or None if they have none.

    It is the first row that names a prompt column. A title can do that too, but it stands alone above a wider header,
    so the first row with several values is tried before all others.
    """
    first_rows = list(itertools.islice(rows, _ROWS_SEARCHED_FOR_HEADER))
    candidates = [row for row in first_rows if names_a_column(row.values, prompt_columns)]
    first_wide_row = next(filter(_has_several_values, first_rows), None)
    if first_wide_row and first_wide_row in candidates and not _has_open_quote(first_wide_row):
        return first_wide_row
    return candidates[0] if candidates else None


def _has_several_values(row: NumberedRow) -> bool:
    filled = [value for value in row.values if value.strip()]
    return len(filled) > 1


def _has_open_quote(row: NumberedRow) -> bool:
    """Returns whether a value has a quote without its partner, as when one quoted value was split in two."""
    return any(value.count('"') % 2 == 1 for value in row.values)


def _no_header(source: CaseSource, line: int, first_row: str) -> InputError:
    return InputError(
        f"{source.path}:{line}: no header names one of the columns {', '.join(source.prompt_columns)}; "
        f"the first row is `{first_row[:80]}`. Add a header, or name your column with {source.advice.column_example}."
    )


def _note_rows_above_header(source: CaseSource, header_line: int, count: int) -> None:
    """Tells of the rows that are taken for a title, since they could be cases above one that looks like a header."""
    if count:
        source.note(f"{source.path}:{header_line}: this is read as the header, without {counted(count, 'row')} above.")


def _rows_by_column(source: CaseSource, rows: list[NumberedRow], advice: str = "") -> Iterator[PlacedRow]:
    """Yields the rows below the first, which is the header. `advice` ends the message for a row that is too wide."""
    header, *body = rows
    names = [_header_name(value) for value in header.values]
    for name in source.prompt_columns:
        if name and names.count(name) > 1:
            raise InputError(f"{source.path}:{header.line}: two columns are called `{name}`.")
    while names and not names[-1]:
        names.pop()
    repeated_header_lines = []
    for row in body:
        where = f"{source.path}:{row.line}"
        if not _is_blank(row.values[len(names) :]):
            raise InputError(f"{where}: this row has more values than the header.{advice}")
        values = row.values[: len(names)]
        # Files that were joined repeat their header. With one column, a case could just as well be that word.
        if len(names) > 1 and [_header_name(value) for value in values] == names:
            repeated_header_lines.append(row.line)
        else:
            yield where, TableRow(itertools.zip_longest(names, values, fillvalue=""))
    if repeated_header_lines:
        count = counted(len(repeated_header_lines), "such row")
        source.note(f"{source.path}:{repeated_header_lines[0]}: this row repeats the header. Skipped {count}.")


def read_sheets(path: Path) -> dict[str, list[NumberedRow]]:
    """Returns the rows of each sheet of an Excel workbook, by the sheet's name. Every value becomes text."""
    import openpyxl

    sheets = {}
    with path.open("rb") as file:
        for sheet in openpyxl.load_workbook(file, data_only=True).worksheets:
            rows = []
            for number, cells in enumerate(sheet.iter_rows(values_only=True), 1):
                values = ["" if cell is None else str(cell) for cell in cells]
                if not _is_blank(values):
                    rows.append(NumberedRow(number, values))
            sheets[sheet.title] = rows
    return sheets


def workbook_rows(source: CaseSource, sheets: dict[str, list[NumberedRow]]) -> Iterator[PlacedRow]:
    """Returns the rows of the first sheet that has a header."""
    headers = {}
    for name, rows in sheets.items():
        if header := _find_header(rows, source.prompt_columns):
            headers[name] = header
    if not headers:
        first_values = next((rows[0].values for rows in sheets.values() if rows), [])
        raise _no_header(source, 1, ", ".join(first_values))
    first_name, *other_names = headers
    if other_names:
        others = listed(f"`{name}`" for name in other_names)
        source.note(f"{source.path}: the sheet `{first_name}` is read, and not {others}.")
    rows = sheets[first_name]
    header_index = rows.index(headers[first_name])
    _note_rows_above_header(source, rows[header_index].line, header_index)
    return _rows_by_column(source, _cut_to_header(source, rows[header_index:]))


def _cut_to_header(source: CaseSource, rows: list[NumberedRow]) -> list[NumberedRow]:
    """Returns a sheet's rows without the cells to the right of its header. Unlike in CSV, those split no value."""
    width = max(number for number, name in enumerate(rows[0].values, 1) if name.strip())
    for row in rows:
        if not _is_blank(row.values[width:]):
            source.note(f"{source.path}:{row.line}: no use is made of the cells to the right of the header.")
            break
    return [NumberedRow(row.line, row.values[:width]) for row in rows]


def delimited_rows(source: CaseSource, text: str, file_format: str) -> Iterator[PlacedRow]:
    """Yields the rows of a CSV or TSV file. Its header tells the delimiter, and its format only breaks a tie."""
    if not text.strip():
        return
    header = _find_delimited_header(text, file_format, source.prompt_columns)
    if header is None:
        number, first_line = next(filled_lines(text))
        raise _no_header(source, number, first_line)
    all_rows = _split(text, header.delimiter, quoted=False)
    rows_above = list(itertools.takewhile(lambda row: row.line < header.line, all_rows))
    _note_rows_above_header(source, header.line, len(rows_above))
    rows = _rows_from_header(source, text, header)
    _note_white_space(source, rows, header)
    yield from _rows_by_column(source, rows, f" Quote those that hold {header.delimiter!r}.")


def _split(text: str, delimiter: str, *, quoted: bool, first_line: int = 1) -> Iterator[NumberedRow]:
    """Yields the rows of a text that starts on `first_line` of its file. Unless `quoted`, a quote is a character."""
    csv.field_size_limit(MAX_CASES_BYTES)
    reader = csv.reader(
        io.StringIO(text, newline=""),
        delimiter=delimiter,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        strict=True,
    )
    line = first_line
    try:
        for values in reader:
            if not _is_blank(values):
                yield NumberedRow(line, values)
            line = first_line + reader.line_num
    except csv.Error as error:
        raise _CsvSyntaxError(line, str(error)) from error


def _find_delimited_header(text: str, file_format: str, prompt_columns: Collection[str]) -> _TableHeader | None:
    """Tries each delimiter, and returns the likeliest header that any of them gives."""
    delimiters = "\t,;|" if file_format == "tsv" else ",;\t|"
    headers = []
    for delimiter in delimiters:
        if row := _find_header(_split(text, delimiter, quoted=False), prompt_columns):
            headers.append(_TableHeader(row.line, delimiter, len(row.values)))
    return min(headers, key=_header_rank, default=None)


def _header_rank(header: _TableHeader) -> tuple[bool, int, int]:
    """Sorts a header with several columns first, then the one that is higher up, then the wider one."""
    return header.width == 1, header.line, -header.width


def _rows_from_header(source: CaseSource, text: str, header: _TableHeader) -> list[NumberedRow]:
    """Returns the header's row and all below it, with quotes read as the file most likely means them."""
    if header.line > 1:
        text = LINE_END.split(text, maxsplit=header.line - 1)[-1]
    is_tsv = header.delimiter == "\t"
    unquoted_rows = list(_split(text, header.delimiter, quoted=False, first_line=header.line))
    try:
        rows = list(_split(text, header.delimiter, quoted=True, first_line=header.line))
    except _CsvSyntaxError as error:
        if is_tsv:
            # Many programs write TSV without quoting, and then a quote is only a character.
            return unquoted_rows
        advice = 'Inside a quoted value, write a quote as "".'
        raise InputError(f"{source.path}:{error.line}: not valid CSV: {error}. {advice}") from error

    line = _line_of_stray_quote(rows, unquoted_rows)
    if line is None:
        return rows
    where = f"{source.path}:{line}"
    if is_tsv:
        source.note(f"{where}: quotes are read as plain characters, since they would join whole rows into one value.")
        return unquoted_rows
    source.note(f'{where}: a quote joins lines that look like whole rows. If it is only a character, write "".')
    return rows


def _line_of_stray_quote(rows: list[NumberedRow], unquoted_rows: list[NumberedRow]) -> int | None:
    """Returns the first line that quotes change, if they join lines of which each is a whole row; or else None.

    In that case a quote at the start of a value has only happened to find a second one.
    """
    if len(unquoted_rows) <= len(rows):
        return None
    width = len(rows[0].values)
    if width == 1 or any(len(row.values) != width for row in unquoted_rows):
        return None
    for row, unquoted_row in zip(rows, unquoted_rows, strict=False):
        if row.values != unquoted_row.values:
            return row.line
    return None


def _note_white_space(source: CaseSource, rows: list[NumberedRow], header: _TableHeader) -> None:
    """Tells of white space that may only come from how the file was saved, since it is kept in the prompts."""
    for row in rows:
        if any("\r" in value for value in row.values):
            where = f"{source.path}:{row.line}"
            source.note(f"{where}: a value holds Windows line ends. They are kept, and change its tokens.")
            break
    later_names = rows[0].values[1:]
    if later_names and all(name.startswith(" ") for name in later_names):
        where = f"{source.path}:{header.line}"
        cause = f"a space follows each {header.delimiter!r}"
        source.note(f"{where}: {cause}. In a prompt it is kept, and changes the tokens.")
