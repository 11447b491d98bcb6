"""The cases in which two sides differ most, each with the first token at which they do."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from lora_parity.ladder import LADDER
from lora_parity.results.sequences import first_difference

MOST_CASES = 3
#: Tokens shown on either side of the marked one; for text without tokens, characters.
AROUND = 10
CHARACTERS = 40

#: The content of a record's file.
Record = Mapping[str, Any]


@dataclass(frozen=True)
class View:
    """One side of a case."""

    name: str
    before: str
    #: None where this side has ended.
    token: str | None
    after: str
    logprob: float | None
    #: The likeliest tokens there, with their logprobs.
    top: list[tuple[str, float]]


@dataclass(frozen=True)
class Worst:
    check: str
    case: str
    position: int
    sides: list[View]


def _view(name: str, item: Mapping[str, Any], pieces: Mapping[str, str], at: int) -> View:
    if "ids" not in item:
        text = item["text"]
        before, after = text[max(0, at - CHARACTERS) : at], text[at + 1 : at + CHARACTERS]
        return View(name, before, text[at : at + 1] or None, after, None, [])

    def spelled(ids: Sequence[int]) -> str:
        return "".join(pieces.get(str(token), f"<{token}>") for token in ids)

    ids, logprobs = item["ids"], item.get("logprobs", [])
    # Scores begin at the second token.
    scored = at - (len(ids) - len(logprobs))
    known = 0 <= scored < len(logprobs)
    return View(
        name,
        spelled(ids[max(0, at - AROUND) : at]),
        spelled(ids[at : at + 1]) if at < len(ids) else None,
        spelled(ids[at + 1 : at + AROUND]),
        logprobs[scored] if known else None,
        [(spelled([token]), logprob) for token, logprob in item["top"][scored]] if known and item.get("top") else [],
    )


def _gaps(left: Mapping[str, Any], right: Mapping[str, Any]) -> list[float]:
    pairs = zip(left.get("logprobs", ()), right.get("logprobs", ()), strict=False)
    return [float("inf") if a is None or b is None else abs(a - b) for a, b in pairs]


def _place(left: Mapping[str, Any], right: Mapping[str, Any], limit: float) -> tuple[tuple[int, float], int] | None:
    """How bad the case is, and where it first differs: in its tokens, or else by more than the limit or the most."""
    key = "ids" if "ids" in left else "text"
    at = first_difference(left[key], right[key])
    if left[key] != right[key]:
        return (1, -at), at
    gaps = _gaps(left, right) if key == "ids" else []
    if not any(gaps):
        return None
    at = next((at for at, gap in enumerate(gaps) if gap > limit), gaps.index(max(gaps)))
    return (0, max(gaps)), at + len(left["ids"]) - len(gaps)


def _pairs(
    check: str, finding: Mapping[str, Any], left: Record, right: Record, cases: Sequence[str]
) -> Iterator[tuple[str, Any, Any]]:
    if check == "batch":
        (item,) = right["items"]
        for way in finding.get("failed_ways") or finding["ways"]:
            yield from ((f"prompt {at}, {way}", alone, sent) for at, (alone, sent) in enumerate(item[way], 1))
        return
    names = cases if len(cases) == len(right["items"]) else (f"case {at}" for at in itertools.count(1))
    yield from zip(names, left["items"], right["items"], strict=False)


def worst_cases(
    check: str, finding: Mapping[str, Any], left: Record, right: Record, cases: Sequence[str]
) -> list[Worst]:
    """The records are those that `record_of` names."""
    limit = finding.get("tolerance", {}).get("max_abs", float("inf"))
    places = [(_place(a, b, limit), case, a, b) for case, a, b in _pairs(check, finding, left, right, cases)]
    ties = finding.get("near_ties", ())
    ranked = sorted(
        (((case not in ties, place[0]), place[1], case, a, b) for place, case, a, b in places if place),
        key=lambda entry: entry[0],
        reverse=True,
    )
    names = ("alone", "not alone") if check == "batch" else ("reference", "this run")
    pieces = {**left.get("pieces", {}), **right.get("pieces", {})}
    # Cases with one template can all part at the same place in it.
    found: dict[object, Worst] = {}
    for _, at, case, a, b in ranked:
        views = [_view(names[0], a, pieces, at), _view(names[1], b, pieces, at)]
        found.setdefault(tuple((view.before, view.token) for view in views), Worst(check, case, at, views))
        if len(found) == MOST_CASES:
            break
    return list(found.values())


def record_of(check: str) -> str | None:
    """The record that has the check's cases side by side."""
    return None if check == "sampling" else LADDER[check][-1]
