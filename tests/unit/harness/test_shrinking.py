import copy

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lora_parity_harness.shrinking import Needs, changes, shrunk

DENSE = {
    "hidden_size": 5120,
    "intermediate_size": 25600,
    "num_hidden_layers": 64,
    "head_dim": 128,
    "vocab_size": 151936,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "rope_theta": 1e6,
}


def test_widths_are_unequal_and_only_sizes_change():
    stored = DENSE | {"layer_types": ["sliding", "full"] * 32, "quantization_config": {"quant_method": "fp8"}}
    before = copy.deepcopy(stored)
    small = shrunk(stored, {}, Needs(layers=3))
    query_width = small["head_dim"] * small["num_attention_heads"]
    key_width = small["head_dim"] * small["num_key_value_heads"]
    assert len({small["hidden_size"], small["intermediate_size"], query_width, key_width}) == 4
    assert small["layer_types"] == ["sliding", "full", "sliding"]
    assert small["vocab_size"] == 151936
    assert small["rope_theta"] == 1e6
    assert "quantization_config" not in small
    assert stored == before
    assert dict(changes(stored, {}, small))["num_hidden_layers"] == [64, 3]


@given(st.sampled_from([64, 80, 96, 128, 256]), st.sampled_from([8, 12, 40]), st.booleans(), st.integers(1, 4))
def test_a_head_size_that_follows_from_the_width_still_does(head_size, heads, real_head_size, width):
    stored = {"n_embd": head_size * heads, "n_head": heads, "n_layer": 12}
    small = shrunk(stored, {}, Needs(width=width, real_head_size=real_head_size))
    assert small.keys() == stored.keys()
    assert small["n_embd"] / small["n_head"] == (head_size if real_head_size else 32)


def test_sizes_that_a_nested_config_leaves_to_its_class_shrink_too():
    stored = {"text_config": {"hidden_size": 2560}, "vision_config": {"depth": 27, "deepstack_visual_indexes": [8, 16]}}
    resolved = {"text_config": DENSE, "vision_config": {"hidden_size": 1152, "out_hidden_size": 2560}}
    small = shrunk(stored, resolved, Needs())
    assert small["text_config"]["head_dim"] == 32
    assert "vocab_size" not in small["text_config"]
    assert small["vision_config"] == {
        "depth": 2,
        "deepstack_visual_indexes": [1],
        "hidden_size": 64,
        "out_hidden_size": small["text_config"]["hidden_size"],
    }


@pytest.mark.parametrize(("needed", "kept"), [(4, 4), (101, 128), (256, 256)])
def test_each_group_keeps_two_experts(needed, kept):
    stored = DENSE | {"n_routed_experts": 256, "n_group": 8, "topk_group": 4, "num_experts_per_tok": 8}
    small = shrunk(stored, {}, Needs(experts=needed))
    assert small["n_routed_experts"] == kept
    assert small["n_group"] == 2
    assert small["num_experts_per_tok"] == 4


def test_ropes_lists_fit_the_new_head_size():
    rope = {"long_factor": list(range(64)), "mrope_section": [24, 20, 20]}
    small = shrunk(DENSE | {"rope_scaling": rope}, {}, Needs())["rope_scaling"]
    assert small == {"long_factor": list(range(0, 64, 4)), "mrope_section": [6, 5, 5]}


def test_a_config_with_unknown_names_is_refused():
    with pytest.raises(ValueError, match="no known names"):
        shrunk({"width": 4096}, {}, Needs())
