"""Reads a case file that is JSON or JSON Lines, in the layouts that people, pandas and `datasets` write."""

import json
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from lora_parity.core.errors import InputError
from lora_parity.spec.case_source import CaseSource, PlacedRow
from lora_parity.spec.document import filled_lines
from lora_parity.spec.strict_json import parse_json
from lora_parity.spec.tables import column_name, names_a_column

#: A JSON file that is one object may have its list of cases under one of these keys.
_CASE_LIST_KEYS = ("data", "cases", "rows", "examples")

JsonObject = dict[str, Any]


def json_rows(source: CaseSource, text: str) -> Iterator[PlacedRow]:
    """Yields the rows of JSON or JSON Lines. The content tells which, since each turns up under the other's name."""
    path = source.path
    lines = list(filled_lines(text))
    if not lines:
        return
    first_number, first_line = lines[0]
    if len(lines) > 1 and _is_a_whole_row(first_line.strip()):
        advice = ' Write one object a line, like {"prompt": "..."}.'
        for number, line in lines:
            yield f"{path}:{number}", _parse_at(path, line, number, advice)
        return
    content = _parse_at(path, text, 1)
    if isinstance(content, dict):
        content = _unwrap(source, content)
    if not isinstance(content, list):
        yield f"{path}:{first_number}", content
        return
    for number, row in enumerate(content, 1):
        yield f"{path}: item {number}", row


def _is_a_whole_row(line: str) -> bool:
    """Returns whether a file's first line is a row of JSON Lines, and not the start of one long value."""
    if line.startswith("{"):
        return line.endswith("}")
    return not line.startswith("[")


def _parse_at(path: Path, text: str, first_line: int, advice: str = "") -> object:
    """Parses JSON that starts on `first_line` of a file. `advice` ends the message for wrong syntax."""
    try:
        return parse_json(text)
    except json.JSONDecodeError as error:
        where = f"{path}:{first_line + error.lineno - 1}"
        raise InputError(f"{where}: not valid JSON: {error.msg} at column {error.colno}.{advice}") from error
    except ValueError as error:
        raise InputError(f"{path}:{first_line}: {error}") from error


def _unwrap(source: CaseSource, content: JsonObject) -> list[Any] | JsonObject:
    """Returns the rows of a file that is one object, or that object if it is a single case."""
    if isinstance(content.get("columns"), list) and isinstance(content.get("data"), list):
        return _rows_of_split_table(source.path, content["columns"], content["data"])
    case_lists = [value for key, value in content.items() if column_name(key) in _CASE_LIST_KEYS]
    if len(case_lists) == 1 and isinstance(case_lists[0], list):
        return case_lists[0]
    if _is_a_list_for_each_column(content, source.prompt_columns):
        return _rows_of_split_table(source.path, list(content), _transposed(source.path, content))
    if _is_keyed_by_row(content, source.prompt_columns):
        return list(content.values())
    if content and all(isinstance(value, dict) for value in content.values()):
        return _rows_of_columns(content)
    return content


def _rows_of_split_table(path: Path, columns: list[object], rows: list[object]) -> list[JsonObject]:
    """Returns the rows of a table that has its header apart from its values, as pandas' `orient="split"` does."""
    names = [str(column) for column in columns]
    if len(set(names)) < len(names):
        raise InputError(f"{path}:1: two columns have the same name.")
    named_rows = []
    for number, values in enumerate(rows, 1):
        if isinstance(values, dict):
            named_rows.append(values)
        elif isinstance(values, list) and len(values) == len(names):
            named_rows.append(dict(zip(names, values, strict=True)))
        else:
            raise InputError(f"{path}: item {number}: it must be a list with one value for each of `columns`.")
    return named_rows


def _is_a_list_for_each_column(content: JsonObject, prompt_columns: Collection[str]) -> bool:
    """Returns whether an object is like `{"prompt": ["a", "b"]}`, which `Dataset.to_dict` gives."""
    if not all(isinstance(value, list) for value in content.values()):
        return False
    prompts = []
    for key, values in content.items():
        if column_name(key) in prompt_columns:
            prompts += values
    # Objects would be the messages of a single chat.
    return bool(prompts) and not any(isinstance(prompt, dict) for prompt in prompts)


def _transposed(path: Path, columns: dict[str, list[object]]) -> list[object]:
    if len({len(values) for values in columns.values()}) > 1:
        raise InputError(f"{path}:1: it has a list for each column, and these differ in length.")
    return [list(values) for values in zip(*columns.values(), strict=True)]


def _is_keyed_by_row(content: JsonObject, prompt_columns: Collection[str]) -> bool:
    """Returns whether each key is a row's label, as pandas writes a Series, or a table with `orient="index"`."""
    if not content or names_a_column(content, prompt_columns):
        return False
    if all(key.isdecimal() for key in content):
        return True
    return all(isinstance(row, dict) and names_a_column(row, prompt_columns) for row in content.values())


def _rows_of_columns(columns: dict[str, JsonObject]) -> list[JsonObject]:
    """Returns the rows of a table that pandas wrote in its default way: by column, and then by each row's label."""
    rows: dict[str, JsonObject] = {}
    for column, values in columns.items():
        for label, value in values.items():
            rows.setdefault(label, {})[column] = value
    return list(rows.values())
