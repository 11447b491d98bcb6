"""How much of one change in logprobs is found in another. Rounding averages out of it, and a wrong scale doesn't."""

from __future__ import annotations

from lora_parity.checks import statistics
from lora_parity.checks.logprobs import new_from
from lora_parity.checks.sides import Side
from lora_parity.checks.statistics import Estimate
from lora_parity.ladder import VARIED
from lora_parity_harness.protocol import Item

#: A side, and the name of a record of its scores.
Scores = tuple[Side, str]
#: A logprob above this can hardly rise, and falls little with a weaker adapter.
SATURATED = -0.2


def aligned(*scores: Scores) -> list[tuple[Item, ...]]:
    """The items that all have, of the script and then of the varied texts."""
    found = list(zip(*(side.items(name) for side, name in scores), strict=False))
    if all(side.has(VARIED[name]) for side, name in scores):
        found += zip(*(side.items(VARIED[name]) for side, name in scores), strict=False)
    return found


def share(of: tuple[Scores, Scores], within: tuple[Scores, Scores]) -> Estimate | None:
    """Each change is its first scores minus its second. 1 means that `within` holds all of `of`."""
    items = aligned(*of, *within)
    return statistics.ratio(
        [
            [
                ((c - d) * (a - b), (a - b) ** 2)
                for a, b, c, d in zip(*(item["logprobs"][start:] for item in case), strict=False)
                if None not in (a, b, c, d) and a < SATURATED
            ]
            for case, start in zip(items, new_from(case[0] for case in items), strict=True)
        ]
    )


def slope(clean: Side, left: Side, right: Side) -> Estimate | None:
    """1 if `right` applies the adapter as `left` does, 0 if it drops it, and near k if it scales it by k.

    The adapter's effect is taken from `clean`. If that shared its rounding with `left`, the slope would be too low.
    """
    effect = (clean, "adapter_scores"), (clean, "base_scores")
    more = share(effect, ((right, "adapter_scores"), (left, "adapter_scores")))
    return more and Estimate(1 + more.value, 1 + more.low, 1 + more.high, more.count)
