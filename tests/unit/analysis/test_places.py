"""Which modules are named, and at which depth a difference is placed."""

import numpy as np
import pytest

from lora_parity.analysis.places import parts
from lora_parity.analysis.places.depth import depth_figures
from lora_parity.analysis.places.parts import NOTHING, AdapterPart
from lora_parity.analysis.scores.logprobs import DEFAULTS, Tolerance
from lora_parity.reports.places import depth_lines, place_sentence
from lora_parity_harness.module_places import place_of

POINTS = [(None, "embedding"), (0, "attention"), (0, "mlp"), (1, "attention"), (1, "mlp"), (None, "norm")]


def trace(errors=(0,) * 6, gap=0):
    points = [[*point, "", [[1 + error, 0]]] for point, error in zip(POINTS, errors, strict=True) if error is not None]
    return {"ids": [1, 2], "logprobs": [-1 - gap], "points": points}


@pytest.mark.parametrize(
    ("errors", "gap", "expected"),
    [
        ([0, 0, 0, 0.1, 0.1, 0.1], 1, {"layer": 1, "module": "attention"}),
        ([0, 0, 0, 0, 0, 0], 1, {"layer": None, "module": "head"}),
        # A partial sum is far off, and what follows it is right.
        ([0, 0.9, 0, 0, 0.1, 0.1], 1, {"layer": 1, "module": "mlp"}),
        # The block before it was not traced, and may be the first.
        ([0, 0, None, 0.1, 0.1, 0.1], 1, None),
        # The traced request doesn't show the fault.
        ([0, 0, 0, 0.1, 0.1, 0.1], 0, None),
    ],
)
def test_a_difference_is_placed_only_where_that_is_sure(errors, gap, expected):
    assert (
        depth_figures(trace(), trace(errors, gap), None, "float32", DEFAULTS["float32"]).get("first_divergence")
        == expected
    )


def test_the_references_own_rounding_sets_each_limit():
    figures = depth_figures(
        trace(), trace([0, 0.05, 0.05, 0.05, 0.2, 0.2], 9), trace([0.02] * 6), "bfloat16", DEFAULTS["bfloat16"]
    )
    assert place_sentence(figures) == "The difference begins in layer 1's MLP."
    assert depth_lines(figures)[2] == "layer 1   attention 5.0e-02   mlp 2.0e-01*"


def listing(scales, noise=0.0):
    draw = np.random.RandomState(0)
    effects = {part: draw.normal(0, 0.3, 80) for part in scales}

    def scores(factors, noise):
        values = {NOTHING: np.zeros(80)} | {part: factor * effects[part] for part, factor in factors.items()}
        return {part: [{"logprobs": list(row + draw.normal(0, noise * row.any(), 80))}] for part, row in values.items()}

    tolerance = Tolerance(0.0005 + 2 * noise, 0.005 + 9 * noise)
    return parts.listing(
        parts.treatments(scores(dict.fromkeys(scales, 1), 0), scores(scales, noise), tolerance, in_float32=not noise)
    )


def test_a_module_gives_way_to_its_layers_where_they_part():
    scales = {AdapterPart("q"): 1, AdapterPart("k"): 0, AdapterPart("v"): 0.5, AdapterPart("o"): 2}
    scales |= {AdapterPart("v", 0): 1, AdapterPart("v", 1): 0, AdapterPart("o", 0): 2, AdapterPart("o", 1): 2}
    assert listing(scales) == {"applied": ["q", "layers.0.v"], "ignored": ["k", "layers.1.v"], "wrong": ["o"]}


def test_a_scale_that_noise_hides_is_not_called_applied():
    assert listing({AdapterPart("q"): 1, AdapterPart("v"): 0.8}, 0.04) == {"applied": ["q"], "ignored": [], "wrong": []}


@pytest.mark.parametrize(
    ("module", "place"),
    [
        ("model.layers.3.self_attn.q_proj", ("q_proj", 3, None)),
        ("model.layers.3.mlp.experts.7.up_proj", ("experts.up_proj", 3, 7)),
        ("model.layers.3.mlp.experts.base_layer", ("experts", 3, None)),
        ("lm_head", ("lm_head", None, None)),
        ("model.visual.blocks.0.attn.qkv", None),
    ],
)
def test_each_key_has_its_place(module, place):
    assert place_of(f"base_model.model.{module}.lora_B.weight") == place
