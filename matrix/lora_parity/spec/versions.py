"""Versions as people write them."""

from __future__ import annotations

import re

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.version import InvalidVersion, Version


def is_range(text: str) -> bool:
    """For a value that `release_or_range` returned."""
    return not text[0].isdigit()


def release_or_range(text: str) -> str:
    text = text.strip()
    try:
        return str(Version(text.removeprefix("==")))
    except InvalidVersion:
        pass
    try:
        specifier = SpecifierSet(f"=={text}" if re.fullmatch(r"[\d.]+\*", text) else text)
        if len(specifier):
            return str(specifier)
    except InvalidSpecifier:
        pass
    raise ValueError(f'`{text}` is neither a release, like 4.36.0, nor a range, like ">=4.35,<4.37".')


def python_version(text: str) -> str:
    match = re.fullmatch(r"3\.(\d+)", text)
    if not match or int(match[1]) < 9:
        raise ValueError(f"`{text}` is not a Python from 3.9 on. Give two numbers, like 3.11.")
    return text


def cuda_version(text: str) -> str:
    match = re.fullmatch(r"(\d\d)\.(\d)(?:\.\d+)?|cu(\d\d)(\d)", text)
    if not match:
        raise ValueError(f"`{text}` is not a CUDA version. Give two numbers, like 12.9.")
    return ".".join(part for part in match.groups() if part)


def same_value(one: object, other: object) -> bool:
    """Whether two values of an axis are equal, where 4.40 is the release 4.40.0."""
    try:
        return Version(str(one)) == Version(str(other))
    except InvalidVersion:
        return one == other
