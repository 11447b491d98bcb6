"""Where two outputs for one prompt part, and whether rounding explains it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from lora_parity.analysis.logprobs import Distance, Paired
from lora_parity.core.text import first_difference
from lora_parity.results.mappings import Fields
from lora_parity_harness.protocol import Item


def overruled(item: Item, at: int) -> bool:
    """Whether the token there is not the side's own likeliest, as after a penalty."""
    top = item.get("top", ())
    return at < len(top) and bool(top[at]) and (item["logprobs"][at] or 0) < top[at][0][1] - 1e-5


def overrules(items: Iterable[Item]) -> bool:
    return any(overruled(item, at) for item in items for at in range(len(item["ids"])))


def is_near_tie(left: Item, right: Item, margin: float, *, blind: bool = False) -> bool:
    """Whether, where the two first part, each side rates the other's token almost like its own.

    With `blind`, a side that gives no top tokens leaves that to the other.
    """
    at = first_difference(left["ids"], right["ids"])
    if at >= min(len(left["ids"]), len(right["ids"])):
        return False
    rating = [(own, other) for own, other in ((left, right), (right, left)) if any(own.get("top", ())[at : at + 1])]
    rated = [(own["logprobs"][at], dict(own["top"][at]).get(other["ids"][at])) for own, other in rating]
    close = all(chosen is not None and rival is not None and abs(chosen - rival) <= margin for chosen, rival in rated)
    return close and len(rated) >= (1 if blind else 2)


@dataclass(frozen=True)
class Flips:
    paired: Sequence[Paired]
    faults: list[Paired]
    #: The ids of the cases that part at a near-tie.
    ties: list[str]
    #: For each side, whether it chooses by scores that no record holds, as with a penalty or beams.
    steered: list[bool]

    @classmethod
    def of(cls, paired: Sequence[Paired], margin: float, *, blind: bool = False) -> Flips:
        sides = [left for _, left, _ in paired], [right for _, _, right in paired]
        steered = [overrules(items) or not all("top" in item for item in items) for items in sides]

        def is_tie(left: Item, right: Item) -> bool:
            at = first_difference(left["ids"], right["ids"])
            one_sided = not all(steered) and (overruled(left, at) or overruled(right, at))
            return not one_sided and is_near_tie(left, right, margin, blind=blind)

        differing = [(case, left, right) for case, left, right in paired if left["ids"] != right["ids"]]
        ties = [case for case, left, right in differing if is_tie(left, right)]
        return cls(paired, [entry for entry in differing if entry[0] not in ties], ties, steered)

    @property
    def hidden(self) -> bool:
        """Whether a near-tie could not be seen."""
        return all(self.steered)

    def figures(self) -> dict[str, Any]:
        return {"cases": len(self.paired), "differing": [case for case, _, _ in self.faults], "near_ties": self.ties}

    def distance(self, *, rivals: bool = False) -> Distance:
        """Of the logprobs while decoding, up to where the two part.

        With `rivals`, also of the other top tokens, which show a change where the chosen one is all but certain.
        """
        compared = []
        for case, a, b in self.paired:
            end = first_difference(a["ids"], b["ids"]) if "logprobs" in a and "logprobs" in b else 0
            pairs = [(a["logprobs"][at], b["logprobs"][at]) for at in range(end)]
            for at in range(end if rivals else 0):
                others = dict(b["top"][at])
                pairs += [(v, others[token]) for token, v in a["top"][at] if token in others and token != a["ids"][at]]
            compared.append((case, {"logprobs": [x for x, _ in pairs]}, {"logprobs": [y for _, y in pairs]}))
        return Distance.of(compared)

    def lengths(self) -> tuple[int, int]:
        """How many of the changed answers are longer on the right, and how many shorter."""
        changes = [len(right["ids"]) - len(left["ids"]) for _, left, right in self.faults]
        return sum(change > 0 for change in changes), sum(change < 0 for change in changes)

    def fields(self) -> Fields:
        """For a reason that says how many answers change."""
        case, left, right = self.faults[0]
        example = f"{case}: {left['text'][:60]!r} → {right['text'][:60]!r}"
        if left["text"][:60] == right["text"][:60]:
            at = first_difference(left["ids"], right["ids"])
            example = f"{case}: ids {left['ids'][at : at + 3]} → {right['ids'][at : at + 3]} from token {at}"
        return {"count": len(self.faults), "total": len(self.paired), "example": example}
