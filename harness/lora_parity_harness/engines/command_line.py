"""Writes an engine's keyword arguments as the flags of its server."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any


def flags(arguments: Mapping[str, Any], negatable: Sequence[str] = ()) -> list[str]:
    """Returns keyword arguments as a command line. A switch that is off is left out, unless it is `negatable`."""
    words = []
    for name, value in arguments.items():
        flag = name.replace("_", "-")
        if value is True:
            words.append(f"--{flag}")
        elif value is False:
            if name in negatable:
                words.append(f"--no-{flag}")
        elif isinstance(value, list):
            words += [f"--{flag}", *map(str, value)]
        elif isinstance(value, dict):
            words += [f"--{flag}", json.dumps(value)]
        else:
            words += [f"--{flag}", str(value)]
    return words
