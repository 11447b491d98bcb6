"""How a quantised server is judged, and what is named when a server of GGUF files differs."""

import dataclasses

import numpy as np
import pytest

from lora_parity.analysis.causes.gguf import GgufRule
from lora_parity.analysis.scores.calibration import Calibration
from lora_parity.analysis.scores.comparison import Comparison
from lora_parity.analysis.statistics import proportion
from lora_parity.analysis.verdicts.ladder import climb
from lora_parity.core.engines import ENGINES
from lora_parity_harness.engines.gguf_contents import precision_of
from support.records import CASES, diagnosed, output, side

SERVED = {"pre_tokenizer": "qwen2", "byte_level": True, "adds_bos": False, "stop_ids": [2], "context": 8}
SERVED["defaults"] = {"repetition_penalty": 1.1}
RULE = GgufRule(SERVED, frozenset({2, 6}), {9: "<new>"}, {"repetition_penalty": 1.0}, False, 64, ["Be kind"])


def quantised(noise, scale, effect_size=1.0, seed=0):
    """Returns the finding at `adapter` for a server whose errors all lean the adapter's way, as a fixed change can."""
    random = np.random.default_rng(seed)
    base, effect = random.normal(-8, 1, (12, 20)), random.normal(0, effect_size, (12, 20))
    error = noise * (0.6 * effect / effect_size + 0.8 * random.normal(size=effect.shape))

    def scored(base_scores, adapter_scores, **keywords):
        items = [[{"logprobs": row.tolist()} for row in scores] for scores in (base_scores, adapter_scores)]
        return side(base_scores=items[0], adapter_scores=items[1], again=items[0], **keywords)

    reference = scored(base, base + effect)
    rounded = scored(base + random.normal(0, noise, base.shape), base + effect + random.normal(0, noise, base.shape))
    server = scored(
        base + random.normal(0, noise, base.shape), base + scale * effect + error, facts={"precision": "4-bit"}
    )
    server = dataclasses.replace(server, engine=ENGINES["llama.cpp"])
    comparison = Comparison(reference, server, list("abcdefghijkl"), Calibration(reference, {"4-bit": rounded}))
    return climb(comparison, ["adapter"])["adapter"]


@pytest.mark.parametrize("seed", range(5))
def test_errors_that_lean_one_way_are_no_fault_and_a_wrong_scale_shows_through_them(seed):
    assert quantised(0.1, scale=1, seed=seed).status == "agree"
    assert quantised(0.1, scale=1, effect_size=0.2, seed=seed).status == "inconclusive"
    wrong = quantised(0.1, scale=0.7, seed=seed)
    assert (wrong.status, wrong.figures["retained"]) == ("differs", pytest.approx(0.76, abs=0.03))


def test_without_the_references_own_quantised_run_a_large_gap_is_not_blamed_on_the_server():
    server = side(base_scores=[{"logprobs": [-9.0, -2.0, -3.0]}] * 2, facts={"precision": "4-bit"})
    assert climb(Comparison(side(), server, CASES), ["base"])["base"].code == "cost_unknown"


def test_a_position_that_a_server_cannot_be_asked_for_is_not_a_nan():
    items = [{"logprobs": [-1.0, None, -3.0], "unscored": [1]}] * 2
    finding = climb(Comparison(side(), side(base_scores=items), CASES), ["base"])["base"]
    assert (finding.status, finding.figures["tokens"], finding.figures["unscored_tokens"]) == ("agree", 4, 2)
    broken = side(base_scores=[{"logprobs": [None, None, -3.0], "unscored": [1]}] * 2)
    assert climb(Comparison(side(), broken, CASES), ["base"])["base"].code == "nan"


def test_a_mixed_quantisation_counts_as_the_bits_with_the_same_error():
    assert precision_of({"F32": 1, "F16": 100}) == "float16"
    assert precision_of({"F32": 5, "Q5_0": 68, "Q4_K": 12, "Q6_K": 12, "Q8_0": 8}) == "5-bit"
    assert precision_of({"Q4_K": 80, "Q6_K": 20}) == "4-bit"


def test_no_changed_answer_in_a_few_cases_still_has_an_interval():
    assert proportion(0, 16).figures("changed") == {"changed": 0, "changed_interval": [0, 0.2931]}


def cause_at(check, trained, served, engine="ollama", **facts):
    rule = dataclasses.replace(RULE, served=SERVED | facts)
    record = "prompt_ids" if check == "tokens" else check
    server = dataclasses.replace(side(**{record: [served] * 2}), engine=ENGINES[engine], rules=[rule])
    comparison = Comparison(side(**{record: [trained] * 2}), server, CASES)
    return diagnosed(comparison, climb(comparison, [check]))[check].cause.code


def prompt(ids, spell):
    return {"ids": ids, "spell": spell}


@pytest.mark.parametrize(
    ("trained", "served", "keywords", "code"),
    [
        (prompt([3, 4], "a"), prompt([5, 5], "b"), {}, "export_template"),
        (prompt([3, 4], "a"), prompt([5, 5], "Be kind a"), {}, "export_messages"),
        (prompt([3, 4], "a"), prompt([3, 5, 5], "a"), {}, "export_pre_tokenizer"),
        (prompt([3, 4], " a"), prompt([3, 5, 5], "a"), {"byte_level": False}, "tokenizer"),
        (prompt([3, 9], "<new>"), prompt([3, 5, 5], "<new>"), {}, "export_added_tokens"),
        (prompt([3] * 9, "ab"), prompt([3] * 4, "b"), {}, "context_cut"),
        (prompt([3, 4], "a"), prompt([1, 3, 4], "<s>a"), {"adds_bos": True}, "export_bos_added"),
        (prompt([1, 3], "<s>a"), prompt([3], "a"), {}, "export_template"),
        (prompt([1, 3], "<s>a"), prompt([3], "a"), {"engine": "llama.cpp"}, "template_bos_dropped"),
    ],
)
def test_other_prompt_ids_get_the_cause_that_the_texts_and_the_file_bear_out(trained, served, keywords, code):
    assert cause_at("tokens", trained, served, **keywords) == code


def test_other_answers_are_put_down_to_a_stop_token_or_a_penalty_only_where_they_show_one():
    assert cause_at("greedy", output([5, 6]), output([5, 6, 7])) == "export_stop_token"
    passing_over = {"ids": [7], "text": "b", "logprobs": [-3.0], "top": [[[5, -0.1], [7, -3.0]]]}
    assert cause_at("greedy", output([5]), passing_over) == "export_defaults"
    assert cause_at("greedy", output([5]), output([7])) == "unknown"


def test_a_lost_stop_token_that_no_case_reaches_keeps_a_server_from_agreeing():
    assert RULE.objection(side(greedy=[output([5, 7])] * 2), judges_adapter=True).cause.fields["stops"] == [6]
    assert RULE.objection(side(greedy=[output([2])] * 2), judges_adapter=True) is None
    assert [risk.code for risk in RULE.risks()] == ["context_cut", "export_defaults"]
