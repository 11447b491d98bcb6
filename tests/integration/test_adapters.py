"""Adapters that peft itself saved, in the real engines: each gets its true cause, and advice that works."""

import functools
import json
import subprocess

import pytest

import awkward
from lora_parity.core.features import FEATURES, OTHER_FIELDS
from support import advice

#: Each of these is wrong in its files. All others are healthy, whatever an engine makes of them.
BROKEN = {"alpha_zero", "extra_level", "no_prefix"}
#: For those, the plain one is what was meant.
MEANT = dict.fromkeys([*BROKEN, "unlisted_v"], "plain")
REWRITTEN = [*MEANT, "only_q", "excluded_v", "pattern_of_targets", "rslora", "patterns"]
MERGED = [
    "pissa",
    "olora",
    "dora",
    "embeddings",
    "trained_tokens",
    "saved_head",
    "saved_tied",
    "block_diagonal",
    "kasa",
]


@pytest.fixture(scope="module")
def measured(job, made):
    return functools.cache(lambda model: job("run", awkward.spec_of(made, model)))


def cells_of(found, adapter):
    return [cell for cell in found["cells"] if cell["adapter"] == adapter]


def scores(found, cell, record):
    items = json.loads((found["out"] / cell["evidence"][record]).read_text())["items"]
    return [logprob for item in items for logprob in item["logprobs"]]


@pytest.mark.parametrize("model", awkward.TRUTH)
def test_each_adapter_gets_its_true_cause_and_no_healthy_one_a_warning(measured, model):
    found = measured(model)
    assert awkward.outcomes(found["cells"]) == awkward.TRUTH[model]
    # transformers applies an adapter of the text class, but the wrapper that engines serve would not.
    risky = [cell["reference"] for cell in found["cells"] if cell["risks"]]
    assert risky == [True] * (model == "gemma/model")
    warned = {line.split()[1].rstrip(":") for line in found["stderr"].splitlines() if line.startswith("Adapter ")}
    assert warned == {"llama/model": {*BROKEN, "unlisted_v"}, "gemma/model": {"text_class"}}.get(model, set())


@pytest.mark.parametrize(
    ("model", "adapter", "wrong", "right", "idle"),
    [
        ("llama", "extra_level", "base_model.model.model.language_model.layers", "base_model.model.model.layers", 1),
        ("llama", "no_prefix", "model", "base_model.model.model", 0),
    ],
)
def test_wrong_keys_name_both_prefixes_and_the_sides_that_apply_nothing(measured, model, adapter, wrong, right, idle):
    causes = [cell["cause"]["fields"] for cell in cells_of(measured(f"{model}/model"), adapter)]
    assert {(cause["actual"], cause["expected"]) for cause in causes} == {(wrong, right)}
    sides = [["reference"], ["reference", *["candidate"] * idle], ["reference"]]
    assert [cause["sides"] for cause in causes] == sides[: len(causes)]


def test_an_adapter_of_the_text_class_is_applied_by_transformers_and_not_by_the_wrapper(measured):
    fields = measured("gemma/model")["cells"][1]["cause"]["fields"]
    assert (fields["expected"], fields["sides"]) == ("base_model.model.model.language_model.layers", ["candidate"])
    assert measured("gemma/model")["cells"][1]["checks"]["adapter"]["modules"]["ignored"] == ["q_proj", "v_proj"]


@pytest.mark.parametrize(
    ("adapter", "engine", "block", "ending"),
    [
        ("rslora", 2, {"layer": 0, "module": "attention"}, "--out=rslora-fixed`"),
        ("saved_head", 2, {"layer": None, "module": "head"}, "--merge`"),
        ("trained_tokens", 2, {"layer": None, "module": "embedding"}, "--merge`"),
        ("no_prefix", 1, {"layer": 0, "module": "attention"}, "--out=no_prefix-fixed`"),
    ],
)
def test_a_difference_is_placed_and_its_advice_ends_with_the_repair(measured, adapter, engine, block, ending):
    cell = cells_of(measured("llama/model"), adapter)[engine]
    assert (cell["checks"]["adapter"]["first_divergence"], cell["cause"]["advice"].endswith(ending)) == (block, True)


@pytest.mark.extra
@pytest.mark.parametrize(("model", "names"), [("llama/model", REWRITTEN), ("gemma/model", ["text_class"])])
def test_an_adapter_rewritten_as_advised_agrees_and_means_the_same(measured, job, made, model, names):
    before, adapters = measured(model), (made / model).with_name("adapters")
    for name in names:
        advice.follow(cells_of(before, name)[-1]["cause"]["advice"], adapters / name, adapters / f"{name}_mended")
    engines = list(awkward.ENGINES.values())[: len(cells_of(before, names[0])) - 1]
    after = job("run", awkward.write_spec(made / model, [f"{name}_mended" for name in names], engines))
    assert [cell["id"] for cell in after["cells"] if cell["status"] != "agree" or cell["risks"]] == []
    for name in names:
        meant = scores(before, cells_of(before, MEANT.get(name, name))[0], "adapter_scores")
        for cell in cells_of(after, f"{name}_mended"):
            assert scores(after, cell, "adapter_scores") == pytest.approx(meant, abs=5e-4), cell["id"]


@pytest.mark.extra
def test_a_model_merged_as_advised_scores_like_the_adapter(measured, job, made, with_peft):
    before, folder = measured("llama/model"), made / "llama"
    advised = {name: cells_of(before, name)[1]["cause"]["advice"] for name in MERGED}
    assert all("merge the adapter with peft's merge_and_unload()" in text for text in advised.values())
    arguments = [part for name, text in advised.items() for part in (folder / "adapters" / name, text, folder / name)]
    with_peft("-c", advice.MERGE, folder / "model", *arguments)
    for name in MERGED:
        after = job("run", awkward.write_spec(folder / name, [], [], tokenizer="./model", checks=["base"]))
        meant = scores(before, cells_of(before, name)[0], "adapter_scores")
        assert scores(after, after["cells"][0], "base_scores") == pytest.approx(meant, abs=5e-4), name


def test_a_sequence_classifier_is_refused(job, made):
    with pytest.raises(subprocess.CalledProcessError) as refusal:
        job("run", awkward.write_spec(made / "llama/model", ["classifier"], []))
    assert (refusal.value.returncode, "SEQ_CLS" in refusal.value.stderr) == (2, True)


def test_every_field_of_pefts_config_has_a_row(made):
    saved = json.loads((made / "llama/adapters/plain/adapter_config.json").read_text())
    rows = FEATURES.keys() | " ".join(OTHER_FIELDS.values()).split()
    assert (saved["peft_version"], saved.keys() - rows) == (awkward.CURRENT["peft"], set())
