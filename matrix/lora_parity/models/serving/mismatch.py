"""The type of one way in which a server's command differs from the trainer's set-up."""

from dataclasses import dataclass

from typing_extensions import Unpack

from lora_parity.results.findings import Diagnosis
from lora_parity.results.shapes import Fields
from lora_parity.results.wording import coded_cause
from lora_parity.spec.serving.command import Flag, ServerCommand


@dataclass(frozen=True)
class CommandChange:
    """A change to a command, or to the name that requests give."""

    command: ServerCommand
    #: The flag that it sets, if it sets one.
    flag: Flag | None = None
    served_as: str | None = None

    @classmethod
    def setting(cls, command: ServerCommand, name: str, *values: str) -> "CommandChange":
        flag = Flag(name, values)
        return cls(command.with_flag(flag), flag)


@dataclass(frozen=True)
class Mismatch:
    """A cause that the files and the command show, before anything is measured."""

    cause: Diagnosis
    #: Any one of these may mend it. The smallest is first.
    changes: tuple[CommandChange, ...]
    #: If it is not certain, it only names a difference that a measurement has found.
    certain: bool = True

    @property
    def is_doubt(self) -> bool:
        """Whether it is worth telling before a measurement, although it is not certain."""
        return not self.certain and self.cause.code in (
            "other_base_model",
            "modules_left_out",
            "tower_ignored",
            "template_drops_image",
        )

    @classmethod
    def of(
        cls, code: str, changes: list[CommandChange], *, certain: bool = True, **fields: Unpack[Fields]
    ) -> "Mismatch":
        """Returns a mismatch whose advice names the flag of its first change."""
        flag = changes[0].flag if changes else None
        if flag:
            fields["flag"] = flag.spelling
            if flag.values:
                fields["value"] = " ".join(flag.values)
        return cls(coded_cause(code, **fields), tuple(changes), certain)
