import json
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from lora_parity.core.errors import InputError
from lora_parity.core.events import LogListener
from lora_parity.core.features import SYNTHETIC
from lora_parity.models.fetch import Sources
from lora_parity.models.file_lists import needed_files
from lora_parity.models.inspection import inspect
from lora_parity.spec.load import Synthetic
from lora_parity.spec.locations import Location


@pytest.fixture
def synthetic(project, cache):
    model = Location("model", "matrix.yaml:1", project.folder / "model")
    return lambda kind, seed=0: Sources(cache, LogListener()).adapter(Synthetic(kind, seed), model).folder()


def test_synthetic_adapters_fit_the_model_and_differ_only_in_their_feature(project, synthetic):
    weights = {
        "layers.0.v_proj.weight": np.ones((4, 6)),
        "layers.0.v_proj.bias": np.zeros(4),
        "norm.weight": np.ones(6),
    }
    save_file(weights, project.folder / "model/model.safetensors")
    plain, rslora, other = synthetic("plain"), synthetic("rslora"), synthetic("plain", 1)
    file = "adapter_model.safetensors"
    assert {name: tensor.shape for name, tensor in load_file(plain / file).items()} == {
        "base_model.model.layers.0.v_proj.lora_A.weight": (8, 6),
        "base_model.model.layers.0.v_proj.lora_B.weight": (4, 8),
    }
    assert (plain / file).read_bytes() == (rslora / file).read_bytes() != (other / file).read_bytes()
    configs = [json.loads((folder / "adapter_config.json").read_text()) for folder in (plain, rslora)]
    assert configs[1] == configs[0] | {"use_rslora": True}


@pytest.mark.parametrize("kind", [kind for kind in SYNTHETIC if "experts" not in kind])
def test_every_synthetic_adapter_is_sound_and_unlike_plain(project, synthetic, kind):
    parts = {"q_proj": (32, 24), "v_proj": (16, 24), "down_proj": (24, 48), "post_attention_layernorm": (24,)}
    shapes = {f"model.layers.{layer}.{name}": shape for layer in range(2) for name, shape in parts.items()}
    weights = {f"{name}.weight": np.full(shape, 0.5) for name, shape in (shapes | {"embed_tokens": (99, 24)}).items()}
    model = project.folder / "model"
    save_file({key: values.astype(ml_dtypes.bfloat16) for key, values in weights.items()}, model / "model.safetensors")
    found, plain = (inspect(synthetic(name), model, None) for name in (kind, "plain"))
    assert (found["problems"], found["config"] == plain["config"]) == ([], kind == "plain")
    tensors = load_file(synthetic(kind) / "adapter_model.safetensors")
    b, a = (tensors[f"base_model.model.model.layers.0.q_proj.lora_{part}.weight"] for part in "BA")
    assert 0.04 < np.std(2 * b @ a) / 0.5 < 0.25


def test_a_model_without_projections_gets_no_synthetic_adapter(synthetic):
    with pytest.raises(InputError, match=r"matrix\.yaml:1: no synthetic adapter"):
        synthetic("plain")


def test_a_model_is_its_best_weights_and_those_that_vllm_prefers():
    names = ["config.json", "consolidated.safetensors", "model.safetensors", "pytorch_model.bin", "onnx/config.json"]
    assert needed_files(names, "model") == ["config.json", "model.safetensors", "consolidated.safetensors"]
    assert needed_files(names, "tokenizer") == ["config.json"]


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """It has a model with these files, each of a million bytes. Returns the names of those that were fetched."""

    def serve(*names):
        files = [SimpleNamespace(rfilename=name, size=10**6) for name in ("config.json", *names)]
        monkeypatch.setattr(
            "huggingface_hub.model_info", lambda *_, **__: SimpleNamespace(sha="abc", safetensors=None, siblings=files)
        )
        monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda *_, **__: None)
        monkeypatch.setattr(
            "huggingface_hub.hf_hub_download", lambda _, name, **__: fetched.append(name) or tmp_path / name
        )
        (tmp_path / "config.json").write_text('{"torch_dtype": "float32"}')
        return fetched

    fetched = []
    return serve


def test_a_model_in_bin_files_has_its_parameters_counted(hub, cache):
    hub("pytorch_model-1.bin", "pytorch_model-2.bin", "onnx/model.bin")
    assert Sources(cache, LogListener()).get(Location("org/model", ""), "model").parameters == 500_000


@pytest.mark.parametrize("wanted", [False, True])
def test_consolidated_weights_are_fetched_only_for_an_engine_that_prefers_them(hub, cache, wanted):
    fetched = hub("model.safetensors", "consolidated.safetensors")
    model = Sources(cache, LogListener(), consolidated=wanted).get(Location("org/model", ""), "model")
    model.folder()
    assert ("consolidated.safetensors" in fetched, model.parameters) == (wanted, 250_000)
