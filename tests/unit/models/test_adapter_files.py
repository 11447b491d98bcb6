"""An adapter's keys are taken apart however they are spelled, and its weights are read only from safetensors."""

import numpy as np
import pytest
from safetensors.numpy import save_file

from lora_parity.models.adapter_files import AdapterFiles, AdapterKey

PREFIX = "base_model.model."
MODULE = "model.layers.3.self_attn.q_proj"


@pytest.mark.parametrize("prefix", [PREFIX, ""])
@pytest.mark.parametrize(
    ("part", "matrix", "is_matrix", "is_lora"),
    [
        (".lora_A.weight", "A", True, True),
        (".lora_B", "B", True, True),
        (".lora_embedding_A", "A", True, True),
        (".lora_A.default.weight", "A", False, True),
        (".lora_B.bias", "B", False, True),
        (".lora_magnitude_vector", None, False, True),
        (".base_layer.weight", None, False, False),
        (".token_adapter.trainable_tokens_delta", None, False, False),
        (".bias", None, False, False),
    ],
)
def test_a_key_is_taken_apart(prefix, part, matrix, is_matrix, is_lora):
    key = AdapterKey.parse(prefix + MODULE + part)
    assert (key.prefix, key.module, key.part) == (prefix, MODULE, part)
    assert (key.matrix, key.is_matrix, key.is_lora) == (matrix, is_matrix, is_lora)


def test_a_key_tells_its_layer_and_expert():
    key = AdapterKey.parse(f"{PREFIX}model.layers.3.mlp.experts.0.up_proj.lora_A.weight")
    assert (key.layer, key.expert) == (3, 0)
    assert key.place == ("experts.up_proj", 3, 0)


def test_a_state_dicts_key_loses_the_adapters_name():
    key = AdapterKey.parse(f"{MODULE}.lora_A.default.weight")
    assert not key.is_matrix_as_peft_saves_it
    assert key.without_adapter_name().is_matrix_as_peft_saves_it


@pytest.fixture
def pickled_adapter(tmp_path):
    (tmp_path / "adapter_config.json").write_text("{}")
    (tmp_path / "adapter_model.bin").write_text("a pickle")
    return tmp_path


def test_a_file_that_torch_didnt_write_has_no_tensors(pickled_adapter):
    files = AdapterFiles.read(pickled_adapter)
    assert files.shapes == {}
    with pytest.raises(ValueError, match=r"no file that torch\.save wrote"):
        _ = files.tensors


def test_safetensors_are_preferred_to_a_pickle(pickled_adapter):
    key = f"{MODULE}.lora_A.weight"
    save_file({key: np.ones((2, 6))}, pickled_adapter / "adapter_model.safetensors")
    assert AdapterFiles.read(pickled_adapter).shapes == {AdapterKey.parse(key): [2, 6]}
