"""Whatever is wrong with an adapter's files is still wrong with its miniature, and nothing else is."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from lora_parity.models.inspection import inspect
from lora_parity.models.miniature import Layout, write_model
from lora_parity.models.small_adapter import needs_of, outline_of, write_adapter

REAL = {"hidden_size": 48, "num_hidden_layers": 12, "num_experts": 16}
PREFIX = "base_model.model.model."
WEIGHTS = "adapter_model.safetensors"


def shapes(hidden, keys, inner, layers, experts):
    """Returns the shapes of the tensors of a model with these sizes."""
    in_each_layer = {
        "self_attn.q_proj.weight": [hidden, hidden],
        "self_attn.v_proj.weight": [keys, hidden],
        "mlp.experts.gate_up_proj": [experts, 2 * inner, hidden],
        "mlp.experts.down_proj": [experts, hidden, inner],
    }
    in_layers = {}
    for layer in range(layers):
        for name, shape in in_each_layer.items():
            in_layers[f"model.layers.{layer}.{name}"] = shape
    return in_layers | {"model.embed_tokens.weight": [50, hidden]}


def pairs(modules=(("self_attn.q_proj", 48, 48), ("self_attn.v_proj", 24, 48)), prefix=PREFIX, rank=3):
    """Returns A and B in every layer, for modules that are each given with their outputs and inputs."""
    tensors = {}
    for layer in range(12):
        for name, outputs, inputs in modules:
            module = f"{prefix}layers.{layer}.{name}"
            tensors[f"{module}.lora_A.weight"] = np.full((rank, inputs), 0.123, np.float32)
            tensors[f"{module}.lora_B.weight"] = np.full((outputs, rank), 0.123, np.float32)
    return tensors


@pytest.fixture
def shrink(tmp_path):
    """Gives a function that shrinks an adapter, and returns its needs, its new tensors and their problems' codes."""

    def call(tensors, **config):
        real = tmp_path / "real"
        real.mkdir()
        (real / "adapter_config.json").write_text(json.dumps({"r": 3, "lora_alpha": 6} | config), "utf-8-sig")
        save_file(tensors, real / WEIGHTS)
        outline = outline_of(real)
        needs = needs_of(outline, REAL)
        layers = max(2, needs.layers)
        experts = max(4, needs.experts)
        small = shapes(16, 8, 6, layers, experts)
        layout = Layout(
            {"hidden_size": 16},
            "Model",
            {"hidden_size": [48, 16], "num_experts": [16, experts]},
            shapes(48, 24, 10, 12, 16),
            small,
            {key: {"shape": shape, "fill": 0} for key, shape in small.items()},
        )
        write_model(layout, real, tmp_path / "model")
        made = tmp_path / "small"
        write_adapter(outline, real, layout, made)
        assert (made / "adapter_config.json").read_bytes() == (real / "adapter_config.json").read_bytes()
        problems = inspect(made, tmp_path / "model", None)["problems"]
        return needs, load_file(made / WEIGHTS), [problem["code"] for problem in problems]

    return call


def test_a_healthy_adapter_keeps_its_odd_rank_and_none_of_its_values(shrink):
    needs, tensors, problems = shrink(pairs())
    assert (needs.layers, len(tensors), problems) == (1, 8, [])
    assert tensors[f"{PREFIX}layers.1.self_attn.v_proj.lora_B.weight"].shape == (8, 3)
    assert not any(np.float32(0.123) in values for values in tensors.values())


@pytest.mark.parametrize(
    ("config", "layers"),
    [
        ({"alpha_pattern": {"model.layers.10.self_attn.v_proj": 64}}, 11),
        ({"alpha_pattern": {r"layers\.(9|1\d)\..*": 64}}, 10),
        ({"alpha_pattern": {"v_proj": 64, "(": 1}}, 1),
        ({"target_modules": r".*\.[0-6]\..*_proj"}, 8),
        ({"layers_to_transform": [0, 1, 2]}, 4),
        ({"layer_replication": [[0, 12]]}, 12),
    ],
)
def test_it_reaches_the_layer_that_a_pattern_names(shrink, config, layers):
    assert shrink(pairs(), **config)[0].layers == layers


def test_a_module_that_one_late_layer_lacks_is_still_lacking(shrink):
    _, tensors, _ = shrink({key: values for key, values in pairs().items() if "9.self_attn.v" not in key})
    assert [key.split(".")[6] for key in tensors if ".9." in key] == ["q_proj"] * 2


@pytest.mark.parametrize(
    ("tensors", "code"),
    [
        (pairs(prefix="model."), "misnamed_keys"),
        (pairs(prefix=f"{PREFIX}language_model."), "misnamed_keys"),
        (pairs(prefix=f"{PREFIX}decoder."), "stray_keys"),
        (pairs([("self_attn.v_proj", 48, 24)]), "adapter_shapes"),
        (pairs([("self_attn.v_proj", 24, 49)]), "adapter_shapes"),
        (pairs(rank=4), "adapter_shapes"),
        (pairs() | {key.replace(".11.", ".12."): values for key, values in pairs().items()}, "stray_keys"),
        ({key: values for key, values in pairs().items() if "7.self_attn.q_proj.lora_B" not in key}, "matrix_missing"),
        (pairs() | {f"{PREFIX}layers.7.self_attn.q_proj.lora_A.weight": np.full((3, 48), np.inf)}, "adapter_nan"),
        ({key: values * ("lora_A" in key) for key, values in pairs().items()}, "adapter_zero"),
    ],
)
def test_a_fault_survives(shrink, tensors, code):
    assert shrink(tensors)[2] == [code]


def test_fused_experts_keep_their_rank_for_each_expert(shrink):
    _, tensors, _ = shrink(pairs([("mlp.experts.base_layer", 20, 48), ("mlp.experts", 48, 10)], rank=3 * 16))
    assert {key.partition(".experts.")[2]: values.shape for key, values in tensors.items()} == {
        "base_layer.lora_A.weight": (12, 16),
        "base_layer.lora_B.weight": (12, 12),
        "lora_A.weight": (12, 6),
        "lora_B.weight": (16, 12),
    }


@pytest.mark.parametrize(("lacking", "kept"), [(None, [0, 1, 2, 3]), (6, [0, 1, 2, 3, 4, 5])])
def test_experts_are_cut_but_for_one_that_stands_out(shrink, lacking, kept):
    modules = [(f"mlp.experts.{expert}.up_proj", 10, 48) for expert in range(16) if expert != lacking]
    needs, tensors, _ = shrink(pairs(modules))
    assert sorted({int(key.split(".")[7]) for key in tensors}) == kept
    assert needs.experts == (7 if lacking else 1)
    assert {values.shape for values in tensors.values()} == {(3, 16), (6, 3)}


@pytest.mark.parametrize("trained", [False, True])
def test_a_saved_embedding_is_the_miniatures_own_unless_it_was_trained(shrink, tmp_path, trained):
    key = f"{PREFIX}embed_tokens.weight" if trained else f"{PREFIX}embed_tokens.base_layer.weight"
    saved_modules = ["embed_tokens"] if trained else []
    _, tensors, _ = shrink(pairs() | {key: np.ones((52, 48))}, modules_to_save=saved_modules)
    model_embedding = load_file(tmp_path / "model/model.safetensors")["model.embed_tokens.weight"]
    assert tensors[key].shape == (52, 16)
    assert np.array_equal(tensors[key][:50], model_embedding) == (not trained)


def test_the_miniature_gets_no_file_that_may_be_private(tmp_path):
    kept = ["chat_template.jinja", "merges.txt", "tokenizer.model", "tokenizer_config.json", "processor_config.json"]
    for name in [*kept, "train.json", "notes.txt", "train.py", "model.safetensors.index.json"]:
        (tmp_path / name).touch()
    write_model(Layout({"hidden_size": 4}, "Model", {}, {}, {}, {}), tmp_path, tmp_path / "small")
    generated = {"config.json", "model.safetensors", "weights_recipe.json"}
    assert {file.name for file in (tmp_path / "small").iterdir()} - generated == set(kept)


def test_an_adapter_of_mlx_stays_one_and_has_as_many_of_the_last_layers_as_its_config_says(tmp_path):
    real = tmp_path / "real"
    real.mkdir()
    config = {"num_layers": 4, "lora_parameters": {"rank": 3, "scale": 2.0}}
    (real / "adapter_config.json").write_text(json.dumps(config))
    tensors = {}
    for layer in range(8, 12):
        tensors[f"model.layers.{layer}.self_attn.v_proj.lora_a"] = np.ones((48, 3), np.float32)
        tensors[f"model.layers.{layer}.self_attn.v_proj.lora_b"] = np.ones((3, 24), np.float32)
    save_file(tensors, real / "adapters.safetensors")
    outline = outline_of(real)
    layers = needs_of(outline, REAL).layers
    small = shapes(16, 8, 6, layers, 4)
    recipes = {key: {"shape": shape, "fill": 0} for key, shape in small.items()}
    small_config = {"hidden_size": 16, "num_hidden_layers": layers}
    layout = Layout(small_config, "Model", {"hidden_size": [48, 16]}, shapes(48, 24, 10, 12, 16), small, recipes)
    write_model(layout, real, tmp_path / "model")
    write_adapter(outline, real, layout, tmp_path / "small")
    assert {key: values.shape for key, values in load_file(tmp_path / "small/adapters.safetensors").items()} == {
        "model.layers.8.self_attn.v_proj.lora_a": (16, 3),
        "model.layers.8.self_attn.v_proj.lora_b": (3, 8),
    }
    assert [problem["code"] for problem in inspect(tmp_path / "small", tmp_path / "model")["problems"]] == [
        "mlx_layout"
    ]
