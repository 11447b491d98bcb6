"""A finding in words, and the small pieces of grammar that all reports share."""

from collections.abc import Iterable, Sized
from dataclasses import dataclass

from lora_parity.core.text import listed, printable
from lora_parity.results.cells import Cell

#: A sentence names so many runs, cases or packages, and counts the rest.
MOST_NAMED = 5


@dataclass(frozen=True)
class Statement:
    """One finding in words. The web page sets its claim off, and folds the further sentences away."""

    claim: str
    #: The rest of the first sentence, after a colon. If it is empty, the claim is the whole first sentence.
    detail: str = ""
    further_sentences: tuple[str, ...] = ()

    @property
    def lead(self) -> str:
        """The part of the first sentence up to and with the colon. It is empty if there is no colon."""
        return f"{self.claim}: " if self.detail else ""

    @property
    def body(self) -> str:
        """The part of the first sentence that follows the lead."""
        return with_full_stop(self.detail) if self.detail else self.claim

    def __str__(self) -> str:
        return " ".join([self.lead + self.body, *self.further_sentences])


def without_full_stop(text: str) -> str:
    """Returns text that can go on in a longer sentence. It may quote an engine, whose messages end as they like."""
    return text.rstrip(".")


def with_full_stop(text: str) -> str:
    """Returns the text with exactly one full stop at its end."""
    return f"{without_full_stop(text)}."


def noun_for(items: Sized, noun: str) -> str:
    """Returns the noun, in the plural if there are several items."""
    return f"{noun}s" if len(items) > 1 else noun


def listed_checks(checks: Iterable[str]) -> str:
    """Returns the checks' names as a list in words, each in backticks."""
    return listed(f"`{check}`" for check in checks)


def for_adapters(adapters: Iterable[str | None]) -> str:
    """Returns a phrase such as " for adapters a and b" to end a claim with, or nothing if there is no adapter."""
    names = [name for name in adapters if name is not None]
    if not names:
        return ""
    return f" for {noun_for(names, 'adapter')} {listed(names)}"


def distinct_labels(cells: Iterable[Cell]) -> list[str]:
    """Returns the labels of the cells' runs, each once, in order."""
    return list(dict.fromkeys(cell.label for cell in cells))


def printable_lines(lines: Iterable[str]) -> str:
    """Joins lines for a terminal, with the control characters in each spelled out."""
    return "\n".join(map(printable, lines))
