"""The `task` check: from the cases to the answers, with each side's own tokenizer and settings, accuracy must hold."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lora_parity.analysis import statistics
from lora_parity.analysis.records.questions import Asking, Question
from lora_parity.analysis.records.replay import Replay, Turn
from lora_parity.analysis.scores.answers import Matcher
from lora_parity.analysis.scores.comparison import Comparison
from lora_parity.analysis.scores.flips import Paired
from lora_parity.analysis.statistics import Estimate, rounded, sign_test
from lora_parity.results.findings import Finding
from lora_parity.results.shapes import Fields
from lora_parity.results.wording import coded_finding
from lora_parity_harness.protocol import Item
from lora_parity_harness.requests import Choices, ChooseRequest, GenerateRequest, TokenizeRequest

#: With a p-value under this, the accuracy has changed.
SIGNIFICANT = 0.01
#: With more than this share of the answers changed, and not at near-ties, equal accuracy is not yet agreement.
MOST_CHANGED = 0.05
#: A finding lists the ids of at most this many cases of a kind.
MOST_LISTED = 100


@dataclass(frozen=True)
class _Accuracy:
    """How both sides did on the cases that have an expected answer."""

    cases: int
    #: The share of right answers on the left side, and on the right side.
    before: float
    after: float
    change: Estimate
    #: The number of cases that only the left side gets right, and that only the right side does.
    lost: int
    gained: int
    p_value: float

    def figures(self) -> dict[str, Any]:
        """Returns what it adds to a finding's figures."""
        return {
            "accuracy": rounded(self.after),
            "reference_accuracy": rounded(self.before),
            "lost": self.lost,
            "gained": self.gained,
            **self.change.figures("accuracy_change"),
            "p_value": rounded(self.p_value),
        }

    def fields(self) -> Fields:
        """Returns what it adds to the fields of a finding's reason."""
        return {
            "before": self.before,
            "after": self.after,
            "lost": self.lost,
            "gained": self.gained,
            "p_value": self.p_value,
        }

    def cases_needed(self) -> int:
        """Returns about how many cases would make a change of this size significant. The change must not be 0."""
        # This is the normal approximation of the test, with its continuity correction roughly in the 8.
        factor = 8 * (self.lost + self.gained) / (self.lost - self.gained) ** 2
        return math.ceil(self.cases * max(factor, 1.5))


def questions(replay: Replay) -> Asking[None]:
    """Asks for the answer to each of the task's cases: one of its choices, or else text that is not sampled."""
    task = replay.spec.task
    assert task
    if task.match == "choice":
        choices = [Choices(case.sent, list(case.choices or ())) for case in task.cases]
        yield from replay.ask("answers", ChooseRequest(choices, replay.adapter))
        return

    tokenizing = TokenizeRequest([case.sent for case in task.cases])
    tokens = yield Question("ids of the task", tokenizing, Turn.ADAPTER, replay.run, aside=True)
    if not tokens.ok:
        # The same failure then stands for the answers.
        yield from replay.ask("answers", tokenizing)
        return
    if replay.check_lengths:
        replay.check_lengths(task.cases, tokens)

    settings = replay.generation
    if settings.get("do_sample"):
        settings = settings | {"do_sample": False}
    prompts = [case.as_prompt(item["ids"]) for case, item in zip(task.cases, tokens.items, strict=True)]
    yield from replay.ask("answers", GenerateRequest(prompts, replay.adapter, settings))


def check(comparison: Comparison) -> Finding:
    """Returns whether the accuracy is the same, and whether few enough answers have changed to be sure of that."""
    task = comparison.task
    assert task
    matcher = Matcher(task.match, task.pattern)
    answers = zip(task.cases, comparison.left.items("answers"), comparison.right.items("answers"), strict=True)
    changed: list[Paired] = []
    marks = []
    for case, left, right in answers:
        if matcher.answer(left["text"]) != matcher.answer(right["text"]):
            changed.append((case.id, left, right))
        if case.expected:
            left_is_right = matcher.is_right(left["text"], case.expected)
            right_is_right = matcher.is_right(right["text"], case.expected)
            marks.append((left_is_right, right_is_right))

    total = len(task.cases)
    ties = _near_ties(changed, comparison)
    faults = [case_id for case_id, _, _ in changed if case_id not in ties]
    figures: dict[str, Any] = {
        "cases": total,
        "match": matcher.match,
        "match_rate": rounded(1 - len(changed) / total),
        "differing": faults[:MOST_LISTED],
        "near_ties": ties[:MOST_LISTED],
    }
    fields: Fields = {"count": len(changed), "total": total}
    accuracy = _accuracy(marks)
    if accuracy:
        figures |= accuracy.figures()
        fields |= accuracy.fields()

    if accuracy and accuracy.p_value < SIGNIFICANT:
        return coded_finding("differs", "task", figures, **fields)
    if len(faults) <= MOST_CHANGED * total:
        return Finding("agree", figures=figures)
    if accuracy is None:
        return coded_finding("differs" if comparison.in_float32 else "inconclusive", "task", figures, **fields)
    if accuracy.lost == accuracy.gained:
        return coded_finding("inconclusive", "task_even", figures, **fields)
    needed = accuracy.cases_needed()
    figures["cases_needed"] = needed
    fields["needed"] = needed
    return coded_finding("inconclusive", "task", figures, **fields)


def _accuracy(marks: Sequence[tuple[bool, bool]]) -> _Accuracy | None:
    """Returns both sides' accuracy, or None without marks. A mark says whether either side got a case right."""
    changes = np.array([right - left for left, right in marks])
    change = statistics.mean(np.arange(len(marks)), changes)
    if change is None:
        return None
    lost = marks.count((True, False))
    gained = marks.count((False, True))
    return _Accuracy(
        cases=len(marks),
        before=sum(left for left, _ in marks) / len(marks),
        after=sum(right for _, right in marks) / len(marks),
        change=change,
        lost=lost,
        gained=gained,
        p_value=sign_test(lost, gained),
    )


def _near_ties(changed: list[Paired], comparison: Comparison) -> list[str]:
    """Returns the ids of the cases whose answer has changed at a near-tie."""
    generated = all("ids" in left for _, left, _ in changed)
    if generated:
        return comparison.flips(changed).ties
    margin = comparison.tolerance().max_abs
    return [case for case, left, right in changed if _is_close_choice(left, right, margin)]


def _is_close_choice(left: Item, right: Item, margin: float) -> bool:
    """Returns whether each side rates the choice that the other side makes within `margin` of its own."""
    left_logprobs = _finite_logprobs(left)
    right_logprobs = _finite_logprobs(right)
    if left_logprobs is None or right_logprobs is None:
        return False
    left_choice = left_logprobs.index(max(left_logprobs))
    right_choice = right_logprobs.index(max(right_logprobs))
    left_lead = left_logprobs[left_choice] - left_logprobs[right_choice]
    right_lead = right_logprobs[right_choice] - right_logprobs[left_choice]
    return max(left_lead, right_lead) <= margin


def _finite_logprobs(item: Item) -> list[float] | None:
    """Returns the item's logprobs, or None if any of them is not finite."""
    finite = [logprob for logprob in item["logprobs"] if logprob is not None]
    return finite if len(finite) == len(item["logprobs"]) else None
