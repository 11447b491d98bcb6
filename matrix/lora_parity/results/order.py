"""Orders the values along an axis, and tells which cells lie on one line along it."""

import functools
import json
from typing import Any

from natsort import natsort_key
from packaging.version import Version

from lora_parity.results.cells import Cell
from lora_parity.results.model import PACKAGES


def is_versioned(axis: str) -> bool:
    """Returns whether the axis's values are versions, of which one is older than another."""
    return axis.startswith(PACKAGES) or axis in ("python", "cuda")


def version_order(value: object) -> tuple[Any, ...]:
    """Returns a sort key that puts versions first, and then any other text, with the numbers in it by their size."""
    return _sort_key(str(value))


@functools.lru_cache(maxsize=1 << 16)
def _sort_key(text: str) -> tuple[Any, ...]:
    try:
        return 0, Version(text)
    except ValueError:
        return 1, natsort_key(text)


def line_of(cell: Cell, axis: str) -> str:
    """Returns a key that is the same for all cells that differ on this axis alone."""
    other_axes = {name: value for name, value in cell.axes.items() if name != axis}
    return json.dumps([cell.engine, cell.adapter, other_axes], sort_keys=True)
