"""What a model's own files say, whichever engine reads them."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any


def _read(folder: str, name: str) -> dict[str, Any]:
    try:
        # A constant such as NaN has no place in a record.
        content = json.loads(Path(folder, name).read_text("utf-8-sig"), parse_constant=str)
    except (OSError, ValueError):
        return {}
    return content if isinstance(content, dict) else {}


def model_config(model: str) -> dict[str, Any]:
    config = _read(model, "config.json")
    return {**config, **(config.get("text_config") or {})}


def positions(model: str) -> int | None:
    """The longest sequence that the model takes, if its config says."""
    config = model_config(model)
    limit = config.get("max_position_embeddings") or config.get("n_positions")
    return int(limit) if limit else None


def model_facts(model: str) -> dict[str, Any]:
    defaults = _read(model, "generation_config.json")
    return {
        "positions": positions(model),
        "generation_defaults": {
            name: value for name, value in defaults.items() if name[:1] != "_" and name != "transformers_version"
        },
    }
