"""Reads the choices of a multiple-choice row. What can't be read raises ValueError, with a message for the user."""

import re
from dataclasses import dataclass

from lora_parity.spec.prompts import Row

#: A row's right answer is in one of these columns. ARC calls it `answerKey`.
ANSWER_COLUMNS = ("expected", "answer", "answerkey", "answer_key")
#: pandas writes 1 as 1.0 in a column that has a blank.
_WHOLE_NUMBER = re.compile(r"\s*-?[0-9]{1,18}(\.0)?\s*")


class UntypedNumber(str):
    """A whole number in a table. JSON would tell by its quotes whether it is text, and a table does not."""


@dataclass(frozen=True)
class LabelledChoices:
    """A row's choices, with the labels by which its answer may name them."""

    texts: list[str]
    text_by_label: dict[str, str]

    def resolve_label(self, answer: object) -> object:
        """Returns the text of the choice that has the answer as its label. Any other answer is returned as it is."""
        if isinstance(answer, list):
            return [self.resolve_label(item) for item in answer]
        return self.text_by_label.get(str(answer).strip(), answer)


def is_a_whole_number(value: object) -> bool:
    """Returns whether a value is a whole number, as a number or as text."""
    return isinstance(value, str | int | float) and bool(_WHOLE_NUMBER.fullmatch(str(value)))


def lift_nested_choices(row: Row) -> None:
    """Gives a row of ARC's or CommonsenseQA's original files, which nest both in `question`, the usual columns."""
    question = row.get("question")
    if isinstance(question, dict) and "stem" in question:
        row["question"] = question["stem"]
        row.setdefault("choices", question.get("choices"))


def read_choices(value: object) -> LabelledChoices | None:
    """Returns the choices in a list of texts, or in either of ARC's layouts, where each has a `label` and a `text`."""
    if value is None:
        return None
    texts = value
    labels: object = []
    if isinstance(value, dict):
        texts = value.get("text")
        labels = value.get("label") or []
    elif isinstance(value, list) and all(isinstance(item, dict) for item in value):
        texts = [item.get("text") for item in value]
        labels = [item["label"] for item in value if "label" in item]
    if not isinstance(texts, list) or len(texts) < 2 or not all(map(_can_be_a_choice, texts)):
        raise ValueError("`choices` must be a list of at least two texts, none of them empty.")
    choice_texts = [str(text) for text in texts]
    if not labels:
        return LabelledChoices(choice_texts, {})
    if not isinstance(labels, list) or len(labels) != len(texts) or len(set(map(str, labels))) < len(labels):
        raise ValueError("`choices` must have one `label` for each `text`, and no label twice.")
    return LabelledChoices(choice_texts, dict(zip(map(str, labels), choice_texts, strict=True)))


def _can_be_a_choice(value: object) -> bool:
    # `isinstance` would take a truth value for a number.
    return type(value) in (str, int, float) and value != ""
