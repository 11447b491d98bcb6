"""Whether two generated outputs part at a near-tie, where rounding alone can decide which token wins."""

from collections.abc import Sequence
from dataclasses import dataclass

from lora_parity.core.text import first_difference
from lora_parity_harness.protocol import Item, TopTokens

#: A chosen token's logprob may lie this far under that of the likeliest token, and still count as the likeliest.
LIKELIEST_SLACK = 1e-5


@dataclass(frozen=True)
class TieRule:
    """When two tokens count as almost equally likely."""

    #: Each side must rate the other's token within this much of its own.
    margin: float
    #: Whether a side that gives no top tokens leaves the decision to the other.
    one_side_suffices: bool = False
    #: Whether a token that is not among the top ones may be taken to be as likely as the last of those.
    beyond_top: bool = False


def is_near_tie(left: Item, right: Item, rule: TieRule) -> bool:
    """Returns whether, where the outputs first part, each side rates the other's token almost as its own."""
    position = first_difference(left["ids"], right["ids"])
    if position >= min(len(left["ids"]), len(right["ids"])):
        return False

    rating_sides = 0
    for output, other in ((left, right), (right, left)):
        top = _top_tokens(output, position)
        if not top:
            continue
        chosen = output["logprobs"][position]
        rival = dict(top).get(other["ids"][position], top[-1][1] if rule.beyond_top else None)
        if chosen is None or rival is None:
            return False
        if abs(chosen - rival) > rule.margin:
            return False
        rating_sides += 1
    needed_sides = 1 if rule.one_side_suffices else 2
    return rating_sides >= needed_sides


def passes_over_likeliest(output: Item, position: int) -> bool:
    """Returns whether the token at this position is not the side's own likeliest, as happens after a penalty."""
    top = _top_tokens(output, position)
    if not top:
        return False
    chosen = output["logprobs"][position] or 0
    _, likeliest = top[0]
    return chosen < likeliest - LIKELIEST_SLACK


def is_steered(outputs: Sequence[Item]) -> bool:
    """Returns whether a side chooses its tokens by scores that no record holds, as with a penalty or with beams."""
    for output in outputs:
        if "top" not in output:
            return True
        if any(passes_over_likeliest(output, position) for position in range(len(output["ids"]))):
            return True
    return False


def _top_tokens(output: Item, position: int) -> TopTokens:
    """Returns the likeliest tokens at this position. There are none if the engine gave none."""
    tops = output.get("top", [])
    return tops[position] if position < len(tops) else []
