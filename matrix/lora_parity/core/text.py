"""Small pieces of text for reports and messages."""

import re
from collections.abc import Iterable, Sequence

#: A commit's hash. The group is its first 12 digits.
_COMMIT = r"\b([0-9a-f]{12})[0-9a-f]{28}\b"
#: Control characters, line separators, marks that turn the direction of text, and code points that are no characters.
_UNPRINTABLE = r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"


def listed(names: Iterable[str]) -> str:
    """Returns one or more names as "a, b and c"."""
    *rest, last = names
    if not rest:
        return last
    return f"{', '.join(rest)} and {last}"


def some(names: Sequence[str], most: int) -> str:
    """Returns the first `most` names and the number of the rest, as "a, b and 3 more". It never says "1 more"."""
    left_over = len(names) - most
    if left_over <= 1:
        return listed(names)
    return listed([*names[:most], f"{left_over} more"])


def counted(count: int, noun: str) -> str:
    """Returns a number with its noun, as "1 case" or "2 cases"."""
    ending = "" if count == 1 else "s"
    return f"{count} {noun}{ending}"


def short(text: object) -> str:
    """Returns the text with each commit's hash cut to 12 digits."""
    return re.sub(_COMMIT, r"\1", str(text))


def printable(text: str) -> str:
    """Returns the text as one line, with control characters spelled out, so that users' text can't steer a terminal."""
    if text.isprintable():
        return text
    return re.sub(_UNPRINTABLE, _spelled_out, text)


def _spelled_out(match: re.Match[str]) -> str:
    quoted = ascii(match[0])
    return quoted[1:-1]


def gigabytes(count: int) -> str:
    """Returns a number of bytes as "1.5 GB"."""
    return f"{count / 1e9:.1f} GB"


def first_difference(left: Sequence[object], right: Sequence[object]) -> int:
    """Returns the first position at which two sequences differ, or else the length of the shorter one."""
    for position, (left_item, right_item) in enumerate(zip(left, right, strict=False)):
        if left_item != right_item:
            return position
    return min(len(left), len(right))


def without_spaces(text: str) -> str:
    """Returns the text without any white space."""
    return re.sub(r"\s", "", text)


def short_axis(axis: str) -> str:
    """Returns the last part of an axis's name. A package's name, such as llama.cpp, stays whole."""
    if axis.startswith("packages."):
        return axis.removeprefix("packages.")
    return axis.rpartition(".")[2]
