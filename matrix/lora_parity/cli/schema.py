from __future__ import annotations

from lora_parity.cli.options import print_json


def schema() -> None:
    """Print the JSON Schema of a spec, for editors.

    Example: lora-parity schema > spec.schema.json
    """
    from lora_parity.spec.json_schema import json_schema

    print_json(json_schema())
