"""Makes a case of each row of the user's case file.

The functions for one row raise ValueError, to which `read_cases` adds the row's place in the file.
"""

import dataclasses
import json
import random
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lora_parity.core.errors import InputError, unknown
from lora_parity.core.text import counted, some
from lora_parity.spec.case_source import SPEC_ADVICE, Advice, CaseSource, Note
from lora_parity.spec.cases import Case
from lora_parity.spec.choices import lift_nested_choices, read_choices
from lora_parity.spec.image_parts import IMAGE_COLUMNS, with_images_placed
from lora_parity.spec.images import CaseImage
from lora_parity.spec.prompts import PROMPT_COLUMNS, CasePrompt, Row, answer_text, is_empty, misspelt_roles, prompt_of
from lora_parity.spec.rows import read_rows
from lora_parity.spec.schema import CasesSection
from lora_parity.spec.table_values import (
    looks_like_a_list,
    parse_answer_values,
    parse_image_values,
    parse_prompt_values,
)
from lora_parity.spec.tables import TableRow, column_name

#: Training data has the answer that it teaches in one of these columns.
_TARGET_COLUMNS = ("output", "completion", "response", "label")
#: pandas writes its row numbers under these names, and they need no note.
_INDEX_COLUMN = re.compile(r"|index|unnamed:_[\d.]+|_index_level_\d+_")
#: In a template, this matches a doubled brace or a column's name in braces.
_PLACEHOLDER = re.compile(r"\{\{|\}\}|\{(?P<column>[^{}]+)\}")


def read_cases(
    path: Path,
    section: CasesSection | None = None,
    *,
    targets: bool = False,
    note: Note = str,
    advice: Advice = SPEC_ADVICE,
    on_unused: Note = str,
) -> list[Case]:
    """Returns all of a file's cases, or raises InputError. `note` is called with what the user should know.

    With `targets`, what a row was to train the model on counts as its expected answer. `on_unused` is called with the
    name of each column that holds something and is not used.
    """
    section = section or CasesSection(path=str(path))
    column_of_part = {part: column_name(name) for part, name in section.columns if name}
    prompt_columns = _prompt_columns(path, section.template, column_of_part, advice)
    source = CaseSource(path, prompt_columns, advice, note)
    cases: list[Case] = []
    empty_row_places = []
    first_place_by_doubt: dict[str, str] = {}
    # This is a set that keeps its order.
    unused_columns: dict[str, None] = {}
    for where, raw_row in read_rows(source, section.format, section.encoding):
        try:
            row = _as_row(raw_row, section.template, column_of_part, prompt_columns)
            if _has_an_empty_prompt(row, prompt_columns):
                empty_row_places.append(where)
                continue
            case = _make_case(row, section.template, f"case-{len(cases) + 1}", advice, targets=targets)
            cases.append(_with_images(case, row, path.parent, where, reads_column=section.images != "none"))
        except ValueError as error:
            raise InputError(f"{where}: {error}") from error
        for doubt in _doubts(cases[-1], in_a_table=isinstance(raw_row, TableRow)):
            first_place_by_doubt.setdefault(doubt, where)
        for name in row.unused():
            if name not in column_of_part.values() and not _INDEX_COLUMN.fullmatch(name):
                unused_columns[name] = None

    if empty_row_places and not cases:
        raise InputError(f"{empty_row_places[0]}: the prompt is empty in every row, so this file holds no case.")
    if not cases:
        raise InputError(f"{path}:1: this file holds no case.")
    if empty_row_places:
        note(f"{empty_row_places[0]}: the prompt is empty. Skipped {counted(len(empty_row_places), 'such row')}.")
    for doubt, where in first_place_by_doubt.items():
        note(f"{where}: {doubt}")
    for name in unused_columns:
        on_unused(name)
    if unused_columns:
        names = some([f"`{name}`" for name in unused_columns], 8)
        note(f"{path}: no use is made of {names}. {advice.template} can put a column into the prompt.")
    return _with_unique_ids(source, cases)


def _doubts(case: Case, *, in_a_table: bool) -> list[str]:
    """Returns a sentence for each part of a case that is read as it stands, though it may be meant otherwise."""
    doubts = []
    for role in misspelt_roles(case.prompt):
        doubts.append(f"the role `{role}` is kept as it is written. A chat template may leave such a message out.")
    if in_a_table and looks_like_a_list(case.expected):
        doubts.append("the answer is read as one text, with its brackets. For several right answers, use JSONL.")
    return doubts


def _with_unique_ids(source: CaseSource, cases: list[Case]) -> list[Case]:
    """Returns the cases with a number after each id that an earlier one has. A new id is none of the file's own."""
    taken_ids = {case.id for case in cases}
    last_number_by_id: dict[str, int] = {}
    unique_cases = []
    renamings = []
    for case in cases:
        if case.id not in last_number_by_id:
            last_number_by_id[case.id] = 1
            unique_cases.append(case)
            continue
        new_id = case.id
        while new_id in taken_ids:
            last_number_by_id[case.id] += 1
            new_id = f"{case.id}-{last_number_by_id[case.id]}"
        taken_ids.add(new_id)
        unique_cases.append(dataclasses.replace(case, id=new_id))
        renamings.append(f"`{new_id}`")
    if renamings:
        source.note(f"{source.path}: ids are repeated, so the later cases get a number: {some(renamings, 3)}.")
    return unique_cases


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


def _as_row(
    raw_row: object, template: str | None, column_of_part: dict[str, str], prompt_columns: Sequence[str]
) -> Row:
    """Returns a row's values by column. Those that the user has named are under their part's name as well.

    A row that is only text counts as the first of the prompt columns.
    """
    if raw_row is None or raw_row == {}:
        return Row({})
    if isinstance(raw_row, str):
        raw_row = {prompt_columns[0]: raw_row}
    if isinstance(raw_row, list):
        raise ValueError('a case is one object, like {"prompt": "..."}. The values of a list have no column names.')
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
        # The user says where the prompt is, so the file's own columns of these names must not count.
        row["prompt"] = None
        row["messages"] = None
        row["conversations"] = None
    for column, value in by_column.items():
        for part, named_column in column_of_part.items():
            if named_column == column:
                row[part] = value
    if isinstance(raw_row, TableRow):
        parse_answer_values(row)
        parse_image_values(row)
        if not template:
            parse_prompt_values(row)
    lift_nested_choices(row)
    return row


def _has_an_empty_prompt(row: Row, prompt_columns: Sequence[str]) -> bool:
    """Returns whether nothing is where a row's prompt belongs. A row that has only other columns is an error."""
    values = [row[column] for column in prompt_columns if column in row]
    return all(map(is_empty, values or row.values()))


def _make_case(row: Row, template: str | None, default_id: str, advice: Advice, *, targets: bool) -> Case:
    prompt: CasePrompt
    if template:
        prompt = _fill_in(template, row, advice)
        last_answer = None
    else:
        prompt, last_answer = prompt_of(row, advice)
    target = _training_target(row, last_answer)

    expected = _stated_answer(row)
    if expected is None and targets:
        expected = target
    expected = answer_text(expected)
    choices = read_choices(row.take("choices"))
    if choices and expected is not None:
        expected = choices.resolve_label(expected)

    row_id = row.take("id")
    case_id = default_id if is_empty(row_id) else str(row_id)
    case = Case(case_id, prompt, expected, choices.texts if choices else None)
    try:
        json.dumps(vars(case), ensure_ascii=False, allow_nan=False).encode()
    except UnicodeEncodeError as error:
        raise ValueError("this case holds half of a surrogate pair, which no tokenizer accepts.") from error
    return case


def _with_images(case: Case, row: Row, folder: Path, where: str, *, reads_column: bool) -> Case:
    """Returns the case with the images that its messages name, or that its row has in a column."""
    in_column: list[object] = []
    for column in IMAGE_COLUMNS if reads_column else ():
        value = row.take(column)
        given = value if isinstance(value, list) else [value]
        in_column = in_column or [name for name in given if not _is_no_image(name)]
    prompt, names = with_images_placed(case.prompt, in_column)
    if not names:
        return case
    images = tuple(CaseImage.named(name, folder, where) for name in names)
    return dataclasses.replace(case, prompt=prompt, images=images)


def _is_no_image(value: object) -> bool:
    """Returns whether a row has nothing in an image's place. Arrow may give it an object whose values are all null."""
    if isinstance(value, dict):
        return all(map(is_empty, value.values()))
    return is_empty(value.strip() if isinstance(value, str) else value)


def _stated_answer(row: Row) -> Any:
    """Returns the right answer that a row gives for its prompt, or None."""
    columns = ["expected", "answerkey", "answer_key"]
    if "question" in row or "choices" in row:
        # GSM8K and MMLU have this name.
        columns.append("answer")
    for column in columns:
        answer = row.take(column)
        if answer not in (None, ""):
            return answer
    return None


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

    return _PLACEHOLDER.sub(replacement, template)
