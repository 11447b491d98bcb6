"""Defines what a cell says of its server."""

from dataclasses import dataclass, field

from lora_parity.results.shapes import NeedKeys


@dataclass(frozen=True)
class ServedCell:
    """The command that a verdict holds for, what it has beyond the plain one, and its parts that were left out."""

    command: list[str] = field(default_factory=list)
    needs: list[NeedKeys] = field(default_factory=list)
    not_measured: list[str] = field(default_factory=list)
