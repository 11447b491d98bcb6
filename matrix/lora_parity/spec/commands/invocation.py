"""A program that a script or a container starts, and the limits on following one to the next."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from lora_parity.core.errors import InputError
from lora_parity.spec.commands import gaps
from lora_parity.spec.commands.written import Container, WrittenCommand
from lora_parity.spec.document import LINE_END, read_text

#: The size of a typed command, and of each file that it leads to.
MAX_COMMAND_BYTES = 1_000_000
#: The most characters that all files and filled-in variables of one command may come to.
MAX_EXPANDED = 5_000_000


class TextBudget:
    """Counts the text that reading a command produces. Without it, `A=$A$A` forty times would fill the memory."""

    def __init__(self, where: str) -> None:
        self._where = where
        self._spent = 0

    def spend(self, text: str) -> str:
        """Counts a text and returns it, or raises InputError."""
        self._spent += len(text) + 1
        if self._spent > MAX_EXPANDED:
            limit = f"{MAX_EXPANDED // 1_000_000} MB"
            raise InputError(f"{self._where}: with its variables filled in, a command may have {limit}; this has more.")
        return text


@dataclass(frozen=True)
class CommandFile:
    """The text of a file that a command names."""

    #: What error messages call it.
    name: str
    text: str


def read_command_file(path: Path) -> CommandFile:
    """Returns a file of this machine with plain line ends, or raises InputError."""
    text = read_text(path, MAX_COMMAND_BYTES)
    if "\0" in text:
        raise InputError(f"{path}:1: this is not a text file.")
    return CommandFile(str(path), LINE_END.sub("\n", text))


@dataclass(frozen=True)
class Invocation:
    """The words that start a program, and all that it starts with. Any text in it may have gaps."""

    words: tuple[str, ...]
    #: Where the user wrote it, for error messages.
    where: str
    #: The working folder. In a container that names none, it is ".".
    folder: str
    #: The environment variables that the user's command sets.
    variables: Mapping[str, str] = field(default_factory=dict)
    #: The environment variables that are there without it.
    inherited: Mapping[str, str] = field(default_factory=dict)
    #: Whether more variables come from a place that can't be read, so that `${NAME:-default}` may not be the default.
    has_hidden_variables: bool = False
    container: Container | None = None
    #: For a container, the folder of this machine that it is started from, if that is known.
    host_folder: str | None = None
    #: The files that a manifest itself holds, by their path in the container.
    files: Mapping[str, CommandFile] = field(default_factory=dict)
    #: The files that the script has written by now, so that what they hold on disk may be out of date.
    written_files: frozenset[str] = frozenset()
    #: Whether it stands in a branch, a loop or a function, so that it may run never or in several ways.
    is_conditional: bool = False

    def file(self, path: str) -> CommandFile | None:
        """Returns the file that the program would find at a path, or None if it is not to be had here."""
        path = gaps.joined_path(self.folder, path)
        local_path = WrittenCommand((), (), Path(), container=self.container).on_this_machine(path)
        if path in self.written_files or str(local_path) in self.written_files:
            raise InputError(
                f"{self.where}: this reads a file that the script itself writes, and the script is never run. "
                "Write the file first, and give the command without that step."
            )
        if path in self.files:
            return self.files[path]
        if local_path is None or not os.path.isfile(local_path):
            return None
        return read_command_file(local_path)
