"""`task`: from the cases to the answers, with each side's own tokenizer and settings, accuracy must not change."""

import math
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

import numpy as np

from lora_parity.analysis import statistics
from lora_parity.analysis.records.questions import Asking, Question
from lora_parity.analysis.records.replay import Replay, Turn
from lora_parity.analysis.scores.comparison import Comparison
from lora_parity.analysis.scores.logprobs import Paired
from lora_parity.analysis.statistics import rounded, sign_test
from lora_parity.results.mappings import Fields
from lora_parity.results.model import Finding
from lora_parity.results.wording import coded_finding
from lora_parity_harness.requests import (
    Choices,
    ChooseRequest,
    GenerateRequest,
    TokenizeRequest,
    text_prompts,
)

SIGNIFICANT = 0.01
#: With more than this share of the answers changed, and not at near-ties, equal accuracy is not yet agreement.
MOST_CHANGED = 0.05
MOST_LISTED = 100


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
class Matcher:
    """What counts as the same answer."""

    match: str
    pattern: str | None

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


def questions(replay: Replay) -> Asking[None]:
    task, settings = replay.spec.task, replay.generation
    assert task
    if task.match == "choice":
        choices = [Choices(case.prompt, list(case.choices)) for case in task.cases]
        yield from replay.ask("answers", ChooseRequest(choices, replay.adapter))
        return
    tokenizing = TokenizeRequest([case.prompt for case in task.cases])
    tokens = yield Question("ids of the task", tokenizing, Turn.ADAPTER, replay.run, aside=True)
    if not tokens.ok:
        # The same failure then stands for the answers.
        yield from replay.ask("answers", tokenizing)
        return
    if replay.check_lengths:
        replay.check_lengths(task.cases, tokens)
    if settings.get("do_sample"):
        settings = settings | {"do_sample": False}
    prompts = text_prompts(item["ids"] for item in tokens.items)
    yield from replay.ask("answers", GenerateRequest(prompts, replay.adapter, settings))


def _ties(changed: list[Paired], comparison: Comparison) -> list[str]:
    if all("ids" in left for _, left, _ in changed):
        return comparison.flips(changed).ties
    margin = comparison.tolerance().max_abs
    chosen = ((case, a["logprobs"], b["logprobs"]) for case, a, b in changed)
    return [
        case
        for case, a, b in chosen
        if None not in a + b and max(max(a) - a[b.index(max(b))], max(b) - b[a.index(max(a))]) <= margin
    ]


def check(comparison: Comparison) -> Finding:
    task = comparison.task
    assert task
    matcher, expected = Matcher(task.match, task.pattern), [(case.id, case.expected) for case in task.cases]
    rows = list(zip(expected, comparison.left.items("answers"), comparison.right.items("answers"), strict=True))
    changed = [(case, a, b) for (case, _), a, b in rows if matcher.answer(a["text"]) != matcher.answer(b["text"])]
    ties = _ties(changed, comparison)
    faults = [case for case, _, _ in changed if case not in ties]
    figures: dict[str, Any] = {
        "cases": len(rows),
        "match": matcher.match,
        "match_rate": rounded(1 - len(changed) / len(rows)),
        "differing": faults[:MOST_LISTED],
        "near_ties": ties[:MOST_LISTED],
    }
    marks = [[matcher.is_right(item["text"], right) for item in (a, b)] for (_, right), a, b in rows if right]
    lost, gained = marks.count([True, False]), marks.count([False, True])
    fields: Fields = {"count": len(changed), "total": len(rows)}
    if change := statistics.mean(np.arange(len(marks)), np.array([b - a for a, b in marks])):
        before, after = (sum(pair[side] for pair in marks) / len(marks) for side in (0, 1))
        p_value = sign_test(lost, gained)
        figures |= {"accuracy": rounded(after), "reference_accuracy": rounded(before), "lost": lost, "gained": gained}
        figures |= change.figures("accuracy_change") | {"p_value": rounded(p_value)}
        fields |= {"before": before, "after": after, "lost": lost, "gained": gained, "p_value": p_value}
        if p_value < SIGNIFICANT:
            return coded_finding("differs", "task", figures, **fields)
    if len(faults) <= MOST_CHANGED * len(rows):
        return Finding("agree", figures=figures)
    if not marks:
        return coded_finding("differs" if comparison.in_float32 else "inconclusive", "task", figures, **fields)
    if lost == gained:
        return coded_finding("inconclusive", "task_even", figures, **fields)
    # The normal approximation of the test, with its continuity correction roughly in the factor.
    needed = math.ceil(len(marks) * max(8 * (lost + gained) / (lost - gained) ** 2, 1.5))
    fields["needed"] = needed
    return coded_finding("inconclusive", "task", figures | {"cases_needed": needed}, **fields)
