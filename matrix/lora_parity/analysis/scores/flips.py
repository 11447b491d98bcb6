"""Finds where two sides' outputs part, and sorts those cases into faults and near-ties."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from lora_parity.analysis.records.score_table import ScoreTable
from lora_parity.analysis.scores.logprobs import Distance
from lora_parity.analysis.scores.near_ties import TieRule, is_near_tie, is_steered, passes_over_likeliest
from lora_parity.core.text import first_difference
from lora_parity.results.shapes import Fields
from lora_parity_harness.protocol import Item

#: A case's id, and its item on either side.
Paired = tuple[str, Item, Item]
#: An example of a changed answer quotes at most this many characters of either side.
QUOTED_CHARACTERS = 60


@dataclass(frozen=True)
class Flips:
    """The cases in which two sides generate other tokens, sorted into faults and near-ties."""

    #: All cases, whether they differ or not.
    paired: Sequence[Paired]
    #: The cases that differ, and don't part at a near-tie.
    faults: list[Paired]
    #: The ids of the cases that part at a near-tie.
    ties: list[str]
    #: For each side, whether it chooses by scores that no record holds, as with a penalty or beams.
    #: It is looked into only if some case differs.
    steered: list[bool]

    @classmethod
    def of(cls, paired: Sequence[Paired], rule: TieRule) -> Flips:
        """Returns the flips among these outputs."""
        paired = [(case, left, _comparable_output(left, right)) for case, left, right in paired]
        differing = [(case, left, right) for case, left, right in paired if left["ids"] != right["ids"]]
        if not differing:
            return cls(paired, faults=[], ties=[], steered=[False, False])

        left_outputs = [left for _, left, _ in paired]
        right_outputs = [right for _, _, right in paired]
        steered = [is_steered(left_outputs), is_steered(right_outputs)]

        ties = []
        for case, left, right in differing:
            position = first_difference(left["ids"], right["ids"])
            passed_over = passes_over_likeliest(left, position) or passes_over_likeliest(right, position)
            if passed_over and not all(steered):
                # What steers only one side has decided this token, and not rounding.
                continue
            if is_near_tie(left, right, rule):
                ties.append(case)
        faults = [(case, left, right) for case, left, right in differing if case not in ties]
        return cls(paired, faults, ties, steered)

    @property
    def hides_ties(self) -> bool:
        """Whether both sides are steered, so that a near-tie could not be seen in their logprobs."""
        return all(self.steered)

    def figures(self) -> dict[str, Any]:
        """Returns the figures that a finding gives of these flips."""
        differing = [case for case, _, _ in self.faults]
        return {"cases": len(self.paired), "differing": differing, "near_ties": self.ties}

    def distance(self, *, rivals: bool = False) -> Distance:
        """Returns the distance between the logprobs of the generated tokens, up to where each case's outputs part.

        With `rivals`, the other top tokens count too. They show a change where the chosen token is all but certain.
        """
        left_items: list[Item] = []
        right_items: list[Item] = []
        for _, left, right in self.paired:
            pairs = _shared_logprobs(left, right, rivals=rivals)
            left_items.append({"logprobs": [logprob for logprob, _ in pairs]})
            right_items.append({"logprobs": [logprob for _, logprob in pairs]})
        names = [case for case, _, _ in self.paired]
        return Distance.of(ScoreTable.of(left_items), ScoreTable.of(right_items), names)

    def longer_and_shorter(self) -> tuple[int, int]:
        """Returns how many of the faulty answers are longer on the right side, and how many are shorter."""
        changes = [len(right["ids"]) - len(left["ids"]) for _, left, right in self.faults]
        longer = sum(change > 0 for change in changes)
        shorter = sum(change < 0 for change in changes)
        return longer, shorter

    def fields(self) -> Fields:
        """Returns the fields of a reason that says how many answers change. The first fault is its example."""
        case, left, right = self.faults[0]
        left_text = left["text"][:QUOTED_CHARACTERS]
        right_text = right["text"][:QUOTED_CHARACTERS]
        if left_text != right_text:
            example = f"{case}: {left_text!r} → {right_text!r}"
        else:
            position = first_difference(left["ids"], right["ids"])
            quoted = slice(position, position + 3)
            example = f"{case}: ids {left['ids'][quoted]} → {right['ids'][quoted]} from token {position}"
        return {"count": len(self.faults), "total": len(self.paired), "example": example}


def _comparable_output(left: Item, right: Item) -> Item:
    """Returns the right output. Where either side gave only text, the same text stands for the same ids."""
    only_text = left.get("from_text") or right.get("from_text")
    if only_text and left["text"].strip() == right["text"].strip():
        return {"ids": left["ids"], "text": right["text"]}
    return right


def _shared_logprobs(left: Item, right: Item, *, rivals: bool) -> list[tuple[float | None, float | None]]:
    """Returns both sides' logprobs of each token before two outputs part, and with `rivals` of other top tokens too."""
    if "logprobs" not in left or "logprobs" not in right:
        return []
    shared_positions = range(first_difference(left["ids"], right["ids"]))
    pairs = [(left["logprobs"][position], right["logprobs"][position]) for position in shared_positions]
    if not rivals:
        return pairs
    for position in shared_positions:
        right_top = dict(right["top"][position])
        for token, logprob in left["top"][position]:
            if token in right_top and token != left["ids"][position]:
                pairs.append((logprob, right_top[token]))
    return pairs
