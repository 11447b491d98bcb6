"""Holds a spec against its schema. It puts the first mistake into words, and gives editors a JSON Schema."""

from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError
from pydantic.json_schema import JsonSchemaValue
from pydantic_core import ErrorDetails

from lora_parity.core.engines import ENGINES
from lora_parity.core.errors import InputError
from lora_parity.spec.document import Document
from lora_parity.spec.schema import UNKNOWN_KEY, SpecFile

#: For each of pydantic's errors about a value's type, this says what the value should have been.
_EXPECTED_KINDS = {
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
#: A wrong value of these types is described in a message, and any other is quoted.
_ACTUAL_KINDS: dict[type, str] = {dict: "a mapping", list: "a list", type(None): "empty"}

#: These sections may be written as the value of their main key alone.
_MAIN_KEYS = {"AdapterSection": "path", "CasesSection": "path", "StressSection": "cases"}
#: Text may have any of these types, since an editor reads 4.40 as a number and `on` as a truth value.
_SCALAR_TYPES = ["string", "number", "boolean"]


def validate(document: Document, overrides: Mapping[str, object]) -> SpecFile:
    """Returns the document as a `SpecFile`, or raises InputError for its first mistake.

    `overrides` come from the command line, and replace the document's keys unless they are None.
    """
    overrides = {key: value for key, value in overrides.items() if value is not None}
    if not isinstance(document.data, dict):
        cause = "a spec is a mapping with `model`, `cases` and `reference`. `lora-parity init` writes one."
        raise document.error((), cause)
    try:
        return SpecFile.model_validate(document.data | overrides)
    except ValidationError as error:
        mistake = error.errors()[0]
        cause = _in_words(mistake, document)
        place = mistake["loc"]
        if mistake["type"] == UNKNOWN_KEY:
            place = (*place, mistake["ctx"]["key"])
        if place and place[0] in overrides:
            # The value is not from the file, so it has no line.
            raise InputError(cause) from error
        raise document.error(place, cause) from error


def _in_words(mistake: ErrorDetails, document: Document) -> str:
    """Returns one of pydantic's errors as a sentence for the user."""
    error_type = mistake["type"]
    if error_type == UNKNOWN_KEY:
        return str(mistake["ctx"]["cause"])
    if error_type == "value_error":
        return str(mistake["ctx"]["error"])
    place = mistake["loc"]
    key = _innermost_key(place)
    if error_type == "missing":
        return f"`{key}` is missing."
    if error_type in _EXPECTED_KINDS:
        # pydantic also gives an index to a single value on an axis, for which the document has no list.
        is_list_item = isinstance(place[-1], int) and place in document.lines
        what = f"each item of `{key}`" if is_list_item else f"`{key}`"
        actual = _ACTUAL_KINDS.get(type(mistake["input"])) or repr(mistake["input"])
        return f"{what} must be {_EXPECTED_KINDS[error_type]}, but is {actual}."
    message = mistake["msg"]
    return f"`{key}`: {message[0].lower()}{message[1:]}."


def _innermost_key(place: tuple[str | int, ...]) -> str:
    """Returns the last key on the way to a value. pydantic adds "bool" there for that member of a union."""
    for part in reversed(place):
        if isinstance(part, str) and part != "bool":
            return part
    return ""


def json_schema() -> dict[str, Any]:
    """Returns the JSON Schema of a spec as people write it, with all of its short forms."""
    schema: JsonSchemaValue = _as_written(SpecFile.model_json_schema())
    sections = schema["$defs"]
    for name, main_key in _MAIN_KEYS.items():
        section = sections[name]
        sections[name] = {"anyOf": [section, section["properties"][main_key]]}
    sections["StressSection"]["anyOf"].append({"const": False})
    for name in ("Axes", "Entry"):
        sections[name]["properties"]["engine"] = _one_or_more(_engine_schema())
    schema["properties"]["cache_limit"] = {"anyOf": [{"type": "string", "examples": ["40GB"]}, {"const": 0}]}
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", "title": "A lora-parity spec", **schema}


def _engine_schema() -> JsonSchemaValue:
    names = list(ENGINES)
    for engine in ENGINES.values():
        names.extend(engine.aliases)
    script = {"type": "string", "pattern": r"\.py$"}
    return {"anyOf": [{"enum": names}, script]}


def _one_or_more(item: JsonSchemaValue) -> JsonSchemaValue:
    return {"anyOf": [item, {"type": "array", "items": item}]}


def _as_written(node: Any) -> Any:
    """Returns a part of pydantic's schema, changed to describe values as they are written and not as they are read."""
    if isinstance(node, list):
        return [_as_written(item) for item in node]
    if not isinstance(node, dict):
        return node
    schema = {key: _as_written(value) for key, value in node.items() if key not in ("title", "propertyNames")}
    if "default" in schema:
        default = schema["default"]
        if not default and default is not False:
            del schema["default"]
    if schema.get("type") == "string" and "const" not in schema:
        schema["type"] = _SCALAR_TYPES
    if schema.get("type") == "array" and "$ref" not in schema["items"]:
        return _one_or_more(schema["items"])
    if "properties" in schema:
        schema["additionalProperties"] = False
    return schema
