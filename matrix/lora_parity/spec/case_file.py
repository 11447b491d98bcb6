"""Makes a case of each row of the user's case file.

The functions for one row raise ValueError, to which `read_cases` adds the row's place in the file.
"""

import json
import random
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lora_parity.core.errors import InputError, unknown
from lora_parity.core.text import some
from lora_parity.spec.case_source import SPEC_ADVICE, Advice, CaseSource, Note
from lora_parity.spec.cases import Case
from lora_parity.spec.prompts import PROMPT_COLUMNS, CasePrompt, Row, answer_text, nonempty_text, prompt_of
from lora_parity.spec.rows import read_rows
from lora_parity.spec.schema import CasesSection
from lora_parity.spec.strict_json import parse_json
from lora_parity.spec.tables import TableRow, column_name

#: Training data has the answer that it teaches in one of these columns.
_TARGET_COLUMNS = ("output", "completion", "response", "label")
#: In a template, this matches a doubled brace or a column's name in braces.
_PLACEHOLDER = re.compile(r"\{\{|\}\}|\{(?P<column>[^{}]+)\}")


def read_cases(
    path: Path,
    section: CasesSection | None = None,
    *,
    targets: bool = False,
    note: Note = str,
    advice: Advice = SPEC_ADVICE,
) -> list[Case]:
    """Returns all of a file's cases, or raises InputError. `note` is called with what the user should know.

    With `targets`, what a row was to train the model on counts as its expected answer.
    """
    section = section or CasesSection(path=str(path))
    column_of_part = {part: column_name(name) for part, name in section.columns if name}
    prompt_columns = _prompt_columns(path, section.template, column_of_part, advice)
    source = CaseSource(path, prompt_columns, advice, note)
    cases: dict[str, Case] = {}
    # This is a set that keeps its order.
    unused_columns: dict[str, None] = {}
    for where, raw_row in read_rows(source, section.format, section.encoding):
        try:
            row = _as_row(raw_row, column_of_part, prompt_columns)
            case = _make_case(row, section.template, f"case-{len(cases) + 1}", advice, targets=targets)
        except ValueError as error:
            raise InputError(f"{where}: {error}") from error
        if case.id in cases:
            raise InputError(f"{where}: the id `{case.id}` is used twice.")
        cases[case.id] = case
        for name in row.unused():
            if name not in column_of_part.values():
                unused_columns[name] = None
    if not cases:
        raise InputError(f"{path}:1: this file holds no case.")
    if unused_columns:
        names = some([f"`{name}`" for name in unused_columns], 8)
        note(f"{path}: no use is made of {names}. {advice.template} can put a column into the prompt.")
    return list(cases.values())


def sample(cases: list[Case], most: int) -> list[Case]:
    """Returns at most `most` of the cases, the same ones each time, in the file's order."""
    generator = random.Random(0)
    # random() is the one method whose sequence Python promises to keep.
    shuffled_indexes = sorted(range(len(cases)), key=lambda _: generator.random())
    return [cases[index] for index in sorted(shuffled_indexes[:most])]


def _prompt_columns(path: Path, template: str | None, column_of_part: dict[str, str], advice: Advice) -> Sequence[str]:
    """Returns the columns that a prompt can come from. A table's header is known by them."""
    if template:
        columns = [column_name(match["column"]) for match in _PLACEHOLDER.finditer(template) if match["column"]]
        if not columns:
            raise InputError(f"{path}:1: {advice.template} names no column. Write one in braces, like {{text}}.")
        return columns
    columns = [column_of_part[part] for part in ("prompt", "messages") if part in column_of_part]
    return columns or PROMPT_COLUMNS


def _as_row(raw_row: object, column_of_part: dict[str, str], prompt_columns: Sequence[str]) -> Row:
    """Returns a row's values by column. Those that the spec's `columns` names are under their part's name as well.

    A row that is only text counts as the first of the prompt columns.
    """
    if isinstance(raw_row, str):
        raw_row = {prompt_columns[0]: raw_row}
    if not isinstance(raw_row, dict):
        raise ValueError('a case is one object, like {"prompt": "..."}.')
    by_column = {column_name(key): value for key, value in raw_row.items()}
    if len(by_column) < len(raw_row):
        raise ValueError("two of its keys differ only in letter case or spaces.")
    for column in column_of_part.values():
        if column not in by_column:
            raise ValueError(unknown("column", column, by_column))

    row = Row(by_column)
    if "prompt" in column_of_part or "messages" in column_of_part:
        # The spec says where the prompt is, so the file's own columns of these names must not count.
        row["prompt"] = None
        row["messages"] = None
    for column, value in by_column.items():
        for part, named_column in column_of_part.items():
            if named_column == column:
                row[part] = value
    if isinstance(raw_row, TableRow):
        _parse_table_values(row)
    return row


def _parse_table_values(row: Row) -> None:
    """Changes a table's row, which has only text, into what JSON would have: lists, and None for a blank."""
    for column in ("messages", "conversations", "choices", "history"):
        if column not in row:
            continue
        try:
            row[column] = parse_json(row[column]) if row[column] else None
        except json.JSONDecodeError as error:
            raise ValueError(f"`{column}` must be written as a JSON list: {error.msg}.") from error
    for column in ("id", "expected", "answer"):
        if column in row:
            row[column] = row[column].strip() or None
    if row.get("messages") and not row.get("prompt"):
        row["prompt"] = None


def _make_case(row: Row, template: str | None, default_id: str, advice: Advice, *, targets: bool) -> Case:
    prompt: CasePrompt
    if template:
        prompt = _fill_in(template, row, advice)
        last_answer = None
    else:
        prompt, last_answer = prompt_of(row, advice)
    target = _training_target(row, last_answer)

    expected = row.take("expected")
    if expected is None:
        if "question" in row and "answer" in row:
            # GSM8K and MMLU have these names.
            expected = row.take("answer")
        elif targets:
            expected = target

    row_id = row.take("id")
    case_id = default_id if row_id is None else str(row_id)
    case = Case(case_id, prompt, answer_text(expected), _choices(row.take("choices")))
    try:
        json.dumps(vars(case), ensure_ascii=False, allow_nan=False).encode()
    except UnicodeEncodeError as error:
        raise ValueError("this case holds half of a surrogate pair, which no tokenizer accepts.") from error
    return case


def _training_target(row: Row, last_answer: str | None) -> Any:
    """Returns what a row was to train the model on: the answer that ends its conversation, or else a target column."""
    # All of these columns are taken, so that none is reported as unused.
    values = [row.take(column) for column in _TARGET_COLUMNS]
    if last_answer is not None:
        return last_answer
    for value in values:
        if value not in (None, ""):
            return answer_text(value)
    return None


def _fill_in(template: str, row: Row, advice: Advice) -> str:
    """Returns the template with the row's value in place of each `{column}`."""

    def replacement(placeholder: re.Match[str]) -> str:
        if placeholder["column"] is None:
            doubled_brace = placeholder[0]
            return doubled_brace[0]
        column = column_name(placeholder["column"])
        if column not in row:
            raise ValueError(f"{advice.template}: {unknown('column', column, row)} A brace itself is written twice.")
        value = row.take(column)
        if isinstance(value, dict | list):
            raise ValueError(f"{advice.template} takes text and numbers, and `{column}` is neither.")
        return "" if value is None else str(value)

    return nonempty_text("template", _PLACEHOLDER.sub(replacement, template))


def _choices(value: object) -> list[str] | None:
    if value is None:
        return None
    if not isinstance(value, list) or len(value) < 2 or not all(map(_can_be_a_choice, value)):
        raise ValueError("`choices` must be a list of at least two texts, none of them empty.")
    return [str(choice) for choice in value]


def _can_be_a_choice(value: object) -> bool:
    # `isinstance` would take a truth value for a number.
    return type(value) in (str, int, float) and value != ""
