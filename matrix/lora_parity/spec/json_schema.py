"""The spec's JSON Schema. pydantic describes the values as they end up, and this as they may be written."""

from __future__ import annotations

from typing import Any

from lora_parity.spec.schema import ENGINES, SpecFile

#: The sections that may be written as their main value alone.
SHORT = {"Adapter": "path", "CasesSection": "path", "StressSection": "cases"}
#: An editor reads 4.40 and `on` as a number and a truth value.
SCALAR = ["string", "number", "boolean"]


def json_schema() -> dict[str, Any]:
    schema: dict[str, Any] = _as_written(SpecFile.model_json_schema())
    sections = schema["$defs"]
    for name, main in SHORT.items():
        sections[name] = {"anyOf": [sections[name], sections[name]["properties"][main]]}
    sections["StressSection"]["anyOf"].append({"const": False})
    engine = {"anyOf": [{"enum": [*ENGINES, "transformers", "peft"]}, {"type": "string", "pattern": r"\.py$"}]}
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
