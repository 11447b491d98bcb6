"""What a check is given."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from lora_parity.checks.tolerances import TOLERANCES, Tolerance
from lora_parity_harness.protocol import Item, Record


@dataclass(frozen=True)
class Side:
    """One cell's records, under the ladder's names."""

    records: Mapping[str, Record]
    #: As asked for, so it may be `auto`.
    dtype: str
    #: The generation settings that it was run with.
    generation: Mapping[str, Any]

    def items(self, name: str) -> list[Item]:
        return self.records[name].items

    @property
    def loaded(self) -> dict[str, Any]:
        return next((record.loaded for record in self.records.values() if record.loaded), {})

    @property
    def precision(self) -> str:
        return self.dtype if self.dtype != "auto" else str(self.loaded.get("dtype"))


@dataclass(frozen=True)
class Comparison:
    """`left` is the reference, or the older of two neighbours."""

    left: Side
    right: Side
    cases: Sequence[str]

    @property
    def tolerance(self) -> Tolerance:
        return max(TOLERANCES.get(side.precision, TOLERANCES["float32"]) for side in (self.left, self.right))

    def paired(self, name: str) -> list[tuple[str, Item, Item]]:
        """Each case's id, and its item on either side."""
        return list(zip(self.cases, self.left.items(name), self.right.items(name), strict=True))
