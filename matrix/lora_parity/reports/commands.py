"""Writes a server's command, or one of its flags, so that it can be pasted into a shell."""

import re
import shlex
from collections.abc import Sequence

from lora_parity.results.redaction import REDACTED_VALUE
from lora_parity.results.scrubbing import SECRET
from lora_parity.results.shapes import NeedKeys

#: A `~` that stands for the home folder: a path begins with it, alone, after `name=`, or as a string in JSON.
_HOME = r'(?<![^="])~(?=/|$)'
#: The pieces of a word that the shell must see unquoted.
_UNQUOTED = re.compile(f"({re.escape(SECRET)}|{REDACTED_VALUE.pattern}|{_HOME})")
#: A shell takes a word for a variable's assignment only if this start of it is not quoted.
_ASSIGNMENT = re.compile(r"[A-Za-z_][A-Za-z0-9_]*=")
#: Several names or numbers, such as `q_proj v_proj`. A path or JSON with a space in it is one value.
_SEVERAL_VALUES = re.compile(r"[\w.-]+( [\w.-]+)+")


def shell_text(words: Sequence[str]) -> str:
    """Returns the words as one line for a shell.

    `<secret>`, like a redacted value, is not quoted, so that a pasted command fails until it is filled in. A path that
    results hold as `~/...` leads to the reader's home folder.
    """
    return " ".join(map(_shell_word, words))


def flag_text(need: NeedKeys) -> str:
    """Returns a flag with its value as it is typed, such as `--max-lora-rank 32`, or a variable as `NAME=value`."""
    flag = need["flag"]
    value = need["value"]
    if value is None:
        return shell_text([flag])
    if not flag.startswith("-"):
        return shell_text([f"{flag}={value}"])
    values = value.split() if _SEVERAL_VALUES.fullmatch(value) else [value]
    return shell_text([flag, *values])


def _shell_word(word: str) -> str:
    if not word:
        return shlex.quote(word)
    assignment = _ASSIGNMENT.match(word)
    text = assignment[0] if assignment else ""
    # A split on a group gives ordinary text at the even positions, and what matched at the odd ones.
    for position, piece in enumerate(_UNQUOTED.split(word[len(text) :])):
        if position % 2 == 0:
            text += shlex.quote(piece) if piece else ""
        elif piece != "~":
            text += piece
        else:
            # Not every shell expands a `~` inside a word.
            text += '"$HOME"' if text else "~"
    # A shell expands a leading `~` only if the slash after it is not quoted either.
    if text.startswith("~'/"):
        return "~/'" + text.removeprefix("~'/")
    return text
