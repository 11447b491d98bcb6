import dataclasses
import math

import pytest

from lora_parity.analysis.scores.comparison import Comparison
from lora_parity.analysis.verdicts.ladder import climb
from lora_parity.analysis.verdicts.status import CellStatus, status_of
from lora_parity.core.engines import engine_type
from lora_parity_harness.protocol import Record
from support.records import CASES, CHECKS, against_healthy, output, scores, side


def judge(comparison):
    findings = climb(comparison, CHECKS)
    return findings, [name for name, finding in findings.items() if finding.status == "differs"]


@pytest.mark.parametrize(
    ("changes", "failed"),
    [
        ({}, []),
        ({"base_scores": scores(5e-5), "adapter_scores": scores(1 + 5e-5)}, []),
        ({"prompt_ids": [{"ids": [0, 1, 2]}, {"ids": [1, 2]}]}, ["tokens"]),
        ({"base_scores": scores(0.3), "adapter_scores": scores(1.3)}, ["base", "adapter"]),
        ({"adapter_scores": scores(1.01)}, ["adapter"]),
        ({"adapter_scores": [{"logprobs": [-2, -3, None]}] * 2}, ["adapter"]),
        ({"adapter_scores": [{"logprobs": [-2, -3]}] * 2}, ["adapter"]),
        ({"greedy": [output([5, 7]), output([5, 6])]}, ["greedy"]),
        ({"greedy": [output([5]), output([5, 6])]}, ["greedy"]),
        ({"greedy": [output([5, 6], -0.2)] * 2}, ["greedy"]),
        ({"generation": [{"ids": [5], "text": "b"}] * 2}, ["generation"]),
        ({"text": [{"text": " hello"}] * 2}, ["text"]),
    ],
)
def test_each_fault_fails_its_own_rung(changes, failed):
    assert judge(against_healthy(side(**changes)))[1] == failed


def test_figures_are_the_mean_and_largest_difference():
    candidate = side(base_scores=[{"logprobs": [-1, -2, -3]}, {"logprobs": [-1, -2.6, -3]}])
    figures = judge(against_healthy(candidate))[0]["base"].figures
    assert figures.items() >= {"mean_abs": 0.1, "max_abs": 0.6, "tokens": 6, "worst_case": "two"}.items()
    assert figures["tolerance"] == {"mean_abs": 0.0005, "max_abs": 0.005, "source": "default"}


def test_a_shared_prefix_counts_once():
    def scored(*gaps):
        return [{"ids": [7, 8, last], "logprobs": [-1 - gaps[0], -1 - gap]} for last, gap in enumerate(gaps[1:])]

    comparison = Comparison(side(base_scores=scored(0, 0, 0)), side(base_scores=scored(0.3, 0.0, 0.6)), CASES)
    figures = climb(comparison, ["base"])["base"].figures
    assert (figures["tokens"], figures["mean_abs"]) == (3, 0.3)


def test_top_tokens_give_an_agreement_rate_and_a_kl():
    def scored(p):
        top = sorted([[1, math.log(p)], [2, math.log(1 - p)]], key=lambda pair: -pair[1])
        return {"logprobs": [math.log(p)], "top": [top]}

    left, right = side(base_scores=[scored(0.8)] * 2), side(base_scores=[scored(0.8), scored(0.4)])
    figures = climb(Comparison(left, right, CASES), ["base"])["base"].figures
    assert (figures["top1"], figures["top1_interval"]) == (0.5, [0, 1])
    assert figures["kl"] == pytest.approx((0.8 * math.log(2) + 0.2 * math.log(1 / 3)) / 2, rel=1e-3)


def test_nan_on_both_sides_never_agrees():
    broken = side(base_scores=[{"logprobs": [None] * 3}] * 2)
    assert judge(Comparison(broken, broken, CASES))[1] == ["base", "adapter"]


@pytest.mark.parametrize(("dtype", "status"), [("float32", "differs"), ("float16", "differs"), ("bfloat16", "agree")])
def test_tolerance_follows_the_dtype_asked_for(dtype, status):
    left, right = ([{"logprobs": [logprob] * 16}] * 2 for logprob in (-1, -1.05))
    comparison = Comparison(side(base_scores=left), side(dtype, base_scores=right), CASES)
    assert climb(comparison, ["base"])["base"].status == status


def test_too_few_tokens_in_half_precision_are_inconclusive():
    finding = judge(against_healthy(side("bfloat16", base_scores=scores(0.05))))[0]["base"]
    assert (finding.status, finding.figures["tokens_needed"]) == ("inconclusive", 32)


@pytest.mark.parametrize("asked", ["auto", "float32"])
def test_loading_another_dtype_differs_at_base(asked):
    findings, failed = judge(against_healthy(side(asked, loaded="bfloat16")))
    assert failed == ["base"]
    assert findings["base"].reason == "the model is loaded in bfloat16 instead of float32"


def test_an_adapter_that_does_nothing_on_both_sides_is_a_fault():
    idle = side(adapter_scores=scores())
    findings, failed = judge(Comparison(idle, idle, CASES))
    assert failed == ["adapter"]
    assert "no effect, even in the reference" in findings["adapter"].reason


@pytest.mark.parametrize(("shift", "status"), [(0.0, "differs"), (0.06, "inconclusive")])
def test_uncalibrated_a_weak_adapter_in_bfloat16_never_simply_agrees(shift, status):
    sides = (side("bfloat16", adapter_scores=scores(effect)) for effect in (0.05, shift))
    comparison = Comparison(*sides, CASES)
    assert judge(comparison)[0]["adapter"].status == status


@pytest.mark.parametrize(("rival", "status"), [(-0.701, "agree"), (-2.0, "differs")])
def test_a_flip_is_no_fault_only_at_a_near_tie(rival, status):
    reference = side(greedy=[output([5, 6], -0.7, [(7, rival)])] * 2)
    candidate = side(greedy=[output([5, 7], -0.7, [(6, -0.701)])] * 2)
    assert judge(Comparison(reference, candidate, CASES))[0]["greedy"].status == status


@pytest.mark.parametrize(
    ("engine", "rival", "status"), [("./mine.py", -0.8, "agree"), ("./mine.py", -9, "differs"), ("hf", -0.8, "differs")]
)
def test_an_engine_without_logprobs_has_its_near_ties_judged_by_the_reference(engine, rival, status):
    reference = side(greedy=[output([5, 6], -0.7, [(7, rival)])] * 2)
    blind = dataclasses.replace(side("bfloat16", greedy=[{"ids": [5, 7], "text": "b"}] * 2), engine=engine_type(engine))
    assert climb(Comparison(reference, blind, CASES), ["greedy"])["greedy"].status == status


def test_passing_over_ones_own_likeliest_token_is_no_near_tie():
    penalised = output([5, 7], -0.7) | {"top": [[[5, -0.7]], [[6, -0.6], [7, -0.7]]]}
    reference = side(greedy=[output([5, 6], -0.6, [(7, -0.7)])] * 2)
    finding = judge(Comparison(reference, side("bfloat16", greedy=[penalised] * 2), CASES))[0]["greedy"]
    assert (finding.status, finding.figures["near_ties"]) == ("differs", [])


@pytest.mark.parametrize(("dtype", "status"), [("float32", "differs"), ("float16", "inconclusive")])
def test_other_beams_prove_a_fault_only_in_float32(dtype, status):
    beams = {"max_new_tokens": 2, "num_beams": 4}
    candidate = side(dtype, settings=beams, generation=[{"ids": [9], "text": "b"}] * 2)
    assert judge(Comparison(side(settings=beams), candidate, CASES))[0]["generation"].status == status


@pytest.mark.parametrize(("shrink", "status"), [(0, "differs"), (5, "inconclusive")])
def test_beams_that_change_in_one_direction_are_a_fault_in_half_precision_too(shrink, status):
    beams = {"max_new_tokens": 3, "num_beams": 4}
    answers = [{"ids": [5] * (1 if number < shrink else 3), "text": "b"} for number in range(10)]
    reference = side(settings=beams, generation=[{"ids": [5, 6], "text": "a"}] * 10)
    comparison = Comparison(reference, side("bfloat16", settings=beams, generation=answers), range(10))
    assert climb(comparison, ["generation"])["generation"].status == status


def test_ids_unlike_the_tokenizer_file_are_a_risk_even_where_both_sides_agree():
    both = side(prompt_ids=[{"ids": [1], "file_ids": [2]}, {"ids": [1], "file_ids": None}])
    finding = judge(Comparison(both, both, CASES))[0]["tokens"]
    assert (finding.status, finding.figures["unlike_tokenizer_file"]) == ("agree", ["one"])


@pytest.mark.parametrize(
    ("changes", "status"),
    [
        ({}, "agree"),
        ({"generation": Record("unsupported")}, "unsupported"),
        ({"generation": Record("unsupported"), "greedy": Record("timeout")}, "timeout"),
        ({"generation": Record("crashed"), "greedy": Record("timeout")}, "crashed"),
        ({"generation": Record("crashed"), "text": [{"text": "x"}] * 2}, "differs"),
    ],
)
def test_a_cells_status_is_the_first_that_applies(changes, status):
    candidate = side(**changes)
    assert status_of(candidate, judge(against_healthy(candidate))[0]).status == status


def test_a_check_that_the_reference_lacks_leaves_the_cell_open():
    comparison = Comparison(side(generation=Record("unsupported", reason="no beams")), side(), CASES)
    assert status_of(side(), judge(comparison)[0]) == CellStatus(
        "inconclusive", "the reference has no answer: no beams"
    )
