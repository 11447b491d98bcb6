"""Holds a document against the schema, and words the first mistake."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from lora_parity.errors import InputError
from lora_parity.spec.document import Document
from lora_parity.spec.schema import SpecFile

_EXPECTED = {
    "string_type": "text",
    "list_type": "a list",
    "dict_type": "a mapping",
    "model_type": "a mapping",
    "int_parsing": "a whole number",
    "int_type": "a whole number",
    "float_parsing": "a number",
    "float_type": "a number",
    "bool_parsing": "true or false",
    "bool_type": "true or false",
}


def validate(document: Document, overrides: Mapping[str, Any]) -> SpecFile:
    """`overrides` are from the command line. Those that are None are left out."""
    given = {key: value for key, value in overrides.items() if value is not None}
    if not isinstance(document.data, dict):
        raise document.error(
            (), "a spec is a mapping with `model`, `cases` and `reference`. `lora-parity init` writes one."
        )
    try:
        return SpecFile.model_validate(document.data | given)
    except ValidationError as invalid:
        error = invalid.errors()[0]
        place, context = error["loc"], error.get("ctx", {})
        name = next((part for part in reversed(place) if isinstance(part, str) and part != "bool"), "")
        if error["type"] == "key":
            place, cause = (*place, context["key"]), context["cause"]
        elif error["type"] == "value_error":
            cause = str(context["error"])
        elif error["type"] == "missing":
            cause = f"`{name}` is missing."
        elif error["type"] in _EXPECTED:
            found = {dict: "a mapping", list: "a list", type(None): "empty"}.get(type(error["input"]))
            subject = (
                f"each item of `{name}`" if isinstance(place[-1], int) and place in document.lines else f"`{name}`"
            )
            cause = f"{subject} must be {_EXPECTED[error['type']]}, but is {found or repr(error['input'])}."
        else:
            cause = f"`{name}`: {error['msg'][0].lower()}{error['msg'][1:]}."
        if place and place[0] in given:
            raise InputError(cause) from invalid
        raise document.error(place, cause) from invalid
