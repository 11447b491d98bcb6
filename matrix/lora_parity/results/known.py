"""The faults in the published tables. `scripts/known_faults.py` gathers them."""

import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

KNOWN_FILE = Path(__file__).with_name("known.json")


def known_faults(architecture: str | None, kinds: Collection[str]) -> tuple[bool, list[dict[str, Any]]]:
    """Whether the tables have the architecture; and their faults for it, or for any, with these kinds of adapter."""
    tables = json.loads(KNOWN_FILE.read_bytes())
    faults = [
        row for row in tables["faults"] if row["feature"] in kinds and row["architecture"] in (None, architecture)
    ]
    return architecture in tables["architectures"], faults
