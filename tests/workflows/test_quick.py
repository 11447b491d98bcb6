"""`check --quick` clears only what it has looked at, and uses all that is known of features that fail."""

import json
import shutil
import zipfile
from datetime import datetime, timedelta, timezone

import numpy as np
import pytest

from lora_parity import api
from lora_parity.api.text import quick_text
from lora_parity.core.resources import SPECS
from lora_parity.models.tensors import tensors_in
from lora_parity.results import known
from support import layouts
from support.environments import venv

MODEL = SPECS / "embedded/model"
CLEARED = ("Nothing was found", "list no fault")


@pytest.fixture
def adapter(tmp_path):
    return shutil.copytree(SPECS / "embedded/adapter", tmp_path / "adapter")


def quick(adapter, model=MODEL):
    look = api.check(adapter, model=model, quick=True)
    text = quick_text(look)
    if look.has_finding:
        assert [words for words in CLEARED if words in text] == []
    return look, text


def weights_of_model(part_of_key, shift=0):
    tensors = tensors_in([MODEL / "model.safetensors"])
    return {layouts.PREFIX + key: tensor.read() + shift for key, tensor in tensors.items() if part_of_key in key}


def with_config(**changes):
    return lambda folder: layouts.edit_config(folder, **changes)


def without(part_of_key):
    return lambda folder: layouts.drop_tensors(folder, part_of_key)


def each_tensor(change):
    return lambda folder: layouts.edit_tensors(folder, lambda tensors: {k: change(k, v) for k, v in tensors.items()})


def beside(name, part_of_key, shift):
    return lambda folder: layouts.torch_save(weights_of_model(part_of_key, shift), folder / name)


def in_turn(*changes):
    return lambda folder: [change(folder) for change in changes]


def lfs_pointer(folder):
    (folder / layouts.WEIGHTS).unlink()
    (folder / "adapter_model.bin").write_text(layouts.LFS_POINTER)


def test_a_sound_adapter_is_cleared_only_as_far_as_it_was_looked_at(adapter):
    look, text = quick(adapter)
    assert [line for line in text.splitlines()[1:] if not line.startswith("The tables were last measured")] == [
        "Nothing was found in what was looked at.",
        "Known from the published tables, and not measured here:",
        "- They list no fault for such an adapter on this architecture.",
        "Looked at: its config; the names, shapes and values of the tensors in adapter_model.safetensors; "
        "whether they are all there and fit the model; "
        "the server's command, against the template, tokens and defaults that were saved with it.",
        "Not looked at: whether the model is the one that it was trained on; "
        "its answers, which are measured without --quick.",
    ]
    assert json.loads(json.dumps(look)) == look


def test_a_trainers_state_is_named_as_not_looked_at(adapter):
    (adapter / "optimizer.pt").touch()
    (adapter / "rng_state.pth").touch()
    assert "optimizer.pt and rng_state.pth beside it" in quick(adapter)[0]["not_looked_at"][0]


def test_without_a_model_it_says_what_it_could_not_look_at(adapter):
    layouts.edit_config(adapter, a_new_feature=True)
    _, text = quick(adapter, model=None)
    assert "Not looked at: whether they fit the model, whose weights are not here" in text
    assert "a_new_feature in its config, which this tool doesn't know" in text
    assert "list no fault" not in text


@pytest.mark.parametrize(
    ("change", "code", "words"),
    [
        (lfs_pointer, "adapter_unreadable", "it is a git LFS pointer"),
        (layouts.as_zero3_leaves_it, "tensors_empty", "4 of the adapter's 24 tensors are empty"),
        (each_tensor(lambda key, values: values.ravel()), "tensors_flat", "24 of the adapter's 24"),
        (without("lora_B"), "matrix_missing", "12 of the adapter's 12 modules"),
        (without("layers.3."), "modules_missing", "3 modules for which its file has no tensors"),
        (without("down_proj"), "modules_missing", "such as model.layers.0.mlp.down_proj"),
        (with_config(use_dora=True), "tensors_missing", "has use_dora"),
        (with_config(modules_to_save=["norm"]), "tensors_missing", "norm in modules_to_save"),
        (with_config(trainable_token_indices=[5]), "tensors_missing", "has trainable_token_indices"),
        (with_config(target_modules=["c_attn"]), "untargeted", "12 of the 12 modules"),
        (with_config(peft_type="IA3"), "not_lora", "its peft_type is IA3"),
        (each_tensor(lambda key, values: values * np.nan), "adapter_nan", "24 of the adapter's tensors"),
        (in_turn(each_tensor(lambda key, values: values * np.nan), layouts.as_pickle), "adapter_nan", "24 of"),
        (
            beside("trainable_params.bin", "norm", 0.1),
            "side_weights",
            "trainable_params.bin beside the adapter holds 9",
        ),
        (beside("embeddings.pth", "embed", 0.1), "side_weights", "embeddings.pth beside the adapter holds 1"),
        (with_config(base_model_name_or_path="maker/small-bnb-4bit"), "quantised_base", "which is quantised"),
        (lambda folder: layouts.as_mlx(folder, layers=4), "mlx_layout", "convert it with `lora-parity fix`"),
        (lambda folder: layouts.as_mlx(folder, 4, fine_tune_type="dora"), "inexact_layout", "fine_tune_type is dora"),
        (lambda folder: layouts.as_mlx(folder, layers=2), "inexact_layout", "leave out model.layers.0.mlp"),
    ],
)
def test_a_problem_in_the_files_is_a_finding(adapter, change, code, words):
    change(adapter)
    look, text = quick(adapter)
    assert ([problem["code"] for problem in look["problems"]], look.has_finding) == ([code], True)
    assert words in text


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"init_lora_weights": "pissa"}, "- PiSSA or its like (init_lora_weights): other answers in sglang 0.5.20."),
        ({"init_lora_weights": "olora"}, "- PiSSA or its like (init_lora_weights): refused in vllm 0.32.0."),
        ({"alora_invocation_tokens": [5]}, "- aLoRA (alora_invocation_tokens): other answers in sglang 0.5.20."),
        ({"trainable_token_indices": [5]}, "- trainable_token_indices: refused in vllm 0.32.0."),
        ({"layer_replication": [[0, 4]]}, "- layer_replication: refused in vllm 0.32.0."),
        ({"target_modules": r".*\.(q|v|down)_proj"}, "- a pattern as target_modules: refused in sglang 0.5.20."),
        ({"bias": "all"}, "which no table covers: vLLM refuses any `bias` other than none."),
        ({"use_qalora": True}, "It has use_qalora, which no table covers"),
    ],
)
def test_a_feature_that_fails_or_was_never_measured_is_a_finding(adapter, config, words):
    layouts.edit_config(adapter, **config)
    look, text = quick(adapter)
    assert look.has_finding
    assert words in text


@pytest.mark.parametrize(
    "change",
    [
        layouts.as_pickle,
        in_turn(without("layers.3."), with_config(layers_to_transform=[0, 1, 2])),
        in_turn(without("layers.3.mlp"), with_config(exclude_modules=["model.layers.3.mlp.down_proj"])),
        with_config(target_modules=["q_proj", "v_proj", "down_proj", "c_attn"]),
        beside("untrained.bin", "norm", 0),
        beside("pytorch_model.bin", "", 0),
        beside("optimizer.pt", "norm", 1),
        lambda folder: (folder / "training_args.bin").write_text("a trainer's own state"),
        lambda folder: layouts.torch_save({"v_head.summary.weight": np.ones((1, 128))}, folder / "value_head.bin"),
        lambda folder: shutil.copy(folder / layouts.WEIGHTS, folder / "backup.safetensors"),
        with_config(base_model_name_or_path=str(MODEL)),
    ],
)
def test_what_sound_trainers_leave_is_no_finding(adapter, change):
    change(adapter)
    look, text = quick(adapter)
    assert not look.has_finding, text


@pytest.mark.parametrize("name", ["adapter_model.bin", "extra.pt"])
def test_a_file_that_it_cant_open_is_neither_blamed_nor_cleared(adapter, name):
    if name == "adapter_model.bin":
        (adapter / layouts.WEIGHTS).unlink()
    with zipfile.ZipFile(adapter / name, "w") as archive:
        archive.writestr("archive/data.pkl", b"cmy_code\nWeights\n)R.")
    look, text = quick(adapter)
    assert (look["problems"], look.has_finding) == ([], True)
    assert name in look["doubts"][0]
    assert name not in "".join(look["looked_at"])
    assert "this tool reads only a pickle that holds a dict of tensors" in text


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("lit_model.pth.lora", "an adapter of LitGPT"),
        ("adapter_0.pt", "an adapter of torchtune"),
        ("__0_0.distcp", "a sharded checkpoint"),
        ("pytorch_lora_weights.safetensors", "an image model"),
        ("lora.gguf", "in GGUF"),
    ],
)
def test_another_trainers_folder_or_file_is_named(tmp_path, name, words):
    (tmp_path / "saved").mkdir()
    (tmp_path / "saved" / name).touch()
    for path in (tmp_path / "saved", tmp_path / "saved" / name):
        with pytest.raises(api.InputError, match=words):
            api.check(path, quick=True)


@pytest.fixture
def old_tables(monkeypatch):
    """Tables that are 40 days old, and end before the test index's releases of vLLM."""
    day = (datetime.now(timezone.utc) - timedelta(days=40)).date().isoformat()
    tables = known._tables() | {"date": day, "newest": {"vllm": "0.9.0", "sglang": "0.5.0"}}
    monkeypatch.setattr(known, "_tables", lambda: tables)
    return day


def test_it_says_how_old_the_tables_are(adapter, old_tables):
    look, text = quick(adapter)
    assert (look["tables"]["days"], look["tables"]["unseen"]) == (40, [])
    assert f"last measured on {old_tables} (40 days ago), and go up to vllm 0.9.0 and sglang 0.5.0." in text


@pytest.mark.usefixtures("old_tables")
@pytest.mark.parametrize("told_by", ["--engine", "--python", "the active environment", "an image's tag"])
def test_it_says_when_the_users_release_is_newer_than_any_in_the_tables(adapter, tmp_path, monkeypatch, told_by):
    keywords = {}
    if told_by == "--engine":
        keywords = {"engines": ["vllm==1.0.0", "sglang==0.5.0"]}
    elif told_by == "an image's tag":
        keywords = {"serve": f"docker run vllm/vllm-openai:v1.0.0 --model {MODEL} --enable-lora --lora-modules a=/a"}
    elif told_by == "--python":
        keywords = {"pythons": [venv(tmp_path / "venv", "vllm==1.0.0")]}
    else:
        monkeypatch.setenv("VIRTUAL_ENV", str(venv(tmp_path / "venv", "vllm==1.0.0").parents[1]))
    look = api.check(adapter, model=MODEL, quick=True, **keywords)
    assert look["tables"]["unseen"] == [{"engine": "vllm", "version": "1.0.0"}]
    assert "Your vllm 1.0.0 is newer than any release that they have" in quick_text(look)


def test_it_lists_only_the_faults_of_the_engine_that_is_named(adapter):
    layouts.edit_config(adapter, use_dora=True)
    look = api.check(adapter, model=MODEL, quick=True, engines=["sglang"])
    assert (
        {fault["engine"] for fault in look["known"]} == {server["engine"] for server in look["servers"]} == {"sglang"}
    )
