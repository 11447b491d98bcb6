import dataclasses
import re

import numpy as np
import pytest

from lora_parity.analysis.causes.evidence import Evidence
from lora_parity.analysis.scores.comparison import Comparison
from lora_parity.analysis.verdicts.ladder import climb
from lora_parity.analysis.verdicts.risks import risks
from lora_parity.core.engines import ENGINES
from lora_parity.core.features import features_of
from lora_parity.results.findings import Finding
from lora_parity.results.wording import coded_cause
from lora_parity_harness.protocol import Record
from support.records import CASES, CHECKS, batch, diagnosed, output, scores, side
from support.simulated import PLAIN, Model

BEAMS = {"max_new_tokens": 2, "num_beams": 4}
PENALISED = output([5, 7]) | {"top": [[[5, -0.1]], [[6, -0.01], [7, -0.1]]]}


def causes(left, right, checks=(*CHECKS, "batch")):
    comparison = Comparison(left, right, CASES)
    findings = diagnosed(comparison, climb(comparison, checks))
    return {name: finding.cause for name, finding in findings.items() if finding.cause}


def prompts(ids, **more):
    return [{"ids": ids, "file_ids": [1, 2], **more}] * 2


def chats(ids, spell):
    return {"prompt_ids": prompts(ids, file_ids=None, spell=spell)}


@pytest.mark.parametrize(
    ("left", "right", "kind", "words"),
    [
        ({}, {"prompt_ids": prompts([2])}, "bos_missing", "missing in this run"),
        ({"prompt_ids": prompts([2])}, {}, "bos_missing", "missing in the reference"),
        ({}, {"prompt_ids": prompts([1, 1, 2])}, "bos_doubled", "this run starts with BOS (id 1) twice"),
        ({}, {"prompt_ids": prompts([0, 2])}, "bos_different", "another token (id 0) than BOS (id 1)"),
        ({}, {"prompt_ids": prompts([1, 3, 4])}, "tokenizer", "the ids of this run don't match tokenizer.json"),
        ({}, {"prompt_ids": prompts([9, 1, 2])}, "tokenizer", "the tokenizers differ"),
        (chats([1, 2], "<u>Hi"), chats([1, 3, 2], "<s>Be kind<u>Hi"), "template", "Be kind"),
        (chats([1, 2], "<u>Hi"), chats([1, 3, 4], "<u>Hi"), "tokenizer", "the tokenizers differ"),
        ({}, {"text": [{"text": " hello"}] * 2}, "tokenizer", "white space"),
        ({}, {"dtype": "auto", "loaded": "bfloat16"}, "dtype", "in bfloat16 instead of float32, which is its default"),
        ({}, {"base_scores": [{"logprobs": [-1, None, -3]}] * 2}, "nan", "this run computes NaN"),
        ({}, {"base_scores": scores(0.3)}, "unknown", "no known cause"),
        ({}, {"adapter_scores": scores()}, "adapter_ignored", "this run ignores"),
        ({"adapter_scores": scores()}, {}, "adapter_ignored", "nothing of the adapter is applied by the reference"),
        ({}, {"adapter_scores": scores(1.1), "scored_twice": [scores()[0], scores(0.1)[0]]}, "varies", "twice"),
        ({}, {"greedy": [output([5, 6, 7])] * 2}, "stop_token", "this run runs on after id 6"),
        ({}, {"greedy": [output([5])] * 2}, "stop_token", "the reference runs on after id 5"),
        ({}, {"greedy": [output([5, 5, 5])] * 2}, "repeated_token", "this run repeats"),
        ({}, {"greedy": [output([5, 6], -0.3)] * 2}, "decoding", "KV cache"),
        ({}, {"greedy": [PENALISED] * 2}, "unknown", "no known cause"),
        (
            {},
            {"greedy": [PENALISED] * 2, "facts": {"generation_defaults": {"repetition_penalty": 1.1, "top_p": 0.9}}},
            "generation_default",
            "only this run applies a default from the model's generation_config.json: repetition_penalty=1.1",
        ),
        ({}, {"settings": BEAMS, "generation": [{"ids": [5], "text": "b"}] * 2}, "settings", "4 against unset"),
        (
            {"settings": BEAMS},
            {"settings": BEAMS, "generation": [{"ids": [5], "text": "b"}] * 2},
            "beam_scoring",
            "favours shorter",
        ),
        (
            {"greedy": [output([5, 6], -0.7, [(7, -0.701)])] * 2},
            {"greedy": [output([5, 7], -0.7, [(6, -0.701)])] * 2},
            "near_tie",
            "harmless",
        ),
        ({}, {"batch": batch(repeated=output([9]), together=output([9]))}, "varies", "varies between runs"),
        ({}, {"batch": batch(together=output([9])), "facts": {"padding_side": "right"}}, "right_padding", "right"),
        ({}, {"batch": batch(together=output([9]))}, "batch", "depends on the batch"),
        ({}, {"batch": batch(reloaded=output([9]))}, "batch", "weights that its name had before"),
    ],
)
def test_the_lowest_finding_gets_the_cause_that_its_evidence_shows(left, right, kind, words):
    cause = next(iter(causes(side(**left), side(**right)).values()))
    assert (cause.kind, words in cause.text) == (kind, True), cause.text


def test_higher_rungs_follow_from_the_lowest():
    by_check = causes(side(), side(base_scores=scores(0.3), adapter_scores=scores(1.3), greedy=[output([9])] * 2))
    assert [by_check[check].text for check in ("adapter", "greedy")] == ["it follows from `base`"] * 2


def test_a_problem_in_the_files_is_the_cause_only_if_it_explains_the_finding():
    keys = coded_cause("stray_keys", count=2, total=2, key="q")
    idle, working = (dataclasses.replace(side(adapter_scores=scores(s)), adapter_problems=[keys]) for s in (0, 1))
    pairs = (idle, idle), (idle, working), (idle, dataclasses.replace(idle))
    assert [causes(*pair)["adapter"].text.removeprefix(keys.text) for pair in pairs] == [
        ", so nothing is applied by the reference",
        ", so nothing is applied by the reference",
        ", so nothing is applied by the reference and this run",
    ]
    comparison = Comparison(working, working, CASES)
    assert [risk.cause for risk in risks(Evidence(comparison, climb(comparison, CHECKS)))] == [keys]


@pytest.mark.parametrize(
    ("reason", "kind"), [("vLLM does not yet support DoRA.", "feature_refused"), ("the rank is too high", None)]
)
def test_a_refusal_is_put_down_to_a_feature_only_if_it_names_it(reason, kind):
    refusing = side(adapter_scores=Record("unsupported", reason=reason))
    by_check = causes(side(), dataclasses.replace(refusing, adapter_config=PLAIN | {"use_dora": True}))
    assert (by_check["adapter"].kind if by_check else None) == kind


@pytest.mark.parametrize(
    ("reason", "blamed"),
    [("RuntimeError: size mismatch for q_proj.lora_A", True), ("ImportError: libnuma.so.1 is not there", False)],
)
def test_a_problem_in_the_files_is_not_pinned_on_an_unrelated_crash(reason, blamed):
    shapes = coded_cause("adapter_shapes", count=1, key="q", shape=[2, 7], layer_shape=[4, 6], rank="2")
    crashed = dataclasses.replace(side(adapter_scores=Record("crashed", reason=reason)), adapter_problems=[shapes])
    assert causes(side(), crashed).get("adapter") == (shapes if blamed else None)


def test_tensors_that_the_config_leaves_out_are_no_latent_risk_once_the_reference_has_shown_that():
    untargeted = coded_cause("untargeted", count=1, total=2, key="v")
    both = dataclasses.replace(side(), adapter_problems=[untargeted])
    comparison = Comparison(both, both, CASES)
    evidence = Evidence(comparison, climb(comparison, CHECKS))
    unearned = Finding("inconclusive", cause=coded_cause("reference_drops", count=2, key="v"))
    assert ([risk.cause for risk in risks(evidence)], risks(evidence, unearned)) == ([untargeted], [])


def test_a_bos_that_both_sides_double_is_a_latent_risk():
    doubled = side(prompt_ids=prompts([1, 1, 2], file_ids=None))
    comparison = Comparison(doubled, doubled, CASES)
    latent_risks = risks(Evidence(comparison, climb(comparison, ["tokens"])))
    assert [(risk.case, risk.cause.kind) for risk in latent_risks] == [(case, "bos_doubled") for case in CASES]


def test_variation_within_the_tolerance_is_a_latent_risk():
    comparison = Comparison(side(), side("bfloat16", scored_twice=[scores()[0], scores(0.05)[0]]), CASES)
    findings = climb(comparison, ["batch"])
    assert (findings["batch"].status, [r.cause.kind for r in risks(Evidence(comparison, findings))]) == (
        "agree",
        ["varies"],
    )


def sampling_cause(engines, defaults):
    sides = (
        dataclasses.replace(
            side(facts={"generation_defaults": defaults}, samples=[{"ids": [1], "counts": counts}]),
            engine=ENGINES[engine],
        )
        for engine, counts in zip(engines, ([[1, 300]], [[1, 150], [2, 150]]), strict=True)
    )
    return causes(*sides, ["sampling"])["sampling"]


def test_sampling_defaults_are_blamed_only_between_engines_that_differ_in_them():
    assert sampling_cause(["hf", "vllm"], {"top_p": 0.8}).fields == {"side": "reference", "settings": "top_p=0.8"}
    assert "top_k=50" in sampling_cause(["hf", "vllm"], {}).text
    assert sampling_cause(["vllm", "sglang"], {"top_p": 0.8}).kind == "unknown"


def simulated_cause(model, check, cell):
    def trial(changes):
        return model.run(scale=changes.get("lora_alpha", 16) / 16 / (8**0.5 if "use_rslora" in changes else 1))

    comparison = model.against_reference(cell)
    return diagnosed(comparison, climb(comparison, ["base", "adapter"]), trial)[check].cause


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_an_error_that_grows_with_position_points_at_rope(dtype):
    model = Model()
    assert simulated_cause(model, "base", model.run(dtype, drift=0.02)).kind == "position"


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(("scale", "words"), [(0.8, "about 0.8;"), (2.83, "about 2.83, as if use_rslora were set")])
def test_the_scale_of_a_saturating_adapter_is_found_by_trial(dtype, scale, words):
    model = Model(effect=2)
    assert words in simulated_cause(model, "adapter", model.run(dtype, scale=scale)).text


def test_a_scale_is_found_where_the_cell_and_the_trials_score_different_texts():
    model = Model(effect=2, cases=40)
    # The adapter saturates on the first cases, and not on the others or on the varied texts.
    model.power = np.where(np.arange(56) < 16, 0.3, 1)[:, None]

    def trial(changes):
        whole = model.run(scale=changes["lora_alpha"] / 16)
        first = dataclasses.replace(whole.records["adapter_scores"], items=whole.items("adapter_scores")[:16])
        return dataclasses.replace(whole, records={**whole.records, "adapter_scores": first})

    cell = model.run(scale=0.8)
    cell = dataclasses.replace(cell, records={n: r for n, r in cell.records.items() if not n.startswith("varied")})
    comparison = model.against_reference(cell)
    cause = diagnosed(comparison, climb(comparison, ["adapter"]), trial)["adapter"].cause
    assert float(re.search(r"about ([\d.]+);", cause.text)[1]) == pytest.approx(0.8, abs=0.02)


def test_rslora_is_named_only_where_it_predicts_the_scale():
    model = Model(effect=2, config=PLAIN | {"use_rslora": True})
    named, other = (simulated_cause(model, "adapter", model.run(scale=k)).text for k in (8**-0.5, 0.6))
    assert "ignores rsLoRA (use_rslora), and so scales the adapter by about 0.35" in named
    assert "about 0.6;" in other and "rsLoRA" not in other


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_slope_under_one_is_not_called_a_scale_if_no_scale_matches(dtype):
    model = Model(effect=0.5)
    assert simulated_cause(model, "adapter", model.run(dtype, scale=0.5, other=0.5)).kind == "unknown"


@pytest.mark.parametrize(("engine", "words"), [("vllm", "the reference ignores alpha_pattern"), ("hf", "about 0.5")])
def test_a_feature_that_changes_nothing_is_the_cause_only_if_the_reference_may_lack_it(engine, words):
    model = Model(effect=2, config=PLAIN | {"alpha_pattern": {"v_proj": 64}}, engine=engine)
    assert words in simulated_cause(model, "adapter", model.run(scale=0.5)).text


def test_ignoring_rank_pattern_is_tried_as_the_alphas_that_give_the_same_scale():
    (feature,) = features_of(config := PLAIN | {"rank_pattern": {"v_proj": 2}})
    assert (feature.without(config), feature.factors(config)) == ({"alpha_pattern": {"v_proj": 4}}, {"v_proj": 0.25})


UNWRAPPED = "LoRA target module layers.1.qkv_proj (QKV) could not be wrapped by any LoRA layer implementation."
DISABLED = "Ignoring weights for disabled embedding modules in LoRA adapter ID 2: lm_head. Enable them with ..."


@pytest.mark.parametrize(
    ("warning", "module", "code"),
    [
        (UNWRAPPED, "qkv_proj", "module_unsupported"),
        (DISABLED, "lm_head", "module_disabled"),
        (UNWRAPPED, "o_proj", "unknown"),
    ],
)
def test_an_engines_warning_is_the_cause_only_if_the_adapter_is_on_that_module(warning, module, code):
    model = Model(effect=2)
    cell = model.run(scale=0.6)
    warned = {**cell.records, "adapter_scores": dataclasses.replace(cell.records["adapter_scores"], warnings=[warning])}
    comparison = model.against_reference(
        dataclasses.replace(cell, records=warned, engine=ENGINES["vllm"], adapter_modules=[module])
    )
    assert diagnosed(comparison, climb(comparison, ["adapter"]))["adapter"].cause.code == code


NO_ROOM = "with rank 8 is incompatible with the current LoRA memory pool configuration (['embed_tokens', 'lm_head'])"


@pytest.mark.parametrize(
    ("engine", "reason", "modules", "code", "words"),
    [
        ("vllm", "LoRA is not supported for GPT2LMHeadModel", ["c_attn"], "architecture_refused", "GPT2LMHeadModel"),
        ("sglang", NO_ROOM, ["c_attn", "c_fc", "lm_head"], "modules_refused", "this model's c_attn and c_fc"),
        ("sglang", NO_ROOM, ["q_proj", "w1", "w2", "w3"], "targets_renamed", '"gate_proj", "q_proj", "up_proj"]'),
    ],
)
def test_the_refusals_of_gpt2_and_of_mixtrals_experts(engine, reason, modules, code, words):
    refusing = dataclasses.replace(
        side(adapter_scores=Record("unsupported", reason=reason)),
        engine=ENGINES[engine],
        adapter_modules=modules,
        adapter_config=PLAIN | {"target_modules": modules},
    )
    cause = causes(side(), refusing)["adapter"]
    assert cause.code == code and words in cause.text + cause.advice
