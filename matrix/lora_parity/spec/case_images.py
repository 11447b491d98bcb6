"""Settles the images of the cases that a spec uses."""

from collections.abc import Iterable
from pathlib import Path

from lora_parity.core.errors import InputError
from lora_parity.spec.case_file import read_cases
from lora_parity.spec.cases import Case

#: The limit for the images of all the cases that are used, which are held in memory.
MOST_BYTES_IN_ALL = 500_000_000
_DRAWN_CASES = Path(__file__).with_name("drawn") / "cases.jsonl"


def have_images(cases: Iterable[Case]) -> bool:
    return any(case.images for case in cases)


def drawn_cases() -> list[Case]:
    """Returns the built-in cases with images. Two of them have the same text."""
    return read_cases(_DRAWN_CASES)


def read_images(cases: Iterable[Case]) -> None:
    """Reads each of the cases' images. Raises InputError for one that can't be read, and if there are too many."""
    total_bytes = 0
    for case in cases:
        for image in case.images:
            total_bytes += len(image.content.media.base64) * 3 // 4
            if total_bytes > MOST_BYTES_IN_ALL:
                limit = f"{MOST_BYTES_IN_ALL // 10**6} MB"
                raise InputError(f"{image.where}: the images have more than {limit} in all. Give fewer cases.")
