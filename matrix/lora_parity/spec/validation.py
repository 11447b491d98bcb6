"""Holds a spec against its schema: here, with the first mistake in words, or in an editor, as JSON Schema."""

from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from lora_parity.core.engines import ENGINES
from lora_parity.core.errors import InputError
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


#: The sections that may be written as their main value alone.
SHORT = {"AdapterSection": "path", "CasesSection": "path", "StressSection": "cases"}
#: An editor reads 4.40 and `on` as a number and a truth value.
SCALAR = ["string", "number", "boolean"]


def json_schema() -> dict[str, Any]:
    schema: dict[str, Any] = _as_written(SpecFile.model_json_schema())
    sections = schema["$defs"]
    for name, main in SHORT.items():
        sections[name] = {"anyOf": [sections[name], sections[name]["properties"][main]]}
    sections["StressSection"]["anyOf"].append({"const": False})
    names = [*ENGINES, *(alias for row in ENGINES.values() for alias in row.aliases)]
    engine = {"anyOf": [{"enum": names}, {"type": "string", "pattern": r"\.py$"}]}
    for name in ("Axes", "Entry"):
        sections[name]["properties"]["engine"] = _one_or_more(engine)
    schema["properties"]["cache_limit"] = {"anyOf": [{"type": "string", "examples": ["40GB"]}, {"const": 0}]}
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", "title": "A lora-parity spec", **schema}


def _one_or_more(item: dict[str, Any]) -> dict[str, Any]:
    return {"anyOf": [item, {"type": "array", "items": item}]}


def _as_written(schema: Any) -> Any:
    if isinstance(schema, list):
        return list(map(_as_written, schema))
    if not isinstance(schema, dict):
        return schema
    found = {key: _as_written(value) for key, value in schema.items() if key not in ("title", "propertyNames")}
    if "default" in found and not found["default"] and found["default"] is not False:
        del found["default"]
    if found.get("type") == "string" and "const" not in found:
        found["type"] = SCALAR
    if found.get("type") == "array" and "$ref" not in found["items"]:
        return _one_or_more(found["items"])
    return found | {"additionalProperties": False} if "properties" in found else found
