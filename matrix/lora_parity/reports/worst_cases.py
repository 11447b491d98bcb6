"""Finds the cases in which two records differ most, and cuts out the place where each one parts."""

import itertools
import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from lora_parity.core.text import first_difference

MOST_CASES = 3
#: So many tokens are shown on either side of the marked one; or so many characters, for text without tokens.
TOKENS_AROUND = 10
CHARACTERS_AROUND = 40

#: The content of a record's file, and one of its items, which is the answer to one case.
RecordJson = Mapping[str, Any]
ItemJson = Mapping[str, Any]


@dataclass(frozen=True)
class CaseView:
    """One side of a case, around the token at which the two sides part."""

    name: str
    before: str
    #: This is None where the side has ended.
    token: str | None
    after: str
    logprob: float | None
    #: The likeliest tokens there, with their logprobs.
    top: list[tuple[str, float]]


@dataclass(frozen=True)
class WorstCase:
    """A case in which a check's two sides differ much."""

    check: str
    case: str
    position: int
    sides: list[CaseView]

    @classmethod
    def from_json(cls, document: Mapping[str, Any]) -> "WorstCase":
        """Reads an entry of `worst_cases` in what `explain` returns."""
        sides = [CaseView(**side) for side in document["sides"]]
        return cls(document["check"], document["case"], document["position"], sides)


class _CaseAnswers(NamedTuple):
    """The two answers to one case."""

    case: str
    left: ItemJson
    right: ItemJson


class _Parting(NamedTuple):
    """Where two answers part, and how bad that is."""

    position: int
    #: Other tokens are worse than other logprobs. Among the first an earlier one is worse; among the second, a larger.
    badness: tuple[bool, float]


def worst_cases(
    check: str, figures: Mapping[str, Any], left: RecordJson, right: RecordJson, cases: Sequence[str]
) -> list[WorstCase]:
    """Returns the worst few cases of a check, given its figures, its own record from each side, and the cases' ids."""
    limit = figures.get("tolerance", {}).get("max_abs", math.inf)
    near_ties = figures.get("near_ties", ())
    differing = []
    for answers in _paired_answers(check, figures, left, right, cases):
        if parting := _parting(answers.left, answers.right, limit):
            differing.append((answers, parting))

    def rank(entry: tuple[_CaseAnswers, _Parting]) -> tuple[bool, tuple[bool, float]]:
        answers, parting = entry
        return answers.case not in near_ties, parting.badness

    left_name, right_name = ("alone", "not alone") if check == "batch" else ("reference", "this run")
    pieces = {**left.get("pieces", {}), **right.get("pieces", {})}
    # Cases with one template can all part at the same place in it, and then one of them is enough.
    worst_by_place: dict[Hashable, WorstCase] = {}
    for answers, parting in sorted(differing, key=rank, reverse=True):
        views = [
            _view(left_name, answers.left, pieces, parting.position),
            _view(right_name, answers.right, pieces, parting.position),
        ]
        place = tuple((view.before, view.token) for view in views)
        worst_by_place.setdefault(place, WorstCase(check, answers.case, parting.position, views))
        if len(worst_by_place) == MOST_CASES:
            break
    return list(worst_by_place.values())


def logprob_gaps(left: ItemJson, right: ItemJson) -> list[float]:
    """Returns how far two answers' logprobs are apart at each position.

    A missing logprob is infinitely far off, unless it is one that the engine can't be asked for.
    """
    gaps = []
    unscored = {*left.get("unscored", ()), *right.get("unscored", ())}
    for index, (first, second) in enumerate(zip(left.get("logprobs", ()), right.get("logprobs", ()), strict=False)):
        if index in unscored:
            gaps.append(0.0)
        elif first is None or second is None:
            gaps.append(math.inf)
        else:
            gaps.append(abs(first - second))
    return gaps


def _paired_answers(
    check: str, figures: Mapping[str, Any], left: RecordJson, right: RecordJson, cases: Sequence[str]
) -> Iterator[_CaseAnswers]:
    """Yields the answers that the check compares. `batch` holds a run against itself, so both are in `right`."""
    if check == "batch":
        (item,) = right["items"]
        for way in figures.get("failed_ways") or figures["ways"]:
            for number, (alone, not_alone) in enumerate(item[way], 1):
                yield _CaseAnswers(f"prompt {number}, {way}", alone, not_alone)
        return
    names = iter(cases)
    if len(cases) != len(right["items"]):
        names = (f"case {number}" for number in itertools.count(1))
    yield from map(_CaseAnswers, names, left["items"], right["items"])


def _parting(left: ItemJson, right: ItemJson, limit: float) -> _Parting | None:
    """Returns where two answers part, or None if they are the same.

    That is at the first other token. If there is none, it is at the first logprob that is off by more than the limit,
    or else at the one that is off the most.
    """
    key = "ids" if "ids" in left else "text"
    if left[key] != right[key]:
        position = first_difference(left[key], right[key])
        return _Parting(position, (True, -position))
    gaps = logprob_gaps(left, right) if key == "ids" else []
    if not any(gaps):
        return None
    over_limit = [index for index, gap in enumerate(gaps) if gap > limit]
    worst_index = over_limit[0] if over_limit else gaps.index(max(gaps))
    unscored_tokens = len(left["ids"]) - len(gaps)
    return _Parting(unscored_tokens + worst_index, (False, max(gaps)))


def _view(name: str, item: ItemJson, pieces: Mapping[str, str], position: int) -> CaseView:
    """Returns one side of a case around a position. `pieces` has the text of each token id."""
    if "ids" not in item:
        return _text_view(name, item["text"], position)
    ids = item["ids"]
    before = _spelled(ids[max(0, position - TOKENS_AROUND) : position], pieces)
    token = _spelled([ids[position]], pieces) if position < len(ids) else None
    after = _spelled(ids[position + 1 : position + TOKENS_AROUND], pieces)
    logprobs = item.get("logprobs", [])
    # The first token of a scored text has no logprob.
    unscored_tokens = len(ids) - len(logprobs)
    index = position - unscored_tokens
    if not 0 <= index < len(logprobs):
        return CaseView(name, before, token, after, None, [])
    top = []
    if item.get("top"):
        top = [(_spelled([token_id], pieces), logprob) for token_id, logprob in item["top"][index]]
    return CaseView(name, before, token, after, logprobs[index], top)


def _text_view(name: str, text: str, position: int) -> CaseView:
    before = text[max(0, position - CHARACTERS_AROUND) : position]
    character = text[position : position + 1] or None
    after = text[position + 1 : position + CHARACTERS_AROUND]
    return CaseView(name, before, character, after, None, [])


def _spelled(ids: Sequence[int], pieces: Mapping[str, str]) -> str:
    return "".join(pieces.get(str(token_id), f"<{token_id}>") for token_id in ids)
