"""Finds the steps from one release to the next at which a matrix's verdicts break or are fixed.

A boundary compares two cells' answers. A step compares their verdicts, so a new crash or refusal is one too.
"""

import itertools
from collections import defaultdict
from dataclasses import dataclass
from typing import Literal

from lora_parity.results.cells import WITHOUT_ENGINE, Cell
from lora_parity.results.merging import change_between
from lora_parity.results.model import PACKAGES, Matrix
from lora_parity.results.order import line_of, version_order


@dataclass(frozen=True)
class ReleaseStep:
    """Two cells that differ only in one package's release, with no measured release between them."""

    package: str
    older: Cell
    newer: Cell
    change: Literal["broke", "fixed"]

    @property
    def before(self) -> str:
        return str(self.older.axes[PACKAGES + self.package])

    @property
    def after(self) -> str:
        return str(self.newer.axes[PACKAGES + self.package])

    @property
    def name(self) -> str:
        """A name that is the same wherever and whenever the two cells are measured."""
        older_digest = self.older.id.rpartition("-")[2]
        return f"{self.newer.id}-since-{older_digest}"


def release_steps(matrix: Matrix) -> list[ReleaseStep]:
    """Returns the matrix's steps. Along each axis, they go from older releases to newer ones."""
    lines: dict[tuple[str, str], list[Cell]] = defaultdict(list)
    for cell in matrix.cells:
        if cell.reference or cell.status in WITHOUT_ENGINE:
            continue
        for axis in cell.axes:
            if axis.startswith(PACKAGES):
                lines[axis, line_of(cell, axis)].append(cell)

    steps = []
    for (axis, _), line in lines.items():
        line.sort(key=lambda cell: version_order(cell.axes[axis]))
        for older, newer in itertools.pairwise(line):
            if change := change_between(older, newer):
                steps.append(ReleaseStep(axis.removeprefix(PACKAGES), older, newer, change))
    return steps
