"""Faults that both sides share, and other trainers' layouts, as whole jobs with the fake engine."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file

from lora_parity import api
from support import layouts, lora
from support.fixtures import REFERENCE

QV = {name: sizes for name, sizes in lora.linear_modules().items() if name.endswith(("q_proj", "v_proj"))}
SPEC = "adapters: {a: lora}\nchecks: [base, adapter]\nstress: none\nmatrix: [{engine: vllm, packages: {vllm: 1.0.0}}]\n"


@pytest.fixture
def adapter(project, run_spec):
    shutil.rmtree(project.folder / "model")
    lora.write_model(project.folder / "model")
    (project.folder / "model/tokenizer.json").write_text("{}")
    return lora.write_adapter(project.folder / "lora", QV, {"base_model_name_or_path": "model"})


@pytest.fixture
def fix(project, tmp_path):
    return lambda **more: api.fix(api.load_spec(project.spec(REFERENCE + SPEC)), tmp_path / "new", **more)


def outcomes(matrix):
    return [(cell.status, cell.cause and cell.cause.kind) for cell in matrix.cells]


def add_side_weights(adapter):
    layouts.torch_save({"base_model.model.model.norm.weight": np.ones(lora.HIDDEN)}, adapter / "trainable_params.bin")


def train_on_a_copy(adapter):
    copy = shutil.copytree(adapter.parent / "model", adapter.parent / "copy")
    layouts.edit_config(adapter, base_model_name_or_path=str(copy))
    return copy


@pytest.mark.parametrize(
    ("change", "kind"),
    [
        (add_side_weights, "side_weights"),
        (layouts.as_zero3_leaves_it, "adapter_empty"),
        (lambda adapter: layouts.drop_tensors(adapter, "layers.1."), "adapter_incomplete"),
        (lambda adapter: layouts.quantise(train_on_a_copy(adapter)), "another_model"),
    ],
)
def test_sides_that_agree_on_other_weights_than_were_trained_fail_and_no_engine_is_blamed(
    run_spec, adapter, change, kind
):
    # The first run fills the cache, which must not hide the change.
    assert outcomes(run_spec(SPEC)) == [("agree", None)] * 2
    change(adapter)
    matrix = run_spec(SPEC)
    assert (outcomes(matrix), matrix.fails) == ([("inconclusive", kind)] * 2, True)
    assert [(cell.failed_checks, cell.risks) for cell in matrix.cells] == [([], [])] * 2


def test_the_same_model_under_another_path_agrees_until_its_weights_are_others(run_spec, adapter):
    copy = train_on_a_copy(adapter)
    assert outcomes(run_spec(SPEC)) == [("agree", None)] * 2
    layouts.edit_tensors(copy, lambda tensors: {key: 2 * v for key, v in tensors.items()}, "model.safetensors")
    assert outcomes(run_spec(SPEC)) == [("inconclusive", "another_model")] * 2


@pytest.mark.parametrize(
    ("change", "code"), [(layouts.as_zero3_leaves_it, "tensors_empty"), (lambda a: layouts.as_mlx(a, 2), "mlx_layout")]
)
def test_where_both_sides_refuse_the_files_those_are_the_cause(run_spec, adapter, change, code):
    change(adapter)
    layouts.edit_config(adapter, behaviour="refused everywhere")
    cells = run_spec(SPEC).cells
    assert [(cell.status, cell.cause.code) for cell in cells] == [("unsupported", code)] * 2
    assert ("command" in cells[1].cause.fields) == (code == "mlx_layout")


@pytest.mark.parametrize("merge", [False, True])
def test_fix_doesnt_hide_weights_that_lie_beside_the_adapter(adapter, fix, merge):
    add_side_weights(adapter)
    repair = fix(merge=merge)
    assert (repair["proved"], repair["folder"]) == (False, None)
    assert "trainable_params.bin" in repair["left"][0]


@pytest.mark.parametrize("layers", [2, 1])
def test_an_adapter_of_mlx_is_converted_exactly(adapter, fix, tmp_path, layers):
    if layers == 1:
        layouts.drop_tensors(adapter, "layers.0.")
    layouts.as_mlx(adapter, layers)
    mlx = load_file(adapter / "adapters.safetensors")
    repair = fix()
    assert (repair["proved"], repair["changes"][0]) == (True, {"kind": "mlx"})
    updates = lora.updates_of(tmp_path / "new", {})
    assert 2 * len(updates) == len(mlx) == 4 * layers
    inputs = np.random.RandomState(0).normal(size=lora.HIDDEN)
    for module, update in updates.items():
        # MLX adds scale * (x @ lora_a) @ lora_b to a layer's output.
        expected = 1.5 * (inputs @ mlx[f"{module}.lora_a"]) @ mlx[f"{module}.lora_b"]
        np.testing.assert_allclose(update @ inputs, expected, rtol=1e-9)
    assert api.check(tmp_path / "new", model=adapter.parent / "model", quick=True)["problems"] == []


def test_the_head_of_a_tinker_adapter_is_named_and_converted_exactly(adapter, fix, tmp_path):
    shutil.rmtree(adapter)
    lora.write_adapter(adapter, QV | {"lm_head": (lora.TOKENS, lora.HIDDEN)}, {"base_model_name_or_path": "model"})
    original = load_file(adapter / layouts.WEIGHTS)
    layouts.as_tinker(adapter)
    assert [problem["code"] for problem in api.check(adapter, quick=True)["problems"]] == ["unembed_layout"]
    repair = fix()
    assert (repair["proved"], repair["changes"][0]) == (True, {"kind": "unembed"})
    np.testing.assert_equal(load_file(tmp_path / "new" / layouts.WEIGHTS), original)
    config = json.loads((tmp_path / "new" / layouts.CONFIG).read_text())
    assert (config["target_modules"], config["r"], config["lora_alpha"]) == (["lm_head", "q_proj", "v_proj"], 4, 6)


def test_a_pickled_adapter_is_saved_as_safetensors(adapter, fix, tmp_path):
    original = load_file(adapter / layouts.WEIGHTS)
    layouts.as_pickle(adapter)
    assert fix()["changes"] == [{"kind": "safetensors"}]
    np.testing.assert_equal(load_file(tmp_path / "new" / layouts.WEIGHTS), original)


def test_a_repair_of_an_adapter_on_some_layers_doesnt_seem_to_have_lost_the_others(adapter, fix):
    layouts.drop_tensors(adapter, "layers.0.")
    layouts.edit_config(adapter, target_modules=r".*\.1\.self_attn\.[qv]_proj")
    repair = fix()
    assert (repair["proved"], [change["kind"] for change in repair["changes"]]) == (True, ["targets", "zeros"])
