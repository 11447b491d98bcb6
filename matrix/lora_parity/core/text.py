"""Small pieces of text for reports and messages."""

import re
from collections.abc import Iterable, Sequence


def listed(names: Iterable[str]) -> str:
    *rest, last = names
    return f"{', '.join(rest)} and {last}" if rest else last


def some(names: Sequence[str], most: int) -> str:
    return listed([*names[:most], f"{len(names) - most} more"] if names[most + 1 :] else names)


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def short(text: object) -> str:
    """With each commit's hash cut to 12 digits."""
    return re.sub(r"\b([0-9a-f]{12})[0-9a-f]{28}\b", r"\1", str(text))


def printable(text: str) -> str:
    """One line, with control characters spelled out, so that users' text can't steer a terminal."""
    if text.isprintable():
        return text
    return re.sub(
        r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]",
        lambda match: ascii(match[0])[1:-1],
        text,
    )


def gigabytes(count: int) -> str:
    return f"{count / 1e9:.1f} GB"


def first_difference(left: Sequence[object], right: Sequence[object]) -> int:
    return next((i for i, (a, b) in enumerate(zip(left, right, strict=False)) if a != b), min(len(left), len(right)))


def without_spaces(text: str) -> str:
    return re.sub(r"\s", "", text)
