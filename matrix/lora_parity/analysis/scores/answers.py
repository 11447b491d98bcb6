"""What counts as the same answer, and as a right one, in the `task` check."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal

NUMBER = re.compile(
    r"""
    (?: (?<![\w)]) - )?                             # A minus sign, unless it subtracts from what stands before it.
    (?: \d+ (?: ,\d{3} (?!\d) )* (?: \.\d+ )?       # Digits, perhaps grouped by commas, and perhaps with decimals.
      | (?<![\w.]) \.\d+                            # Or only decimals.
    )
    """,
    re.VERBOSE,
)
#: Punctuation at the start or the end of a word. Signs and leading decimal points don't count as such.
PUNCTUATION = re.compile(r"""^[,;:!?"'`*()\[\]]+|[.,;:!?"'`*()\[\]]+$""")


@dataclass(frozen=True)
class Matcher:
    """One of the ways in which a spec can have answers matched."""

    #: The name of the way, as the spec gives it.
    match: str
    #: The regular expression that finds the answer, if `match` is `regex`.
    pattern: str | None

    def answer(self, text: str) -> str | None:
        """Returns the part of the text that is compared, or None if the text holds no answer."""
        if self.match == "regex":
            return _captured(str(self.pattern), text)
        if self.match == "last_number":
            return _last_number(text)
        if self.match == "normalised":
            return _normalised(text)
        return text

    def is_right(self, text: str, expected: Sequence[str]) -> bool:
        """Returns whether the text holds one of the expected answers.

        With a pattern, an expected answer may be a whole output, or only the part that is compared.
        """
        answer = self.answer(text)
        for expected_text in expected:
            expected_answer = self.answer(expected_text)
            if expected_answer is None:
                expected_answer = _normalised(expected_text)
            if answer == expected_answer:
                return True
        return False


def _normalised(text: str) -> str:
    """Returns the text's words in lower case, without the punctuation around them, and with one space between them."""
    words = unicodedata.normalize("NFKC", text).casefold().split()
    bare_words = [PUNCTUATION.sub("", word) for word in words]
    return " ".join(word for word in bare_words if word)


def _captured(pattern: str, text: str) -> str | None:
    """Returns the first group that the pattern captures, or else all that it matches. Either is normalised."""
    match = re.search(pattern, text)
    if match is None:
        return None
    for group in match.groups():
        if group is not None:
            return _normalised(group)
    return _normalised(match[0])


def _last_number(text: str) -> str | None:
    """Returns the first number after ####, or else the text's last number, without commas and trailing zeros.

    GSM8K marks the result with ####, and a model may run on after it.
    """
    _, _, after_mark = text.partition("####")
    numbers = NUMBER.findall(after_mark)[:1] or NUMBER.findall(text)
    if not numbers:
        return None
    number = Decimal(numbers[-1].replace(",", ""))
    return f"{number.normalize():f}"
