"""Turns a matrix and its evidence into the text of their files, with secrets scrubbed."""

import json
from collections.abc import Sequence
from typing import Any

from lora_parity.results.cells import Cell
from lora_parity.results.model import Matrix
from lora_parity.results.scrubbing import Scrubber

#: The keys of a record that hold what the model made of the cases, which must stay whole to be of use.
_MODEL_OUTPUT = ("items", "pieces")


def scrubbed_cell(scrubber: Scrubber, cell: Cell) -> tuple[Cell, str]:
    """Returns the cell without secrets, and its line of JSON.

    Scrubbing is slow, so it is only done if the JSON looks as if it needed that.
    """
    line = _as_json(cell.to_json())
    if scrubber.suspects(line):
        cell = scrubber.value(cell)
        line = _as_json(cell.to_json())
    return cell, line


def scrubbed_evidence(scrubber: Scrubber, name: str, text: str) -> str:
    """Returns the text of a lock, a log or a record without secrets. The model's output in a record is left alone."""
    if not scrubber.suspects(text):
        return text
    record = _json_object_in(text) if name.endswith(".json") else None
    if record is None:
        return scrubber.text(text)
    for key, value in record.items():
        if key not in _MODEL_OUTPUT:
            record[key] = scrubber.value(value)
    return json.dumps(record)


def matrix_text(matrix: Matrix, cell_lines: Sequence[str]) -> str:
    """Returns the text of matrix.json, with these lines of JSON as its cells.

    Each cell, boundary or other item of a list has one line, which suits both version control and a large matrix.
    """
    entries = []
    for key, value in matrix.to_json().items():
        if key == "cells":
            text = _list_text(cell_lines)
        elif isinstance(value, list):
            text = _list_text([_as_json(item) for item in value])
        else:
            text = _as_json(value)
        entries.append(f"{_as_json(key)}: {text}")
    return "{\n " + ",\n ".join(entries) + "\n}\n"


def _list_text(lines: Sequence[str]) -> str:
    if not lines:
        return "[]"
    return "[\n  " + ",\n  ".join(lines) + "\n ]"


def _as_json(value: Any) -> str:
    return json.dumps(value, allow_nan=False, check_circular=False)


def _json_object_in(text: str) -> dict[str, Any] | None:
    """Returns the object that a text holds as JSON, or None if it holds anything else."""
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None
