"""Figures from arrays, on cases of uneven lengths, with gaps and with a shared start."""

import math

import pytest

from lora_parity.analysis.records.score_table import ScoreTable
from lora_parity.analysis.scores.logprobs import Distance
from lora_parity.analysis.scores.top_tokens import top_figures


def test_a_shared_start_counts_once_and_what_either_side_lacks_is_broken():
    left = [{"ids": [1, 2, 3, 4], "logprobs": [-1, -1, -1]}, {"ids": [1, 2, 5, 6, 7], "logprobs": [-1, -1, None, -1]}]
    right = [{"logprobs": [-1.5, -1, -2]}, {"logprobs": [-5, -3, -1]}, {"logprobs": [-9]}]
    distance = Distance.of(ScoreTable.of(left), ScoreTable.of(right), ["one", "two"])
    assert (distance.gaps.tolist(), distance.cases.tolist()) == ([0.5, 0, 1, 2], [0, 0, 0, 1])
    assert (distance.mean_abs, distance.max_abs, distance.worst_case, distance.broken) == (0.875, 4, "two", 2)


@pytest.mark.parametrize("items", [[], [{"logprobs": []}], [{"logprobs": [None], "top": [[]]}]])
def test_no_scores_give_no_figures(items):
    table = ScoreTable.of(items)
    distance = Distance.of(table, table, ["one"])
    assert (distance.tokens, distance.mean_abs, distance.max_abs, distance.worst_case) == (0, 0, 0, None)
    assert top_figures(table, table) == {}


def test_top_tokens_are_matched_by_id_in_any_order():
    def table(*tops):
        rows = [[[token, math.log(share)] for token, share in top.items()] for top in tops]
        return ScoreTable.of([{"logprobs": [-1] * 3, "top": rows}])

    figures = top_figures(table({7: 0.5, 0: 0.25, 9: 0.1}, {4: 0.9}, {4: 0.9}), table({0: 0.5, 7: 0.25}, {4: 0.9}))
    kl = 0.5 * math.log(2) + 0.25 * math.log(0.5)
    assert (figures["top1"], figures["kl"]) == (0.5, pytest.approx(kl / 2, rel=1e-3))
