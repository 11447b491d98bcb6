"""Holds what a look at files has found, together with how far it went."""

from dataclasses import dataclass, field

from lora_parity.results.findings import Diagnosis


@dataclass
class Look:
    """The outcome of looking at some of an adapter's files, without running anything."""

    problems: list[Diagnosis] = field(default_factory=list)
    #: Each of these is a part of a sentence, such as "its config".
    looked_at: list[str] = field(default_factory=list)
    not_looked_at: list[str] = field(default_factory=list)
    #: Each is a sentence on something that may be a fault, and that this tool can't judge.
    doubts: list[str] = field(default_factory=list)
