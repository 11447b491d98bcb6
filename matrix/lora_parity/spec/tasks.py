"""Settles the right answers of each case for the `task` check."""

import dataclasses
import string

from lora_parity.spec.cases import Case, Task
from lora_parity.spec.schema import TaskSection

#: In GSM8K's answers, this sets the result apart from the working.
_RESULT_MARK = "####"


def make_task(section: TaskSection, cases: list[Case]) -> Task:
    """Returns the task that a spec describes. Raises ValueError for a case that doesn't fit the way of matching."""
    match = section.match or _implied_match(section, cases)
    settled = [_with_right_answers(case, match, section.choices) for case in cases]
    return Task(match, section.pattern, settled)


def _implied_match(section: TaskSection, cases: list[Case]) -> str:
    """Returns the way of matching for a spec that names none."""
    if section.pattern:
        return "regex"
    if section.choices or any(case.choices for case in cases):
        return "choice"
    marked_results = (str(case.expected).partition(_RESULT_MARK)[2] for case in cases)
    if all(_has_digit(result) for result in marked_results):
        return "last_number"
    return "normalised"


def _has_digit(text: str) -> bool:
    return any(character.isdigit() for character in text)


def _with_right_answers(case: Case, match: str, default_choices: list[str]) -> Case:
    """Returns the case with its choices, and with a list of texts or None as its `expected`."""
    answers = case.expected if isinstance(case.expected, list) else [case.expected]
    answers = [answer for answer in answers if answer is not None]
    if any(isinstance(answer, dict | list) for answer in answers):
        raise ValueError(f"`expected` of {case.id} must be text, a number or a list of those.")
    choices = case.choices or default_choices
    if match == "choice":
        if len(choices) < 2:
            raise ValueError(f"{case.id} has no `choices`. Give each case two or more, or all under `task`.")
        texts = [_choice_meant(case, choices, answer) for answer in answers]
    else:
        texts = [str(answer) for answer in answers]
    if match == "last_number" and not all(_has_digit(text) for text in texts):
        raise ValueError(f"`expected` of {case.id} holds no number, which `match: last_number` needs.")
    return dataclasses.replace(case, expected=texts or None, choices=choices or None)


def _choice_meant(case: Case, choices: list[str], answer: object) -> str:
    """Returns the choice that an answer stands for.

    A whole number counts from 0, as in MMLU. Text is a choice itself, or else a choice's letter or index.
    """
    if type(answer) is int and 0 <= answer < len(choices):
        return choices[answer]
    by_text = {choice.strip(): choice for choice in choices}
    by_letter = dict(zip(string.ascii_uppercase, choices, strict=False))
    by_index = {str(index): choice for index, choice in enumerate(choices)}
    text = str(answer).strip()
    for choice_by_name in (by_text, by_letter, by_index):
        if text in choice_by_name:
            return choice_by_name[text]
    raise ValueError(f"`expected` of {case.id}, {answer!r}, is none of its choices, their letters or their indexes.")
