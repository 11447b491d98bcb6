"""What the `task` check is to count as a right answer."""

from __future__ import annotations

import dataclasses
import string
from dataclasses import dataclass

from lora_parity.spec.cases import Case
from lora_parity.spec.schema import TaskSection

#: In GSM8K, it sets the result apart from the working.
RESULT_MARK = "####"


@dataclass(frozen=True)
class Task:
    match: str
    pattern: str | None
    #: All of the file's cases. `expected` is a list of the right answers as text, or None.
    cases: list[Case]


def make_task(given: TaskSection, cases: list[Case]) -> Task:
    """Raises ValueError for a case that doesn't fit the way of matching."""
    match = given.match or _implied(given, cases)
    settled = []
    for case in cases:
        answers = case.expected if isinstance(case.expected, list) else [case.expected]
        answers = [answer for answer in answers if answer is not None]
        if any(isinstance(answer, dict | list) for answer in answers):
            raise ValueError(f"`expected` of {case.id} must be text, a number or a list of those.")
        choices = case.choices or given.choices
        if match == "choice" and not choices[1:]:
            raise ValueError(f"{case.id} has no `choices`. Give each case two or more, or all under `task`.")
        texts = [_chosen(case, choices, answer) if match == "choice" else str(answer) for answer in answers]
        if match == "last_number" and not all(any(map(str.isdigit, text)) for text in texts):
            raise ValueError(f"`expected` of {case.id} holds no number, which `match: last_number` needs.")
        settled.append(dataclasses.replace(case, expected=texts or None, choices=choices or None))
    return Task(match, given.pattern, settled)


def _implied(given: TaskSection, cases: list[Case]) -> str:
    if given.pattern:
        return "regex"
    if given.choices or any(case.choices for case in cases):
        return "choice"
    results = (str(case.expected).partition(RESULT_MARK)[2] for case in cases)
    return "last_number" if all(any(map(str.isdigit, result)) for result in results) else "normalised"


def _chosen(case: Case, choices: list[str], answer: object) -> str:
    """A whole number counts from 0, as in MMLU. Text is a choice itself, or else its letter or number."""
    if type(answer) is int and 0 <= answer < len(choices):
        return choices[answer]
    lettered = dict(zip(string.ascii_uppercase, choices, strict=False))
    counted = {str(at): choice for at, choice in enumerate(choices)}
    found = (counted | lettered | {choice.strip(): choice for choice in choices}).get(str(answer).strip())
    if found is None:
        raise ValueError(
            f"`expected` of {case.id}, {answer!r}, is none of its choices, their letters or their indexes."
        )
    return found
