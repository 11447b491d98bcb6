"""Finds the values of a server's flags wherever results hold them, so that private ones can be replaced."""

import re
import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from lora_parity.core.cache import digest
from lora_parity.core.checks import CHECKS
from lora_parity.results.cells import Cell
from lora_parity.results.stored import StoredObject

Stored = TypeVar("Stored")

#: The axis whose value is the user's own command, as one line of shell.
SERVE = "serve"

_FLAG = r"--?[A-Za-z][\w.+-]*"
_VARIABLE = r"[A-Z_][A-Z0-9_]*"
_FLAG_WITH_VALUE = re.compile(rf"({_FLAG})=(.*)", re.DOTALL)
_VARIABLE_WITH_VALUE = re.compile(rf"({_VARIABLE})=(.*)", re.DOTALL)
#: One word in a line of shell, with its quotes and backslashes.
_WRITTEN_WORD = re.compile(r"""(?:'[^']*'|"(?:\\.|[^"\\])*"|\\.|\S)+""", re.DOTALL)
#: A part of a command as `not_measured` holds it: a name, a separator and a value.
_WRITTEN_PART = re.compile(rf"({_FLAG}(?=[ =])|{_VARIABLE}(?==))(.)(.+)", re.DOTALL)


@dataclass(frozen=True)
class CommandValue:
    """One value in a command."""

    #: The flag or the variable that it is given to. It is empty for the program, and for words before any flag.
    name: str
    text: str
    #: This is False if another value stands between it and the flag, so that it may be no value of that flag at all.
    first: bool = True


#: Returns the text that is to stand in a value's place.
ChangeValue = Callable[[CommandValue], str]


def serve_name(line: object) -> str:
    """Returns a short name for a value on the axis `serve`, which is the same in all results."""
    return digest(line)[:4]


def unmeasured_checks(cell: Cell) -> list[str]:
    """Returns the names of the checks that gave no verdict on the cell."""
    return [name for name in cell.not_measured if name in cell.checks or name in CHECKS]


def unmeasured_parts(cell: Cell) -> list[str]:
    """Returns the parts of the server's command that the cell was measured without."""
    return [name for name in cell.not_measured if name not in cell.checks and name not in CHECKS]


def with_values_changed(stored: Stored, change: ChangeValue) -> Stored:
    """Returns a copy of a matrix, a record or any part of one, with `change` applied to each value of each command."""
    changed: Stored = _changed("", stored, change)
    return changed


def _changed(key: object, stored: Any, change: ChangeValue) -> Any:
    """Returns a changed copy of what is stored under a key. The key tells whether that is a command."""
    if isinstance(stored, StoredObject):
        return type(stored)(**_changed_mapping(vars(stored), change))
    if isinstance(stored, dict):
        return _changed_mapping(stored, change)
    if isinstance(stored, str) and key == SERVE:
        return _changed_line(stored, change)
    if not isinstance(stored, list):
        return stored
    all_text = all(isinstance(item, str) for item in stored)
    # A record has what its engine was started with under `start`.
    if all_text and key in ("command", "start"):
        return _changed_words(stored, change)
    if all_text and key == "not_measured":
        return [_changed_part(part, change) for part in stored]
    return [_changed("", item, change) for item in stored]


def _changed_mapping(mapping: dict[str, Any], change: ChangeValue) -> dict[str, Any]:
    changed = {key: _changed(key, item, change) for key, item in mapping.items()}
    # A need, and a cause's fields, have a flag and its value.
    flag = mapping.get("flag")
    value = mapping.get("value")
    if isinstance(flag, str) and isinstance(value, str):
        changed["value"] = change(CommandValue(flag, value))
    # A boundary on the axis `serve` has a command on each side.
    if mapping.get("axis") == SERVE:
        for side in mapping.keys() & {"before", "after"}:
            changed[side] = _changed(SERVE, mapping[side], change)
    return changed


def _changed_part(part: str, change: ChangeValue) -> str:
    written = _WRITTEN_PART.fullmatch(part)
    if written is None:
        return part
    name, separator, value = written.groups()
    return name + separator + change(CommandValue(name, value))


def _changed_line(line: str, change: ChangeValue) -> str:
    """Returns a changed line of shell. Words that stay are written as they were, so that `&&` is not quoted."""
    written_words = _WRITTEN_WORD.findall(line.replace("\\\n", ""))
    words = [_unquoted(written) for written in written_words]
    changed_words = _changed_words(words, change)
    if changed_words == words:
        return line
    pieces = []
    for written, word, changed in zip(written_words, words, changed_words, strict=True):
        pieces.append(written if changed == word else shlex.quote(changed))
    return " ".join(pieces)


def _unquoted(written: str) -> str:
    """Returns the word that a shell makes of what is written. With an unclosed quote, it stays as it is."""
    try:
        return " ".join(shlex.split(written))
    except ValueError:
        return written


def _changed_words(words: Sequence[str], change: ChangeValue) -> list[str]:
    changed = []
    flag = ""
    first = True
    for word in words:
        if re.fullmatch(_FLAG, word):
            changed.append(word)
            flag = word
            first = True
        elif joined := _FLAG_WITH_VALUE.fullmatch(word):
            value = _changed_value(CommandValue(joined[1], joined[2]), change)
            changed.append(f"{joined[1]}={value}")
            flag = ""
        else:
            changed.append(_changed_value(CommandValue(flag, word, first), change))
            first = False
    return changed


def _changed_value(value: CommandValue, change: ChangeValue) -> str:
    """Returns a changed value, which may itself set a variable, as that of Docker's `--env` does."""
    changed = change(value)
    variable = _VARIABLE_WITH_VALUE.fullmatch(value.text)
    # What follows a flag may only look like a variable, as a key that ends in `=` does.
    if variable is None or (value.name and changed != value.text):
        return changed
    return f"{variable[1]}={change(CommandValue(variable[1], variable[2]))}"
