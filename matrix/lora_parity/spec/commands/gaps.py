"""Marks the gaps in a command: the places where a value belongs that can't be known here.

A mark travels with its text through variables, quotes and nested shells, as the value would. So a gap matters only if
it ends up in the server's command. Marks are made of Unicode's noncharacters, and hold nothing that a shell acts on.
"""

import os
import re
from pathlib import PurePosixPath
from urllib.parse import quote, unquote

from lora_parity.core.errors import InputError

_UNSET = re.compile("\ufdd0(\\w+)\ufdd0")
_UNKNOWN = re.compile("\ufdd1([\\w%.~-]+)\ufdd1")
_GAP = re.compile(f"{_UNSET.pattern}|{_UNKNOWN.pattern}")


def unset(name: str) -> str:
    """Returns the mark for a variable that has no value here."""
    shell_name = re.sub(r"^\d|\W", "_", name, flags=re.ASCII)
    return f"\ufdd0{shell_name}\ufdd0"


def unknown(message: str) -> str:
    """Returns the mark for a value that only running the script would tell. The message is the error for using it."""
    return f"\ufdd1{quote(message, safe='', errors='replace')}\ufdd1"


def has_gap(text: str) -> bool:
    """Returns whether the text holds a mark of either kind."""
    return _GAP.search(text) is not None


def is_gap(text: str) -> bool:
    """Returns whether the text is one mark and nothing else."""
    return _GAP.fullmatch(text) is not None


def has_unknown(text: str) -> bool:
    """Returns whether the text holds a value that only running the script would tell."""
    return _UNKNOWN.search(text) is not None


def unset_names(text: str) -> list[str]:
    """Returns the names of the variables in the text that have no value here."""
    return _UNSET.findall(text)


def explanation(text: str, where: str) -> str:
    """Returns the error message for needing the whole of a text that has a gap."""
    if match := _UNKNOWN.search(text):
        return unquote(match[1])
    name = unset_names(text)[0]
    return f"{where}: the command can't be read without `${name}`, which has no value here. Set it, or write it out."


def spelled_out(text: str) -> str:
    """Returns the text with each unset variable as `${NAME}`. It raises InputError if a value in it is unknown."""
    if match := _UNKNOWN.search(text):
        raise InputError(unquote(match[1]))
    return _UNSET.sub(r"${\1}", text)


def joined_path(folder: str, path: str) -> str:
    """Returns the path as seen from the folder. A gap at its start is taken for an absolute path."""
    if not _GAP.match(path):
        path = os.path.join(folder, path)
    if has_gap(path):
        # Resolving `..` could take the gap away.
        return str(PurePosixPath(path))
    return os.path.normpath(path)
