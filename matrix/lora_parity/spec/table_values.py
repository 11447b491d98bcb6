"""Changes a table's row, which has only text, into what JSON would have: lists, mappings, and None for a blank."""

import contextlib
import json
import re
from typing import Any

from lora_parity.spec.choices import ANSWER_COLUMNS, UntypedNumber, is_a_whole_number
from lora_parity.spec.image_parts import IMAGE_COLUMNS
from lora_parity.spec.prompts import Row, is_a_chat
from lora_parity.spec.python_repr import parse_repr
from lora_parity.spec.strict_json import parse_json

#: These columns never hold plain text.
_CHAT_COLUMNS = ("messages", "conversations", "history", "tools", "chat_template_kwargs")
#: These hold text or a list of messages.
_PROMPT_COLUMNS = ("prompt", "input")
_TARGET_COLUMNS = ("completion", "output", "response")
_LIST_OF_OBJECTS = re.compile(r"\s*\[\s*\{")


def parse_answer_values(row: Row) -> None:
    """Parses a row's id, choices and answers in place."""
    _parse_column(row, "choices")
    for column in _TARGET_COLUMNS:
        _parse_if_a_chat(row, column)
    for column in ("id", *ANSWER_COLUMNS):
        if column in row:
            row[column] = row[column].strip() or None
    for column in (*ANSWER_COLUMNS, *_TARGET_COLUMNS, "label"):
        if is_a_whole_number(row.get(column)):
            row[column] = UntypedNumber(row[column])


def parse_prompt_values(row: Row) -> None:
    """Parses the parts of a row's chat in place."""
    for column in _CHAT_COLUMNS:
        _parse_column(row, column)
    for column in _PROMPT_COLUMNS:
        _parse_if_a_chat(row, column)


def parse_image_values(row: Row) -> None:
    """Parses a row's list of images in place. Anything else there is one image's name."""
    for column in IMAGE_COLUMNS:
        if row.get(column, "").lstrip().startswith(("[", "{")):
            with contextlib.suppress(ValueError):
                row[column] = _parse(row[column])


def looks_like_a_list(value: object) -> bool:
    """Returns whether a value is a text that could be a list of answers, as well as an answer that is a list."""
    if not isinstance(value, str) or not value.startswith("["):
        return False
    try:
        items = _parse(value)
    except ValueError:
        return False
    return isinstance(items, list) and all(isinstance(item, str | int | float) for item in items)


def _parse_column(row: Row, column: str) -> None:
    text = row.get(column)
    if text is None:
        return
    try:
        row[column] = _parse(text) if text.strip() else None
    except json.JSONDecodeError as error:
        kind = "object" if column == "chat_template_kwargs" else "list"
        cause = f"`{column}` must be written as a JSON {kind}, or in full as Python prints one: {error.msg}."
        raise ValueError(cause) from error


def _parse_if_a_chat(row: Row, column: str) -> None:
    text = row.get(column)
    if text and _LIST_OF_OBJECTS.match(text):
        with contextlib.suppress(ValueError):
            value = _parse(text)
            if is_a_chat(value):
                row[column] = value


def _parse(text: str) -> Any:
    """Returns a value that is written as JSON, or as Python prints it. If it is neither, JSON's error is raised."""
    try:
        return parse_json(text)
    except json.JSONDecodeError:
        with contextlib.suppress(ValueError):
            return parse_repr(text)
        raise
