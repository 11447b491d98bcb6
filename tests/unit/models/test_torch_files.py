"""A file of torch.save gives its tensors, and nothing in it is run. torch 2.13.0 wrote the files in torch_saved."""

import contextlib
import zipfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from lora_parity.models import torch_files
from lora_parity.models.inert_pickle import Unsupported
from lora_parity.models.torch_files import pickled_tensors

SAMPLES = Path(__file__).with_name("torch_saved")
MATRIX = np.arange(12.0).reshape(3, 4)
both_formats = pytest.mark.parametrize("name", ["zip.bin", "legacy.bin"])


@both_formats
def test_names_shapes_and_values_are_those_that_were_saved(name):
    tensors = pickled_tensors(SAMPLES / name)
    assert {key: tensor.read().tolist() for key, tensor in tensors.items()} == {
        "matrix": MATRIX.tolist(),
        "transposed": MATRIX.T.tolist(),
        "row": MATRIX[1].tolist(),
        "half": MATRIX.tolist(),
        "parameter": (MATRIX + 1).tolist(),
        "empty": [],
    }
    assert (tensors["half"].dtype, tensors["empty"].shape) == ("BF16", [0])


@both_formats
def test_a_file_that_is_cut_short_is_refused(name, tmp_path):
    content = (SAMPLES / name).read_bytes()
    for length in range(0, len(content) - 1, 13):
        (tmp_path / name).write_bytes(content[:length])
        with pytest.raises(ValueError, match=r"."):
            pickled_tensors(tmp_path / name)


@both_formats
@settings(max_examples=300, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(place=st.integers(0, 10**6), byte=st.integers(0, 255))
def test_a_changed_byte_gives_tensors_of_their_stated_shapes_or_a_plain_error(name, tmp_path, place, byte):
    content = bytearray((SAMPLES / name).read_bytes())
    content[place % len(content)] = byte
    (tmp_path / name).write_bytes(content)
    tensors = {}
    with contextlib.suppress(ValueError):
        tensors = pickled_tensors(tmp_path / name)
    for tensor in tensors.values():
        assert list(tensor.stored().shape) == tensor.shape


def test_a_call_in_the_pickle_is_not_made(tmp_path):
    mark = tmp_path / "ran"
    with zipfile.ZipFile(tmp_path / "file.bin", "w") as archive:
        archive.writestr("file/data.pkl", f"}}Vweight\ncos\nmkdir\n(V{mark}\ntRs.")
    with pytest.raises(Unsupported, match="weight, which is no plain tensor"):
        pickled_tensors(tmp_path / "file.bin")
    assert not mark.exists()


@both_formats
def test_a_pickle_past_the_limit_is_a_limit_of_this_tool(name, monkeypatch):
    monkeypatch.setattr(torch_files, "MOST_PICKLE_BYTES", 300)
    with pytest.raises(Unsupported, match="reads no pickle of more than"):
        pickled_tensors(SAMPLES / name)
