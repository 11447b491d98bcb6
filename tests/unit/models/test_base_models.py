"""Another model than the trainer's is noticed, and the same model under another name is not taken for one."""

import shutil

import ml_dtypes
import numpy as np
import pytest

from lora_parity.models.base_models import GivenModel, compare_base
from lora_parity_harness.model_files import model_config
from support import layouts, lora

PLAIN = {"model_type": "llama"}


def outcome(named, model):
    comparison = compare_base({"base_model_name_or_path": named}, None, model)
    if not comparison.compared:
        return "not known"
    return comparison.problem.code if comparison.problem else "same"


@pytest.mark.parametrize(
    ("named", "given", "expected"),
    [
        ("maker/Small", "maker/Small-Instruct", "another_model"),
        ("mirror/small-instruct", "maker/Small-Instruct", "same"),
        ("meta-llama/Meta-Llama-3.1-8B", "meta-llama/Llama-3.1-8B", "same"),
        ("mlx-community/Small-bf16", "maker/Small", "same"),
        ("mirror/Small-bnb-4bit", "maker/Small", "quantised_base"),
        ("/data/Small-AWQ", "maker/Small", "quantised_base"),
        ("mirror/Small-bnb-4bit", "mirror/Small-bnb-4bit", "same"),
        ("/cache/models--maker--Small/snapshots/0a1b", "maker/Small", "same"),
        ("/cache/models--maker--Large/snapshots/0a1b", "maker/Small", "another_model"),
        ("/data/checkpoints/base", "maker/Small", "not known"),
        ("models/base", "maker/Small", "not known"),
        ("", "maker/Small", "not known"),
    ],
)
def test_by_name(named, given, expected):
    assert outcome(named, GivenModel(given, hub_id=given, config=PLAIN)) == expected


def each_tensor(change):
    def edit(model):
        layouts.edit_tensors(model, lambda tensors: {k: change(k, v) for k, v in tensors.items()}, "model.safetensors")

    return edit


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (each_tensor(lambda key, values: values), "same"),
        (each_tensor(lambda key, values: values.astype(ml_dtypes.bfloat16)), "same"),
        (each_tensor(lambda key, values: np.concatenate([values, values]) if "embed" in key else values), "same"),
        (each_tensor(lambda key, values: values + 1e-4 if "1.mlp.up_proj" in key else values), "other_weights"),
        (layouts.quantise, "quantised_base"),
    ],
)
def test_by_weights(tmp_path, change, expected):
    given = tmp_path / "given"
    lora.write_model(given)
    change(shutil.copytree(given, tmp_path / "trained-on"))
    model = GivenModel("given", folder=given, config=model_config(str(given)))
    assert outcome(str(tmp_path / "trained-on"), model) == expected
