"""What the check `swap` makes of an engine's answers, and `batch` of a request with no adapter."""

import dataclasses

import pytest

from lora_parity.analysis.causes.evidence import Evidence
from lora_parity.analysis.scores.comparison import Comparison
from lora_parity.analysis.verdicts.kernels import CpuCodeRule
from lora_parity.analysis.verdicts.ladder import between, climb
from lora_parity.analysis.verdicts.risks import risks
from support.records import CASES, batch, diagnosed, output, side


def answers(shift, prompts=2):
    return [[[5, -1.0 - shift], [6, -2.0 + shift / 2]]] * prompts


def way(first, without_prefixes=0.0, **more):
    return {"answers": answers(first), "without_prefixes": answers(without_prefixes), **more}


def compared(ways, *, update=1.0, dtype="float32", cache_block=16, prompts=([1] * 129,) * 2, **keys):
    """The old weights are `update` from the new ones, and the stale prefix is half of that."""
    known = {"new": answers(0), "old": answers(update)}
    swap = {**known, "ways": {"new_name": way(0), **ways}, "cache_block": cache_block, "prompts": prompts}
    reference = side(swap=[{"swap": {**known, "stale": answers(update / 2)}}])
    return Comparison(reference, dataclasses.replace(side(dtype, swap=[{"swap": swap}]), **keys), CASES)


def judged(comparison):
    return diagnosed(comparison, climb(comparison, ["swap"]))["swap"]


@pytest.mark.parametrize(
    ("answered", "code", "is_like_the_reference"),
    [
        (way(0.5), "stale_cache", True),
        (way(0.3), "stale_cache", False),
        (way(0.5, 0.5), "stale_cache", True),
        (way(1, 1), "stale_adapter", False),
        (way(0.2, 0.2), "swap_wrong", False),
        ({"answers": [[], []], "without_prefixes": [[], []]}, "swap_wrong", False),
    ],
)
def test_what_answered_is_named_with_a_way_that_was_safe(answered, code, is_like_the_reference):
    finding = judged(compared({"reload_same_folder": answered}))
    assert (finding.status, finding.figures["safe_ways"], finding.cause.code) == ("differs", ["new_name"], code)
    assert ("error" in finding.cause.fields) == is_like_the_reference
    assert finding.cause.advice.startswith("load each version of the adapter under a new name")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_small_update_shows_in_any_dtype_if_the_engine_repeats_itself(dtype):
    ways = {"in_place_same_folder": way(0.02), "reload_same_folder": way(0.04, 0.04), "reload_new_folder": way(0)}
    finding = judged(compared(ways, update=0.04, dtype=dtype))
    outcomes = [swap["outcome"] for swap in finding.figures["swaps"].values()]
    assert outcomes == ["stale_cache", "stale_adapter", "safe", "safe"]
    assert finding.cause.fields["safe_way"] == "reload_new_folder"


@pytest.mark.parametrize(
    ("keys", "noise", "status", "code"),
    [
        ({}, 0, "agree", None),
        ({"cache_block": 0}, 0, "agree", None),
        ({"cache_block": 128}, 0, "agree", None),
        ({"cache_block": 256}, 0, "inconclusive", "cache_unused"),
        ({"update": 0}, 0, "inconclusive", "swap_unseen"),
        ({"dtype": "bfloat16"}, 0.01, "agree", None),
        ({"dtype": "bfloat16", "update": 0.1}, 0.01, "inconclusive", "swap_unseen"),
    ],
)
def test_a_way_is_safe_only_if_a_stale_answer_would_have_shown(keys, noise, status, code):
    ways = {"in_place_same_folder": {"refused": "no"}, "reload_same_folder": way(noise, noise)}
    finding = judged(compared(ways, **keys))
    assert (finding.status, finding.cause and finding.cause.code) == (status, code)
    assert finding.figures["ways"] == ["reload_same_folder", "new_name"]


def test_an_images_stale_features_are_told_from_old_weights():
    prompts = [[1] * 129, [1, -7, 2]]
    on_the_image = [*answers(0, 1), *answers(1, 1)]
    in_a_server = {"answers": on_the_image, "without_prefixes": on_the_image}
    for answered in (in_a_server, in_a_server | {"without_images": answers(0)}):
        cause = judged(compared({"reload_new_folder": answered}, prompts=prompts, image_modules={"tower": ["a"]})).cause
        assert (cause.code, cause.kind) == ("stale_images", "stale_cache")


def test_what_no_engine_advises_is_a_risk_and_no_fault():
    comparison = compared({"in_place_new_folder": way(0), "same_id": way(1, 1), "overwritten": way(1, 1)})
    findings = climb(comparison, ["swap"])
    assert findings["swap"].status == "agree"
    assert [risk.cause.code for risk in risks(Evidence(comparison, findings))] == ["stale_adapter", "adapter_reread"]


def test_two_releases_differ_where_one_mends_a_way():
    older, newer = (compared({"reload_new_folder": answered}).right for answered in (way(0.5), way(0)))
    assert between(Comparison(older, newer, CASES), ["swap"])["swap"].status == "differs"
    assert between(Comparison(older, older, CASES), ["swap"])["swap"].status == "agree"


@pytest.mark.parametrize(
    ("neighbour", "rules", "code"),
    [
        (-0.7, [], "neighbours_adapter"),
        (-0.7, [CpuCodeRule()], "neighbours_adapter_on_cpu"),
        (-3, [], "batch_unadapted"),
    ],
)
def test_a_request_with_no_adapter_is_held_against_its_neighbours(neighbour, rules, code):
    (item,) = batch(unadapted=output([5, 6], -0.7))
    item["neighbours"] = [[[[5, -2.0]], [[5, neighbour]]]]
    comparison = Comparison(side(), dataclasses.replace(side(batch=[item]), rules=rules), CASES)
    assert diagnosed(comparison, climb(comparison, ["batch"]))["batch"].cause.code == code
