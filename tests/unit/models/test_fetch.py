import hashlib
import json
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from lora_parity.core.cache import digest
from lora_parity.core.errors import InputError
from lora_parity.core.events import LogListener
from lora_parity.core.features import SYNTHETIC
from lora_parity.models.fetch import Source, Sources
from lora_parity.models.file_lists import files_in, needed_files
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


@pytest.mark.parametrize(
    ("model_type", "model_digest", "kind", "stored_digest"),
    [
        ("llama", "9d42ee9d2eaffd1b2d8a3b56", "modules_to_save", "2dd73da8b7d4d59bb5459b16"),
        ("gpt2", "5c743f416d89c08af463fa6d", "lm_head", "93c9553f8ae9e414fe8905c7"),
    ],
)
def test_a_synthetic_adapter_has_the_digest_by_which_stored_results_are_merged(
    cache, model_type, model_digest, kind, stored_digest
):
    model = Source("model", model_digest, Path, config=lambda: {"model_type": model_type})
    assert Sources(cache, LogListener()).synthetic(Synthetic(kind, 0), model, "").digest == stored_digest


def test_a_model_without_projections_gets_no_synthetic_adapter(synthetic):
    with pytest.raises(InputError, match=r"matrix\.yaml:1: no synthetic adapter"):
        synthetic("plain")


def test_a_model_is_its_best_weights_and_those_that_vllm_prefers():
    names = ["config.json", "consolidated.safetensors", "model.safetensors", "pytorch_model.bin", "onnx/config.json"]
    assert needed_files(names, "model") == ["config.json", "model.safetensors", "consolidated.safetensors"]
    assert needed_files(names, "tokenizer") == ["config.json"]


@pytest.mark.parametrize(
    ("name", "counts"),
    [
        *[(name, True) for name in ("non_lora_trainables.bin", "head.pt", "extra.safetensors", "adapters.safetensors")],
        *[(name, False) for name in ("optimizer.pt", "scheduler.pt", "rng_state_0.pth", "training_args.bin")],
        *[(name, False) for name in ("model-00001-of-00002.safetensors", "pytorch_model.bin", "model.gguf")],
        *[(name, False) for name in ("scaler.pt", "README.md", "tokenizer.json")],
    ],
)
def test_only_weights_that_were_trained_beside_an_adapter_change_its_digest(project, cache, name, counts):
    folder = project.folder / "good"
    hashes = {file.name: hashlib.sha256(file.read_bytes()).hexdigest() for file in folder.iterdir()}
    (folder / name).write_bytes(b"weights")
    source = Sources(cache, LogListener()).get(Location("good", "", folder), "adapter")
    assert (source.digest != digest(hashes)) == counts


@pytest.mark.parametrize("kind", ["tokenizer", "companions"])
def test_a_named_template_belongs_to_a_folders_tokenizer(project, cache, kind):
    folder = project.folder / "model"
    (folder / "additional_chat_templates").mkdir()
    digests = set()
    for text in ("one", "another"):
        (folder / "additional_chat_templates/tools.jinja").write_text(text)
        digests.add(Sources(cache, LogListener()).get(Location("model", "", folder), kind).digest)
    assert len(digests) == 2
    assert "additional_chat_templates/tools.jinja" in needed_files(files_in(folder), kind)
