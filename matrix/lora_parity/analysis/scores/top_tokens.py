"""Figures that compare the likeliest tokens of two sides, position by position."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from lora_parity.analysis import statistics
from lora_parity.analysis.records.score_table import ScoreTable, with_common_rows
from lora_parity.analysis.scores.logprobs import Distance
from lora_parity.analysis.statistics import Array
from lora_parity_harness.protocol import Item, TopTokens

#: Logprobs are kept to seven places, so a smaller probability than this is not known.
LEAST_KNOWN = 1e-7


def top_figures(left: ScoreTable, right: ScoreTable) -> dict[str, Any]:
    """Returns how often the likeliest token is the same, and an estimate of the KL divergence from the top tokens.

    There are no figures if no position has top tokens on both sides.
    """
    left, right = with_common_rows(left, right)
    counted = left.is_new & left.has_top & right.has_top
    cases = left.cases[counted]
    same_likeliest = left.top_ids[:, 0] == right.top_ids[:, 0]
    top1 = statistics.mean(cases, same_likeliest[counted])
    kl = statistics.mean(cases, _kl_divergences(left, right)[counted])
    if top1 is None or kl is None:
        return {}
    return top1.figures("top1") | kl.figures("kl")


def _kl_divergences(left: ScoreTable, right: ScoreTable) -> Array:
    """Returns each row's KL divergence over the top tokens that both sides list, with all other tokens taken as one.

    It can't exceed the true KL divergence.
    """
    right_logprobs = left.top_as_rated_by(right)
    in_both = ~np.isnan(right_logprobs)
    p = _distributions(left.top_logprobs, in_both)
    q = _distributions(right_logprobs, in_both)
    terms = p * np.log(np.maximum(p, LEAST_KNOWN) / np.maximum(q, LEAST_KNOWN))
    return np.maximum(0, terms.sum(axis=1, where=p > LEAST_KNOWN))


def _distributions(logprobs: Array, kept: Array) -> Array:
    """Returns each row's probabilities of the kept tokens, and in a last column the probability of all others."""
    probabilities = np.where(kept, np.exp(logprobs), 0)
    rest = 1 - probabilities.sum(axis=1)
    return np.column_stack([probabilities, rest])


def top_distance(answers: Sequence[TopTokens], expected: Sequence[TopTokens]) -> Distance:
    """Returns the distance between the likeliest tokens at some positions, and those that are expected there.

    A token that is not among the expected ones can be no likelier than the last of those, and is taken to be just so.
    """
    given: list[float | None] = []
    wanted: list[float | None] = []
    for answer, expected_top in zip(answers, expected, strict=True):
        if not answer or not expected_top:
            # Logprobs that are not finite have been left out.
            given.append(None)
            wanted.append(None)
            continue
        expected_logprobs = dict(expected_top)
        least = min(expected_logprobs.values())
        for token, logprob in answer:
            given.append(logprob)
            wanted.append(expected_logprobs.get(token, min(logprob, least)))
    return Distance.between([Item(logprobs=given)], [Item(logprobs=wanted)])
