"""What counts as the same answer."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal

NUMBER = re.compile(r"(?:(?<![\w)])-)?(?:\d+(?:,\d{3}(?!\d))*(?:\.\d+)?|(?<![\w.])\.\d+)")
#: Around a word. Signs and decimal points are no such marks.
MARKS = re.compile(r"""^[,;:!?"'`*()\[\]]+|[.,;:!?"'`*()\[\]]+$""")


def normalised(text: str) -> str:
    words = unicodedata.normalize("NFKC", text).casefold().split()
    return " ".join(filter(None, (MARKS.sub("", word) for word in words)))


def last_number(text: str) -> str | None:
    """GSM8K marks the result with ####, and a model may run on after it."""
    numbers = NUMBER.findall(text.partition("####")[2])[:1] or NUMBER.findall(text)[-1:]
    return f"{Decimal(numbers[0].replace(',', '')).normalize():f}" if numbers else None


@dataclass(frozen=True)
class Marking:
    match: str
    pattern: str | None
    #: Each case's id, and its right answers if they are known.
    expected: Sequence[tuple[str, Sequence[str] | None]]

    def answer(self, text: str) -> str | None:
        """The part of the text that is compared; None if it holds no answer."""
        if self.match == "regex":
            found = re.search(str(self.pattern), text)
            return normalised(next((g for g in found.groups() if g is not None), found[0])) if found else None
        if self.match == "last_number":
            return last_number(text)
        return normalised(text) if self.match == "normalised" else text

    def is_right(self, text: str, expected: Sequence[str]) -> bool:
        """With a pattern, an expected answer may be a whole output or only the part that is compared."""
        answer = self.answer(text)
        wanted = [self.answer(one) for one in expected]
        wanted += [normalised(one) for one, found in zip(expected, wanted, strict=True) if found is None]
        return answer is not None and answer in wanted
