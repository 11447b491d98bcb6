"""The `batch`, `sampling` and `task` checks."""

import random
from collections import Counter

import pytest

from lora_parity.analysis.scores.answers import Matcher
from lora_parity.analysis.scores.comparison import Comparison
from lora_parity.analysis.statistics import sign_test
from lora_parity.analysis.verdicts.ladder import between, climb
from lora_parity.analysis.verdicts.status import status_of
from lora_parity.spec.cases import Case, Task
from lora_parity_harness.protocol import Record
from support.records import CASES, against_healthy, batch, diagnosed, output, scores, side


@pytest.mark.parametrize(
    ("changes", "failed"),
    [
        ({}, []),
        ({"batch": batch(mixed=output([5, 7]))}, ["mixed"]),
        ({"batch": batch(cached=output([5, 6], -0.2), reloaded=output([9]))}, ["cached", "reloaded"]),
        ({"scored_twice": [scores()[0], scores(0.1)[0]]}, ["repeated"]),
    ],
)
def test_batch_names_the_ways_that_fail(changes, failed):
    finding = climb(against_healthy(side(**changes)), ["batch"])["batch"]
    assert (finding.status, finding.figures["failed_ways"]) == ("differs" if failed else "agree", failed)


def test_batch_sees_a_change_that_a_certain_answer_hides():
    alone, together = (output([5], -0.0001, [(6, rival)]) for rival in (-12, -10))
    changed = side(batch=[{"repeated": [[alone, alone]], "together": [[alone, together]]}])
    assert climb(against_healthy(changed), ["batch"])["batch"].figures["failed_ways"] == ["together"]


def test_batch_needs_nothing_from_the_reference_and_differs_between_neighbours_only_if_one_fails():
    bad = side(batch=batch(together=output([9])))
    assert climb(Comparison(side(batch=Record("crashed")), side(), CASES), ["batch"])["batch"].status == "agree"
    pairs = [(bad, side()), (side(), bad), (bad, bad)]
    assert [between(Comparison(*pair, CASES), ["batch"])["batch"].status for pair in pairs] == [
        "differs",
        "differs",
        "agree",
    ]


@pytest.mark.parametrize(("asked", "status"), [(False, "agree"), (True, "unsupported")])
def test_an_engine_may_lack_a_check_that_the_spec_did_not_ask_for(asked, status):
    lacking = side(batch=Record("unsupported"), text=Record("unsupported", lacking=True))
    for comparison in (against_healthy(lacking), Comparison(lacking, side(), CASES)):
        assert status_of(comparison.right, climb(comparison, ["base", "text", "batch"]), asked=asked).status == status


def test_an_engine_that_lacks_every_check_does_not_agree():
    lacking = side(text=Record("unsupported", lacking=True))
    assert status_of(lacking, climb(against_healthy(lacking), ["text"])).status == "unsupported"


def sampled(seed, temperature=1.0, top_k=1000, draws=512):
    generator = random.Random(seed)
    weights = [rank ** (-1.2 / temperature) for rank in range(1, top_k + 1)]
    places = (Counter(generator.choices(range(top_k), weights, k=draws)) for _ in range(2))
    return side(samples=[{"ids": [place], "counts": counts.most_common()} for place, counts in enumerate(places)])


@pytest.mark.parametrize(
    ("settings", "status"),
    [({}, "agree"), ({"temperature": 0.8}, "differs"), ({"top_k": 50}, "differs"), ({"draws": 30}, "inconclusive")],
)
def test_sampling_tells_chance_from_another_distribution(settings, status):
    for seed in range(2):
        comparison = Comparison(sampled(seed), sampled(seed + 100, **settings), CASES)
        assert climb(comparison, ["sampling"])["sampling"].status == status


@pytest.mark.parametrize(
    ("match", "text", "expected", "right"),
    [
        ("exact", "Yes", "Yes", True),
        ("exact", "Yes ", "Yes", False),
        ("normalised", ' "New  York."\n', "new york", True),
        ("normalised", "-5", "5", False),
        ("normalised", "3.5", "35", False),
        ("last_number", "2 + 3 boxes cost $1,250.00.", "She pays 2 * 625\n#### 1250", True),
        ("last_number", "#### 7\n\nQuestion: 3 cats", "7", True),
        ("last_number", "It is 10-3", "3", True),
        ("last_number", "It is -3", "3", False),
        ("last_number", "1,2", "2", True),
        ("last_number", "no idea", "0", False),
        ("regex", "The answer is (B).", "B", True),
        ("regex", "The answer is (B).", "So the answer is (B)", True),
        ("regex", "B", "B", False),
    ],
)
def test_what_counts_as_right(match, text, expected, right):
    assert Matcher(match, r"answer is \((\w)\)").is_right(text, [expected]) == right


def test_mcnemars_test_gives_the_binomial_tail():
    assert [sign_test(0, 0), sign_test(5, 0), sign_test(1, 9), sign_test(2000, 2000)] == [1, 2 / 32, 22 / 1024, 1]


def task(left, right, expected="yes", dtype="float32"):
    sides = [side(answers=left), side(dtype, answers=right)]
    asked = Task("normalised", None, [Case(f"q{number}", "", expected and [expected]) for number in range(len(left))])
    return climb(Comparison(*sides, CASES, task=asked), ["task"])["task"]


def answers(wrong, total):
    return [{"ids": [number < wrong], "text": "no" if number < wrong else "Yes."} for number in range(total)]


@pytest.mark.parametrize(
    ("wrong", "total", "status"), [(0, 16, "agree"), (2, 16, "inconclusive"), (2, 100, "agree"), (9, 1000, "differs")]
)
def test_task_follows_the_paired_test(wrong, total, status):
    finding = task(answers(0, total), answers(wrong, total))
    figures = finding.figures
    assert (finding.status, figures["lost"], figures["gained"]) == (status, wrong, 0)
    assert figures["accuracy"] == figures["match_rate"] == 1 - wrong / total


def test_task_asks_for_as_many_cases_as_would_tell():
    needed = task(answers(0, 16), answers(2, 16)).figures["cases_needed"]
    assert task(answers(0, needed), answers(needed // 8, needed)).status == "differs"


def test_without_expected_answers_task_compares_them_with_the_references():
    finding = task(answers(0, 4), answers(1, 4), expected=None)
    assert (finding.status, finding.figures["match_rate"], "accuracy" in finding.figures) == ("differs", 0.75, False)


@pytest.mark.parametrize(("other", "status"), [(-1.1, "agree"), (-9.0, "inconclusive")])
def test_a_choice_between_near_ties_raises_no_doubt(other, status):
    left, right = {"logprobs": [-1.0, other], "text": "yes"}, {"logprobs": [-1.1, -1.0], "text": "no"}
    assert task([left], [right], dtype="bfloat16").status == status


def test_nan_in_a_padded_row_is_named():
    comparison = against_healthy(side(batch=batch(together=output([0, 0]) | {"logprobs": [None, None]})))
    assert diagnosed(comparison, climb(comparison, ["batch"]))["batch"].cause.kind == "nan"
