"""Parses the JSON in a case file. It refuses a key that is given twice, and nesting that is too deep to handle."""

import json
from typing import Any

from lora_parity.spec.document import MAX_DEPTH

_TOO_DEEP = f"a case may be nested {MAX_DEPTH} deep; this is deeper."


def parse_json(text: str) -> Any:
    """Returns the value of a JSON text. Raises ValueError, which is a `json.JSONDecodeError` for wrong syntax."""
    try:
        value = json.loads(text, object_pairs_hook=_object_with_unique_keys, parse_constant=_constant)
    except RecursionError as error:
        raise ValueError(_TOO_DEEP) from error
    _check_depth(value)
    return value


def _object_with_unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping = {}
    for key, value in pairs:
        if key in mapping:
            raise ValueError(f"`{key}` is given twice in one object.")
        mapping[key] = value
    return mapping


def _constant(name: str) -> str | None:
    """Returns None for NaN, which pandas writes for an empty value. An infinity stays text."""
    return None if name == "NaN" else name


def _check_depth(value: object) -> None:
    level = [value]
    for _ in range(MAX_DEPTH):
        next_level: list[object] = []
        for item in level:
            if isinstance(item, dict):
                next_level.extend(item.values())
            elif isinstance(item, list):
                next_level.extend(item)
        if not next_level:
            return
        level = next_level
    raise ValueError(_TOO_DEEP)
