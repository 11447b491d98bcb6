"""Settles the right answers of each case for the `task` check."""

import dataclasses
import string
from typing import Literal

from lora_parity.spec.cases import Case, Task
from lora_parity.spec.choices import UntypedNumber, is_a_whole_number
from lora_parity.spec.schema import TaskSection

#: In GSM8K's answers, this sets the result apart from the working.
_RESULT_MARK = "####"

#: An answer that is a whole number is either the index of a choice, from 0, or that choice's text.
_Reading = Literal["index", "text"]


def make_task(section: TaskSection, cases: list[Case]) -> Task:
    """Returns the task that a spec describes. Raises ValueError for a case that doesn't fit the way of matching."""
    match = section.match or _implied_match(section, cases)
    cases = [dataclasses.replace(case, choices=case.choices or section.choices or None) for case in cases]
    if match == "choice":
        cases = _with_choices_meant(cases)
    elif _were_made_floats_by_a_blank(cases):
        cases = [_with_both_spellings(case) for case in cases]
    settled = [_with_answers_as_text(case, match) for case in cases]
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


def _answers(case: Case) -> list[object]:
    """Returns a case's right answers, of which it may have none, one or several."""
    answers = case.expected if isinstance(case.expected, list) else [case.expected]
    if any(isinstance(answer, dict | list) for answer in answers):
        raise ValueError(f"`expected` of {case.id} must be text, a number or a list of those.")
    return [answer for answer in answers if answer is not None]


def _with_answers_as_text(case: Case, match: str) -> Case:
    """Returns the case with a list of texts, or None, as its `expected`."""
    texts = [str(answer) for answer in _answers(case)]
    if match == "last_number" and not all(_has_digit(text) for text in texts):
        raise ValueError(f"`expected` of {case.id} holds no number, which `match: last_number` needs.")
    return dataclasses.replace(case, expected=texts or None)


def _were_made_floats_by_a_blank(cases: list[Case]) -> bool:
    """Returns whether the answers are as pandas writes whole numbers in a column that has a blank: 4 as 4.0."""
    answers = [case.expected for case in cases if case.expected is not None]
    if len(answers) == len(cases):
        return False
    return all(isinstance(answer, float | UntypedNumber) and str(answer).endswith(".0") for answer in answers)


def _with_both_spellings(case: Case) -> Case:
    """Returns a case whose answer is like 4.0 with 4 as a right answer too, since either may have been trained on."""
    if case.expected is None:
        return case
    text = str(case.expected)
    return dataclasses.replace(case, expected=[text.removesuffix(".0"), text])


def _with_choices_meant(cases: list[Case]) -> list[Case]:
    """Returns the cases with the choice that each answer stands for in that answer's place."""
    for case in cases:
        if len(case.choices or []) >= 2:
            continue
        if any(other.choices for other in cases):
            # This is reached without a spec too, so it names none of a spec's keys.
            raise ValueError(f"{case.id} has no `choices`. Give each case two or more.")
        raise ValueError(f"{case.id} has no `choices`. Give each case two or more, or all under `task`.")
    readings_by_type = _readings_that_fit_all(cases)
    settled = []
    for case in cases:
        meant = []
        for answer in _answers(case):
            if is_a_whole_number(answer):
                meant.append(_choice_by_number(case, answer, readings_by_type[type(answer)]))
            else:
                meant.append(_choice_by_text_or_letter(case, answer))
        settled.append(dataclasses.replace(case, expected=meant))
    return settled


def _readings_that_fit_all(cases: list[Case]) -> dict[type, set[_Reading]]:
    """Returns the readings that fit all of the answers that are whole numbers, for each type in which they come.

    A file has one way of naming choices. Ratings from 1 to 5 are no indexes, though all but the 5 could be.
    """
    readings_by_type: dict[type, set[_Reading]] = {}
    for case in cases:
        for answer in filter(is_a_whole_number, _answers(case)):
            readings = readings_by_type.setdefault(type(answer), {"index", "text"})
            possible = _choice_for_each_reading(case, answer)
            if not possible:
                raise _no_such_choice(case, answer)
            readings.intersection_update(possible)
            if not readings:
                raise ValueError(
                    f"`expected` of {case.id}, {answer}, can only be a choice's {next(iter(possible))}, and an earlier "
                    "case's can't. Write all answers in one way: as texts, as letters, or as indexes from 0."
                )
    return readings_by_type


def _choice_for_each_reading(case: Case, answer: object) -> dict[_Reading, str]:
    """Returns the choice that a whole number stands for, in each reading in which there is one."""
    choices = case.choices or []
    text = str(answer).strip()
    digits = text.removesuffix(".0")
    by_text = {choice.strip(): choice for choice in choices}
    possible: dict[_Reading, str] = {}
    if 0 <= int(digits) < len(choices):
        possible["index"] = choices[int(digits)]
    if choice := by_text.get(text) or by_text.get(digits):
        possible["text"] = choice
    return possible


def _choice_by_number(case: Case, answer: object, readings: set[_Reading]) -> str:
    """Returns the choice that a whole number stands for. Where both readings fit the file, JSON's type decides."""
    possible = _choice_for_each_reading(case, answer)
    if len(readings) == 1:
        (reading,) = readings
        return possible[reading]
    if isinstance(answer, UntypedNumber) and possible["index"] != possible["text"]:
        raise ValueError(
            f"`expected` of {case.id}, {answer}, could be the choice `{possible['text']}` itself, or the index of "
            f"`{possible['index']}`, and a table doesn't tell which. Write each answer as its choice's letter, from A; "
            "or save the cases as JSONL, where a number is an index and a number in quotes is a choice."
        )
    return possible["text"] if isinstance(answer, str) else possible["index"]


def _choice_by_text_or_letter(case: Case, answer: object) -> str:
    choices = case.choices or []
    by_text = {choice.strip(): choice for choice in choices}
    by_letter = dict(zip(string.ascii_uppercase, choices, strict=False))
    text = str(answer).strip()
    for choice_by_name in (by_text, by_letter):
        if text in choice_by_name:
            return choice_by_name[text]
    raise _no_such_choice(case, answer)


def _no_such_choice(case: Case, answer: object) -> ValueError:
    return ValueError(f"`expected` of {case.id}, {answer!r}, is none of its choices, their letters or their indexes.")
