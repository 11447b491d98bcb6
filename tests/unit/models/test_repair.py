"""Rewrites and merges are held against a second account of what peft does. tests/integration uses peft itself."""

import json
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file, save_file

from lora_parity.models.repair.adapter import Unrepairable
from lora_parity.models.repair.outline import ModelOutline
from lora_parity.models.repair.planning import merge, possible_changes, rewrite
from support import lora, serving

NAMES = [*lora.ATTENTION, *lora.MLP]
QV = {name: sizes for name, sizes in lora.linear_modules().items() if name.endswith(("q_proj", "v_proj"))}
PATTERNS = st.sampled_from([*NAMES, "gate_up_proj", r"layers\.1\..*", "model.layers.0.self_attn.v_proj", "proj"])
PREFIXES = [lora.PREFIX, "", f"{lora.PREFIX}_orig_mod.", lora.PREFIX * 2]
CONFIGS = st.fixed_dictionaries(
    {"r": st.integers(1, 4), "lora_alpha": st.sampled_from([1, 6, 7.5, 32])},
    optional={
        "use_rslora": st.booleans(),
        "rank_pattern": st.dictionaries(PATTERNS, st.integers(1, 6), max_size=3),
        "alpha_pattern": st.dictionaries(PATTERNS, st.integers(1, 64), max_size=3),
        "target_modules": st.just(".*_proj"),
        "init_lora_weights": st.sampled_from([True, "gaussian", "pissa", "olora"]),
        "qalora_group_size": st.just(16),
    },
)


def written(repair, folder):
    """Writes the repair into a new folder, and returns that."""
    folder.mkdir()
    repair.write(folder)
    return folder


def contents_of(folder):
    return [file.read_bytes() for file in sorted(folder.iterdir())]


def config_of(folder, name="adapter_config.json"):
    return json.loads((folder / name).read_text())


@given(st.data(), CONFIGS, st.sampled_from([None, "each", "fused"]), st.sampled_from(["float32", "bfloat16"]))
def test_every_update_is_kept_and_a_second_repair_changes_nothing(tmp_path_factory, data, config, experts, dtype):
    folder = tmp_path_factory.mktemp("repair")
    weights = lora.write_model(folder / "model", experts)
    fused = bool(experts) and data.draw(st.booleans())
    known = {name: sizes for name, sizes in lora.linear_modules(experts).items() if not (fused and "experts" in name)}
    modules = {name: known[name] for name in data.draw(st.lists(st.sampled_from(sorted(known)), min_size=1))}
    # PiSSA and OLoRA can't be undone on experts, which another test shows.
    if fused or experts == "fused" or any(".experts." in name for name in modules):
        config.pop("init_lora_weights", None)
    prefix = data.draw(st.sampled_from(PREFIXES))
    old = lora.write_adapter(folder / "old", modules, config, fused=fused, dtype=dtype, prefix=prefix)
    model = ModelOutline.of(folder / "model")
    new = written(rewrite(old, model), folder / "new")
    before = lora.updates_of(old, weights)
    after = lora.updates_of(new, weights)
    merged = lora.weights_in(written(merge(old, folder / "model", folder / "model"), folder / "merged"))
    assert before.keys() <= after.keys()
    for name, weight in weights.items():
        np.testing.assert_allclose(after.get(name, 0), before.get(name, 0), rtol=1e-4, atol=1e-4, err_msg=name)
        np.testing.assert_allclose(merged[name], weight + before.get(name, 0), rtol=1e-4, atol=1e-4, err_msg=name)
    plain = config_of(new)
    keys = load_file(new / "adapter_model.safetensors")
    assert not plain.keys() & {"use_rslora", "rank_pattern", "alpha_pattern", "qalora_group_size"}
    assert isinstance(plain["target_modules"], list)
    assert all(key.startswith(f"{lora.PREFIX}model.layers.") for key in keys)
    assert any(".experts.lora_" in key for key in keys) == (experts == "fused" and "experts" in str(before.keys()))
    second = rewrite(new, model)
    again = written(second, folder / "again")
    assert second.changes == []
    assert contents_of(again) == contents_of(new)


@pytest.fixture
def model(tmp_path):
    lora.write_model(tmp_path / "model")
    return tmp_path / "model"


@pytest.mark.parametrize(
    ("targets", "added"),
    [
        ("q_proj v_proj", None),
        ("o_proj down_proj", None),
        ("q_proj", ["k_proj", "v_proj"]),
        ("q_proj k_proj up_proj", ["gate_proj", "v_proj"]),
    ],
)
def test_partners_are_added_where_an_engine_may_need_them(tmp_path, model, targets, added):
    modules = {name: sizes for name, sizes in lora.linear_modules().items() if name.endswith(tuple(targets.split()))}
    repair = rewrite(lora.write_adapter(tmp_path / "old", modules, {}), ModelOutline.of(model))
    assert repair.changes == ([{"kind": "partners", "modules": added}] if added else [])
    assert config_of(written(repair, tmp_path / "new"))["target_modules"] == sorted([*targets.split(), *(added or ())])


def test_a_state_dicts_keys_are_mended_and_the_tokenizer_comes_along(tmp_path, model):
    old = lora.write_adapter(tmp_path / "old", QV, {})
    tensors = load_file(old / "adapter_model.safetensors")
    save_file(
        {key.replace(".weight", ".default.weight"): values for key, values in tensors.items()},
        old / "adapter_model.safetensors",
    )
    for name in ("tokenizer.json", "optimizer.pt"):
        (old / name).write_text("{}")
    new = written(rewrite(old, ModelOutline.of(model)), tmp_path / "new")
    assert load_file(new / "adapter_model.safetensors").keys() == tensors.keys()
    assert sorted(file.name for file in new.iterdir())[2:] == ["tokenizer.json"]


def test_an_unknown_key_stays_unless_it_is_turned_off(tmp_path, model):
    old = lora.write_adapter(tmp_path / "old", QV, {"new_feature": 3, "other_feature": False, "peft_version": "9"})
    assert rewrite(old, ModelOutline.of(model)).changes == [
        {"kind": "config_keys", "keys": ["other_feature", "peft_version"]}
    ]


@pytest.mark.parametrize(
    ("config", "said", "possible"),
    [
        ({"use_dora": True}, r"DoRA \(use_dora\). With --merge", []),
        ({"bias": "all"}, r"biases of the model \(bias\). With --merge", ["merge"]),
        ({"kasa_config": {"beta": 1}}, "can't merge it either", []),
        ({"init_lora_weights": "pissa_niter_4"}, "can't be worked out again", []),
        ({"lora_alpha": 0}, "only its trainer knows", []),
        ({"alpha_pattern": {"(": 3}}, "not a mapping from patterns", []),
        ({"peft_type": "IA3"}, "only LoRA adapters", []),
    ],
)
def test_what_has_no_exact_rewrite_is_refused_with_the_reason(tmp_path, model, config, said, possible):
    old = lora.write_adapter(tmp_path / "old", QV, config)
    with pytest.raises(Unrepairable, match=said):
        rewrite(old, ModelOutline.of(model))
    assert possible_changes(old, model) == possible


def test_pissa_on_an_expert_is_refused(tmp_path):
    lora.write_model(tmp_path / "model", "each")
    modules = {"model.layers.0.mlp.experts.0.down_proj": lora.MLP["down_proj"]}
    old = lora.write_adapter(tmp_path / "old", modules, {"init_lora_weights": "pissa"})
    with pytest.raises(Unrepairable, match="which it needs to undo pissa"):
        rewrite(old, ModelOutline.of(tmp_path / "model"))


def test_a_rank_that_the_config_doesnt_give_is_refused(tmp_path, model):
    old = lora.write_adapter(tmp_path / "old", QV, {})
    (old / "adapter_config.json").write_text(json.dumps(config_of(old) | {"r": 2}))
    with pytest.raises(Unrepairable, match=r"rank 2, but its matrices are \[4, 12\]"):
        rewrite(old, ModelOutline.of(model))


def test_a_merge_has_magnitudes_biases_and_saved_modules_in_float32(tmp_path):
    model = tmp_path / "model"
    weights = lora.write_model(model, dtype="bfloat16")
    name = "model.layers.0.self_attn.v_proj"
    head = np.full((lora.TOKENS, lora.HIDDEN), 3, np.float32)
    magnitudes = np.arange(1, 9, dtype=np.float32)
    more = {f"{name}.lora_magnitude_vector": magnitudes, f"{name}.lora_B.bias": magnitudes, "lm_head.weight": head}
    config = {"use_dora": True, "lora_bias": True, "modules_to_save": ["lm_head"]}
    prefixed = {lora.PREFIX + key: values for key, values in more.items()}
    old = lora.write_adapter(tmp_path / "old", {name: QV[name]}, config, more=prefixed)
    new = written(merge(old, model, model), tmp_path / "new")
    merged = lora.weights_in(new)
    direction = weights[name] + lora.updates_of(old, weights)[name]
    np.testing.assert_allclose(
        merged[name], direction * (magnitudes / np.linalg.norm(direction, axis=1))[:, None], 1e-4
    )
    np.testing.assert_array_equal(merged[f"{name}.bias"], 1.5 * magnitudes)
    assert not merged["model.layers.1.self_attn.o_proj.bias"].any()
    assert (merged["lm_head"] == 3).all()
    assert (merged["model.embed_tokens"] == weights["model.embed_tokens"]).all()
    assert {str(values.dtype) for values in merged.values()} == {"float32"}
    changed = {"torch_dtype": "float32", "tie_word_embeddings": False, "attention_bias": True}
    assert config_of(new, "config.json") == config_of(model, "config.json") | changed


@pytest.mark.parametrize(
    ("module", "engines"), [("self_attn.v_proj", []), ("mlp.up_proj", ["sglang", "sglang-server"])]
)
def test_only_biases_in_the_mlp_need_an_option(tmp_path, model, module, engines):
    name = f"model.layers.0.{module}"
    sizes = lora.linear_modules()[name]
    more = {f"{lora.PREFIX}{name}.lora_B.bias": np.ones(sizes[0], np.float32)}
    old = lora.write_adapter(tmp_path / "old", {name: sizes}, {"lora_bias": True}, more=more)
    assert merge(old, model, model).options == {engine: {"model_impl": "transformers"} for engine in engines}


def test_a_merge_stops_and_samples_as_the_trainer_did(tmp_path, model):
    old = lora.write_adapter(tmp_path / "old", QV, {})
    assert not (written(merge(old, model, model), tmp_path / "plain") / "generation_config.json").exists()
    serving.write_tokenizer(old, eos="<done>")
    serving.write_generation(old, do_sample=True, temperature=0.2)
    new = written(merge(old, model, old), tmp_path / "new")
    expected = {"do_sample": True, "temperature": 0.2, "eos_token_id": [1, 2]}
    assert json.loads((new / "generation_config.json").read_text()) == expected


def test_a_tensor_that_has_no_place_is_never_dropped_from_a_merge(tmp_path, model):
    old = lora.write_adapter(tmp_path / "old", QV, {}, more={f"{lora.PREFIX}score.weight": np.ones(3, np.float32)})
    with pytest.raises(Unrepairable, match=r"no place in the model for score\.weight"):
        merge(old, model, model)


def test_a_sharded_model_keeps_its_shards(tmp_path, model):
    tensors = load_file(model / "model.safetensors")
    (model / "model.safetensors").unlink()
    shards = {}
    for key in tensors:
        number = 2 if "layers.1" in key else 1
        shards[key] = f"model-{number:05}-of-00002.safetensors"
    for shard in set(shards.values()):
        save_file({key: values for key, values in tensors.items() if shards[key] == shard}, model / shard)
    new = written(merge(lora.write_adapter(tmp_path / "old", QV, {}), model, model), tmp_path / "new")
    assert config_of(new, "model.safetensors.index.json")["weight_map"] == shards


def test_a_rewrite_holds_only_a_few_tensors_at_once(tmp_path, model):
    modules = {f"model.layers.{layer}.self_attn.o_proj": (2048, 2048) for layer in range(32)}
    old = lora.write_adapter(tmp_path / "old", modules, {"r": 16, "use_rslora": True})
    tracemalloc.start()
    written(rewrite(old, ModelOutline.of(model)), tmp_path / "new")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < (old / "adapter_model.safetensors").stat().st_size / 4
