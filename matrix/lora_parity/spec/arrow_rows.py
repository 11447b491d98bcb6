"""Reads the rows of a Parquet or Arrow file, with the types that JSON has."""

import base64
import json
from pathlib import Path
from typing import Any

from lora_parity.spec.image_parts import IMAGE_COLUMNS
from lora_parity.spec.strict_json import parse_json

#: Arrow's file format starts with this. Its stream format, which `datasets` saves, does not.
_ARROW_FILE_MAGIC = b"ARROW1"


def read_arrow_rows(path: Path, file_format: str) -> list[dict[str, Any]]:
    """Returns the rows of a file whose format is parquet or arrow."""
    import pyarrow.ipc
    import pyarrow.parquet

    if file_format == "parquet":
        table = pyarrow.parquet.read_table(path)
    else:
        content = path.read_bytes()
        open_reader = pyarrow.ipc.open_file if content.startswith(_ARROW_FILE_MAGIC) else pyarrow.ipc.open_stream
        table = open_reader(content).read_all()
    row_type = pyarrow.struct(list(table.schema))
    rows = [_as_json_value(row, row_type) for row in table.to_pylist()]
    # On the way through JSON, dates and bytes become text.
    return list(parse_json(json.dumps(rows, default=str)))


def _as_json_value(value: Any, arrow_type: Any) -> Any:
    """Returns a value with its maps as objects, and with what `datasets` has stored as JSON in a text parsed."""
    import pyarrow.types

    if value is None:
        return None
    if getattr(arrow_type, "extension_name", None) == "arrow.json":
        return parse_json(value)
    if pyarrow.types.is_struct(arrow_type):
        return {field.name: _field_value(value[field.name], field) for field in arrow_type}
    if pyarrow.types.is_map(arrow_type):
        return {key: _as_json_value(item, arrow_type.item_type) for key, item in value}
    if isinstance(value, list) and hasattr(arrow_type, "value_type"):
        return [_as_json_value(item, arrow_type.value_type) for item in value]
    return value


def _field_value(value: Any, field: Any) -> Any:
    """Returns the value of a struct's field. An image's bytes are given in base64, under the key `bytes`."""
    if field.name == "bytes" and isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if field.name in IMAGE_COLUMNS:
        images = value if isinstance(value, list) else [value]
        if any(isinstance(image, bytes) for image in images):
            return [{"bytes": base64.b64encode(image or b"").decode()} for image in images]
    return _as_json_value(value, field.type)
