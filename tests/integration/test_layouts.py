"""Other trainers' layouts, and files that hold less than was trained, in the real peft and vLLM."""

import shutil

import numpy as np
import pytest

import awkward
from integration.tool import ON_THE_CPU
from support import layouts

VLLM = [awkward.ENGINES["vllm"]]
#: The embedded model has so many layers, and is so wide.
LAYERS = 4
WIDTH = 128


@pytest.fixture
def copy(made, tmp_path):
    """Gives a function that copies one of peft's adapters under a new name, to beside a copy of its model."""
    shutil.copytree(made / "llama/model", tmp_path / "model")
    return lambda original, name: shutil.copytree(made / "llama/adapters" / original, tmp_path / "adapters" / name)


def test_neither_side_clears_files_that_hold_less_than_was_trained(job, copy, tmp_path):
    layouts.as_pickle(copy("plain", "pickled"))
    layouts.as_zero3_leaves_it(copy("plain", "zero3"))
    layouts.drop_tensors(copy("plain", "one_stage"), "layers.3.")
    layouts.torch_save({"model.norm.weight": np.full(WIDTH, 9)}, copy("plain", "side") / "trainable_params.bin")
    layouts.edit_config(copy("plain", "qlora"), base_model_name_or_path="maker/small-bnb-4bit")
    spec = awkward.write_spec(tmp_path / "model", ["pickled", "one_stage", "side", "qlora", "zero3"], VLLM)
    outcomes = awkward.outcomes(job("run", spec)["cells"])
    assert [code for _, code in outcomes.pop("zero3")] == ["tensors_empty"] * 2
    assert outcomes == {
        "pickled": [awkward.AGREES] * 2,
        "one_stage": [("inconclusive", "modules_missing")] * 2,
        "side": [("inconclusive", "side_weights")] * 2,
        "qlora": [("inconclusive", "quantised_base")] * 2,
    }


@pytest.mark.parametrize(
    ("kind", "original", "convert", "engines"),
    [
        ("mlx", "plain", lambda folder: layouts.as_mlx(folder, LAYERS), VLLM),
        # vLLM has a fault of its own with LoRA on lm_head.
        pytest.param("unembed", "lm_head", layouts.as_tinker, [], marks=pytest.mark.extra),
    ],
)
def test_a_conversion_is_proved_and_answers_as_the_adapter_that_it_was_made_from(
    tool, job, copy, tmp_path, kind, original, convert, engines
):
    convert(copy(original, "foreign"))
    spec = awkward.write_spec(tmp_path / "model", ["foreign"], engines)
    repair = tool.json("fix", spec, "--out=new", *ON_THE_CPU, cwd=tmp_path)
    assert (repair["proved"], repair["changes"][0]["kind"]) == (True, kind)

    copy(original, original)
    converted = {"engine": "hf", "packages": awkward.CURRENT, "adapters": {original: "./new"}}
    cells = job("run", awkward.write_spec(tmp_path / "model", [original], [converted]))["cells"]
    assert [cell["status"] for cell in cells] == ["agree"] * 2
