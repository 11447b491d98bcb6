"""The order of values along an axis."""

import functools
import json
from typing import Any

from natsort import natsort_key
from packaging.version import Version

from lora_parity.results.model import PACKAGES, Cell


def is_versioned(axis: str) -> bool:
    return axis.startswith(PACKAGES) or axis in ("python", "cuda")


def version_order(value: object) -> tuple[Any, ...]:
    """Versions first; then any other text, with the numbers in it by their size."""
    return _order(str(value))


@functools.lru_cache(maxsize=1 << 16)
def _order(text: str) -> tuple[Any, ...]:
    try:
        return 0, Version(text)
    except ValueError:
        return 1, natsort_key(text)


def line_of(cell: Cell, axis: str) -> str:
    """The same for all cells that differ on this axis alone."""
    others = {name: value for name, value in cell.axes.items() if name != axis}
    return json.dumps([cell.engine, cell.adapter, others], sort_keys=True)
